"""The passes over a PyTorch objective."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from camber.autograd.second_order import recording_gradients
from camber.base.errors import CamberError, InvalidArgument, warn_of_changes
from camber.base.float32 import torch_float32
from camber.base.quantities import Gradient, Quantity
from camber.capture.capture import Capture, Gradients
from camber.influence.directions import Directions
from camber.influence.inverse import Inverse
from camber.influence.projection import Projection
from camber.influence.pytorch.features import Features
from camber.influence.pytorch.measurement import (
    may_see_others,
    own_cotangents,
    separate,
    shares_a_pass,
)
from camber.influence.pytorch.products import Products
from camber.influence.pytorch.stream import Stream, checksum
from camber.influence.pytorch.terms import term_products
from camber.influence.shards import ShardWriter
from camber.influence.source import Sink, Stack, Totals
from camber.linalg.layout import Layout
from camber.objective.data import Data
from camber.objective.objective import Objective, variant
from camber.per_sample.workspace import Workspace
from camber.quantities.collection import collect
from camber.quantities.quadratic_form import QuadraticForm
from camber.runtime import ranks
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.fingerprint import Fingerprint
from camber.runtime.isolation.randomness import Randomness
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Pass, Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts, Sums
from camber.runtime.settings import settings_of

T = TypeVar("T")
Visit = Callable[[MicroBatch, np.ndarray, Pass], bool | None]
"""Takes a micro-batch, its samples' positions and the pass. It returns true to end the pass."""

_KEPT_COUNTS = ("samples", "weight", "terms", "reduction")


