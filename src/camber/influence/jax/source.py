"""The passes over a JAX objective. One process drives a whole mesh, so there is one rank."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import CamberError, InvalidArgument
from camber.base.quantities import Quantity
from camber.influence.directions import Directions, LowRank
from camber.influence.inverse import Inverse
from camber.influence.jax import kernels
from camber.influence.projection import Projection
from camber.influence.shards import ShardWriter
from camber.influence.source import Sink, Stack, Totals
from camber.jax.collection import collect
from camber.jax.kronecker.quadratic_form import QuadraticForm
from camber.jax.meshes import replicated
from camber.jax.objective import Objective, passes_of
from camber.jax.passes import Kernel, joined
from camber.jax.statistics import sample_gradients
from camber.jax.trees import Leaves, checksum
from camber.linalg.layout import Layout

T = TypeVar("T")


class JaxSource:
    """See `Source`. A sample's share of the summed loss is taken to be ℓₙ itself."""

    rank = 0

    def __init__(self, objective: Objective, *, is_queries: bool = False) -> None:
        self._objective, passes = objective, passes_of(objective)
        passes.require_values("Influence")
        passes.require_parameters()
        passes.require_independent("Influence")
        self.layout, self.names, self.memory = (
            passes.layout,
            [*passes.layout.shapes],
            passes.budget,
        )
        self.like = replicated(jnp.zeros(0, passes.dtype), passes.device)
        self.totals = Totals(1.0 if is_queries else 1 / passes.divisor, 1.0, 0, passes.data.samples)
        self._terms = None  # What each sample's loss is divided by.
        if is_queries:
            if cause := next(filter(None, (passes.obstacle(x) for _, x in passes.data)), None):
                raise CamberError(
                    "A query's value is its loss on that sample alone, and camber cannot tell it "
                    f"within a batch, as {cause}. Give the queries in batches of one."
                )
            passes = replace(passes, functions=passes.functions.scaled(None))
            if passes.weights is not None:
                self._terms = np.where(np.asarray(passes.weights) == 0, 1, passes.weights)
        self._passes = passes

    @classmethod
    def of_queries(cls, objective: Objective, layout: Layout) -> "JaxSource":
        source = cls(objective, is_queries=True)
        if source.layout != layout:
            raise InvalidArgument(
                "The queries' `params` must have the names and shapes of the training's."
            )
        return source

    def queries(self, objective: Objective) -> "JaxSource":
        source = self.of_queries(objective, self.layout)
        self._passes.require_same_model(source._passes)
        return source

    def collect(self, quantity: Quantity) -> Any:
        return self.own_part(collect(self._objective, quantity))

    def own_part(self, curvature: Any) -> Any:
        return replicated(curvature, self._passes.device)

    def require_unchanged(self) -> None:
        """An objective holds copies of its parameters, so they cannot change."""
        self._passes.require_values("Influence")

    def checksum(self) -> int:
        return self._passes.checksum

    def settings(self) -> dict[str, int]:
        return {}

    def expected_samples(self) -> int:
        return self._passes.data.samples

    def describe_data(self) -> tuple[int | None, list[float]]:
        total = np.asarray(passes_of(self._objective).losses).sum(dtype=np.float64)
        return self._passes.data.samples, [float(total), self.totals.scale]

    def together(self, function: Callable[[], T]) -> list[T]:
        return [function()]

    def gather(self, array: Any) -> list[Any]:
        return [array]

    def _each(
        self, kernel: Kernel, *arrays: Any, passes: Any = None, **options: Any
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Each micro-batch's positions, with the kernel's result on it."""
        for part, found in (passes or self._passes).each(kernel, *arrays, mode="sample", **options):
            yield np.asarray(part.positions), replicated(found, self._passes.device)

    def gradients(self, most: int) -> Iterator[Stack]:
        passes = replace(self._passes, micro_batch=min(self._passes.micro_batch or most, most))
        held: list[tuple[np.ndarray, Leaves]] = []
        for positions, leaves in self._each(sample_gradients, passes=passes):
            if sum(len(own) for own, _ in held) + len(positions) > most:
                yield self._stacked(held)
            held.append((positions, leaves))
        yield self._stacked(held)

    def _stacked(self, held: list[tuple[np.ndarray, Leaves]]) -> Stack:
        """Empties the list, so that the gradients are not held twice."""
        positions = np.concatenate([own for own, _ in held])
        leaves = joined([own for _, own in held])
        held.clear()
        if self._terms is not None:
            terms = self._terms[positions]
            leaves = [x / terms.reshape(-1, *[1] * (x.ndim - 1)) for x in leaves]
        gradients = dict(zip(self.names, leaves, strict=True))
        return Stack(np.zeros(len(positions), int), positions, gradients)

    def products(self, directions: Directions, per: str, sink: Sink) -> None:
        if per == "term":
            raise CamberError(
                'per="term" needs the terms of a loss, and a JAX objective\'s loss returns only '
                'each sample\'s sum. Use per="sample" or per="parameter".'
            )
        parts = (directions.parts[name] for name in self.names)
        arrays = [(x.left, x.right) if isinstance(x, LowRank) else x for x in parts]
        for found in self._each(kernels.products, arrays, by_parameter=per == "parameter"):
            sink(*found)

    def quadratic_forms(self, inverse: Inverse, sink: Sink) -> None:
        form = QuadraticForm.of(inverse.blocks, inverse.damping)
        for found in self._each(kernels.quadratic_forms, form):
            sink(*found)

    def project(self, projection: Projection, writer: ShardWriter) -> None:
        arrays: tuple[Any, list[tuple[jax.Array, jax.Array]]] = projection.blocks, projection.sides
        for number, (batch, alone) in enumerate(self._passes.apart()):
            writer.saw(number, checksum(batch, writer.checksum))
            if number >= writer.first_batch:
                for positions, rows in self._each(kernels.features, *arrays, passes=alone):
                    writer.add(positions, rows, {})
        writer.require_all_seen()