class TorchSource:
    """See `Source`."""

    def __init__(self, objective: Objective, *, is_queries: bool = False) -> None:
        plan, self._group = self._plan(objective, "Influence"), objective.group
        self.names = list(objective.layout.shapes)
        self.layout, self.like, self.rank = objective.layout, plan.like, ranks.rank(self._group)
        self.memory = min(ranks.gather(self._group, plan.memory))
        self.totals = Totals(1.0, 1.0, 0, 0)
        self._is_queries, self._leaves, self._objective = is_queries, plan.parameters, objective

        def open_data() -> None:
            self._data = Stream(objective.data, objective.seed, may_keep=is_queries)

        self.together(open_data)
        self._fingerprint = None if is_queries else Fingerprint(objective.model)
        self._settings = {} if is_queries else self.settings()

    def _plan(self, objective: Objective, label: str, **options: Any) -> Plan:
        return Plan.of(objective, label, **options)

    @classmethod
    def of_queries(cls, objective: Objective, layout: Layout) -> "TorchSource":
        if not isinstance(objective, Objective):
            raise InvalidArgument(
                "The queries must be a camber.Objective(model, loss, data) on the same model, not "
                f"a {type(objective).__name__}."
            )
        shapes = {name: tuple(p.shape) for name, p in objective.model.named_parameters()}
        if strangers := [n for n, shape in layout.shapes.items() if shapes.get(n) != shape]:
            raise InvalidArgument(f"The queries' model has no parameter like {strangers[0]}.")
        return cls(variant(objective, layout=layout, penalty=None), is_queries=True)

    def queries(self, objective: Objective) -> "TorchSource":
        source = self.of_queries(objective, self._objective.layout)
        own, theirs = (dict(x.model.named_parameters()) for x in (self._objective, objective))
        if any(own[name] is not theirs[name] for name in self.names):
            raise InvalidArgument("The queries must be an objective on the training's own model.")
        return source

    def collect(self, quantity: Quantity) -> Any:
        objective = variant(self._objective, data=self._data.keeping())
        found = collect(objective, quantity)
        # If the device has run out of memory, the limits that then sufficed serve all passes.
        self._objective.micro_batch, self._objective.memory = (
            objective.micro_batch,
            objective.memory,
        )
        self.memory = min(ranks.gather(self._group, objective.budget(self.like.device)))
        return found

    def own_part(self, curvature: Any) -> Any:
        return curvature

    def require_unchanged(self) -> None:
        if self._fingerprint is not None:
            self._fingerprint.require_same_tensors()
            warn_of_changes(self._settings, self.settings(), "this Influence was built")

    def settings(self) -> dict[str, int]:
        return settings_of(self._objective.model)

    def checksum(self) -> int:
        return ranks.checksum(self._objective.model)

    def expected_samples(self) -> int:
        order = self._data.order
        own = self._objective.data.expected_samples() if order is None else len(order.positions)
        return sum(ranks.gather(self._group, own or 0))

    def _iterate(self, source: Any) -> Iterator[Any]:
        return Randomness([self.like.device]).iterate(source, self._objective.seed)

    def describe_data(self) -> tuple[int | None, list[float]]:
        objective, order = self._objective, self._data.order
        data = Data(list(islice(self._data.read(0, self._iterate), 1)), False, True)
        first = variant(objective, data=data, group=None, progress=False)

        def total(part: Pass) -> Sums:
            return {"total": sum((m.loss.total.detach() for m in part), self.like.new_zeros(()))}

        sums, counts = Passes(first, Plan.of(first, "Loss", order=0), is_part=True).run(total)
        size = None if order is None else len(order.positions)
        return size, [float(sums["total"]), counts.weight, counts.reduction == "mean"]

    def together(self, function: Callable[[], T]) -> list[T]:
        return ranks.together(self._group, function)

    def gather(self, array: Any) -> list[Any]:
        if self._group is None or not isinstance(array, Tensor):
            return ranks.gather(self._group, array)
        return [x.to(array.device) for x in ranks.gather(self._group, array.cpu().clone())]

    def _run(
        self,
        label: str,
        visit: Visit,
        *,
        data: Stream | None = None,
        start: tuple[int, Counts] | None = None,
        end: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> bool:
        """One pass. Returns whether all ranks have reached the end of their data.

        Args:
            start: The batch to start at, and the counts of those before it.
            end: Called once this rank's data has ended.
            options: Those of the plan.
        """
        stream = data or self._data
        objective = variant(self._objective, data=stream)
        plan = self._plan(objective, label, per_sample=True, **options)
        seen: list[int | None] = [None]

        def work(current: Pass) -> Sums:
            first, current.counts = start or (0, Counts())
            micro_batches = current.starting_at(first)
            for micro_batch in micro_batches:
                if not self._is_queries or shares_a_pass(micro_batch.loss, objective):
                    micro_batch.require_separate_samples(objective.coupled)
                with torch_float32(plan.precision):
                    is_enough = visit(micro_batch, stream.positions(micro_batch), current)
                if is_enough:
                    micro_batches.close()
                    return {}
                del micro_batch  # Its graph must be gone before the next is built.
            stream.require_all(current.counts.samples)
            end()
            seen[0] = current.counts.samples
            return {}

        with recording_gradients():
            counts = Passes(objective, plan, is_part=True).run(work)[1]
        if counts.nonlinear and (self._is_queries or counts.sample_scale != 1):
            counts.require_linear("Influence")
        if None in ranks.gather(self._group, seen[0]):
            return False
        if not (self._is_queries and counts.samples):  # A query without a target has zero scores.
            counts.require_data()
        if not counts.uses_parameters:
            raise CamberError(
                "The loss depends on none of the chosen parameters, so all scores would be zero. "
                "Check `params`, and that the model does not run under no_grad or detach."
            )
        scales = (1.0, 1.0) if self._is_queries else (counts.scale, counts.sample_scale)
        self.totals = Totals(*scales, *stream.locate(seen[0] or 0, self._group))
        return True

    def _backward(self, micro_batch: MicroBatch, deliver: Callable[[Gradients], None]) -> None:
        """Delivers the per-sample gradients a layer at a time, as one backward pass goes."""
        loss = micro_batch.loss
        loss.require_no_bypass()
        cotangent = own_cotangents(loss) if self._is_queries else loss.gradient()
        capture = Capture(micro_batch, self._leaves, Workspace(self.like, self.memory))
        capture.backward(cotangent, self._leaves, (), deliver)

    def gradients(self, most: int) -> Iterator[Stack]:
        each = max(min(ranks.gather(self._group, most)) // ranks.world_size(self._group), 1)
        data = self._data.keeping()
        # The passes below end early. After a whole one, the data is kept or can be checked.
        self.together(lambda: sum(1 for _ in data.read(self.memory, self._iterate)))
        start, first, is_done = (0, Counts()), 0, False
        while not is_done:
            window = _Window(self, first, first + each, start)
            is_done = self._run("Gradients", window.visit, data=data, start=start)
            start, first = window.next_start, first + each
            self.together(window.finish)
            positions = self.gather(np.concatenate(window.positions))
            owners = np.repeat(np.arange(len(positions)), list(map(len, positions)))
            gradients = self._stacked(window.rows)
            if len(owners):
                yield Stack(owners, np.concatenate(positions), gradients)

    def _stored(self, name: str, rows: Tensor, number: int) -> Tensor:
        """What a window keeps of its `number`-th lot of gradients."""
        return rows

    def _stacked(self, rows: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        """The gradients of all ranks' windows."""
        return {n: self._joined(self.gather(self._joined(rows.pop(n)))) for n in self.names}

    @staticmethod
    def _joined(tensors: list[Tensor]) -> Tensor:
        filled = [tensor for tensor in tensors if len(tensor)] or tensors[:1]
        return filled[0] if len(filled) == 1 else torch.cat(filled)

    def _postpones(self, micro_batch: MicroBatch) -> bool:
        """Whether these queries are put off, as each needs a pass of its own."""
        return not shares_a_pass(micro_batch.loss, self._objective) or may_see_others(micro_batch)

    def _inner_products(self, directions: Directions, per: str) -> AbstractContextManager[Any]:
        if self._group is not None:
            _require_same(self.gather(_summary(directions)))
        return nullcontext(Products(directions))

    def products(self, directions: Directions, per: str, sink: Sink) -> None:
        columns = {n: i for i, n in enumerate(self._leaves)}
        checks: dict[Passes, DerivativeChecks] = {}

        def by_term(micro_batch: MicroBatch, positions: np.ndarray, current: Pass) -> None:
            own = checks.setdefault(current.passes, DerivativeChecks(current.passes.evaluator))
            sink(positions, term_products(micro_batch, directions, self.layout, own))

        def by_sample(micro_batch: MicroBatch, positions: np.ndarray, current: Pass) -> None:
            width = len(columns) if per == "parameter" else 1
            scores = self.like.new_zeros(width, directions.count, len(positions))

            def deliver(gradients: Gradients) -> None:
                for name, gradient in gradients.items():
                    if 0 not in gradient.shape:
                        scores[columns[name] % width] += products(name, gradient)

            self._backward(micro_batch, deliver)
            sink(positions, scores.movedim(0, 2) if per == "parameter" else scores[0])

        with self._inner_products(directions, per) as products:
            if per == "term":
                self._run("Scores", by_term, order=2, reads_graph=False)
            else:
                self._run("Scores", by_sample)

    def _forms(self, inverse: Inverse) -> AbstractContextManager[Any]:
        blocks, damping = inverse.blocks, inverse.damping
        if inverse.is_diagonal and len(damping) == len(self._leaves):
            by_name = {p.run.name: own for p, own in zip(blocks.parts, damping, strict=True)}
            return nullcontext(QuadraticForm(blocks.diagonal(), by_name))
        return nullcontext(QuadraticForm(blocks, damping))

    def quadratic_forms(self, inverse: Inverse, sink: Sink) -> None:
        def visit(micro_batch: MicroBatch, positions: np.ndarray, current: Pass) -> None:
            shares = [self.like.new_zeros(len(positions))]
            self._backward(micro_batch, lambda gradients: shares.extend(form(gradients).values()))
            sink(positions, torch.stack(shares).sum(0, keepdim=True))

        with self._forms(inverse) as form:
            self._run("Self-influence", visit)

    def project(self, projection: Projection, writer: ShardWriter) -> None:
        features = Features(projection)

        def visit(micro_batch: MicroBatch, positions: np.ndarray, current: Pass) -> None:
            rows = self.like.new_zeros(len(positions), features.width)
            self._backward(micro_batch, partial(features.add, into=rows))
            writer.add(positions, rows, {n: getattr(current.counts, n) for n in _KEPT_COUNTS})

        def watch(index: int, batch: Any) -> None:
            writer.saw(index, checksum(batch, writer.checksum if index else 0))

        data = self._data.watched(watch)
        start = writer.first_batch, Counts(**writer.counts, uses_parameters=bool(writer.counts))
        self._run("Index", visit, data=data, start=start, end=writer.require_all_seen)


class _Window:
    """Materialises the gradients of the samples `first:stop` of a pass.

    Attributes:
        next_start: The batch at which the next window's pass may start, and the counts before it.
    """

    def __init__(
        self, source: TorchSource, first: int, stop: int, start: tuple[int, Counts]
    ) -> None:
        self._source, self._first, self._stop = source, first, stop
        self.next_start, self._counts = start, start[1]
        self.positions = [np.zeros(0, np.int64)]
        self._postponed: list[tuple[np.ndarray, Objective]] = []
        shapes = source._objective.layout.shapes
        self.rows = {name: [source.like.new_zeros(0, *shape)] for name, shape in shapes.items()}

    def visit(self, micro_batch: MicroBatch, positions: np.ndarray, current: Pass) -> bool:
        if micro_batch.batch_index > self.next_start[0]:
            self.next_start = micro_batch.batch_index, self._counts
        self._counts = current.counts
        offset, samples = micro_batch.offset, micro_batch.samples
        chosen = slice(max(self._first - offset, 0), min(self._stop - offset, samples))
        source, objective = self._source, self._source._objective
        if source._is_queries and source._postpones(micro_batch):
            self._postponed += [
                (positions[n : n + 1], separate(micro_batch, n, objective))
                for n in range(chosen.start, chosen.stop)
            ]
        elif chosen.start < chosen.stop:
            found, number = dict[str, Tensor](), len(self.positions)

            def deliver(gradients: Gradients) -> None:
                for name, gradient in gradients.items():
                    found[name] = source._stored(name, gradient.materialize(chosen), number)

            source._backward(micro_batch, deliver)
            self.positions.append(positions[chosen])
            for name, rows in self.rows.items():
                shape = (chosen.stop - chosen.start, *rows[0].shape[1:])
                if name not in found:
                    found[name] = source._stored(name, rows[0].new_zeros(shape), number)
                rows.append(found[name])
        return offset + samples > self._stop

    def finish(self) -> None:
        """Runs the queries that need a pass of their own."""
        for position, alone in self._postponed:
            self.positions.append(position)
            for name, gradient in collect(alone, Gradient()).items():
                self.rows[name].append(gradient[None])


def _require_same(summaries: list[Tensor]) -> None:
    first = summaries[0]  # Processors may round one computation differently, which does no harm.
    if any(x.shape != first.shape or not x.allclose(first, 1e-2, 0, True) for x in summaries):
        raise CamberError(
            "The ranks hold different queries. Give each rank all of them, or pass `group` to the "
            "queries' objective too."
        )


def _summary(directions: Directions) -> Tensor:
    """A number for each direction, which differs where ranks hold different queries."""
    arrays = (
        part if isinstance(part, Tensor) else part.left.norm(dim=1) * part.right.norm(dim=1)
        for part in directions.parts.values()
    )
    return torch.stack([x.reshape(directions.count, -1).norm(dim=1) for x in arrays]).norm(dim=0)
