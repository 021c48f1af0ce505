"""The passes over a sharded model.

Each rank owns the parameters whose Kronecker factors it holds, and preconditions those parts of all
the queries. In a pass over the training data, the ranks fetch a layer's parts as they reach it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor

from camber.autograd.fsdp import find_mesh
from camber.base.errors import CamberError
from camber.capture.capture import Gradients
from camber.influence.directions import Directions
from camber.influence.inverse import Inverse
from camber.influence.pytorch.measurement import shares_a_pass
from camber.influence.pytorch.products import Products
from camber.influence.pytorch.source import TorchSource
from camber.linalg.layout import Layout
from camber.linalg.operator import Operator
from camber.objective.objective import Objective
from camber.per_sample.gradient import SampleGradient
from camber.quantities.quadratic_form import QuadraticForm
from camber.runtime import ranks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.plan import Plan
from camber.runtime.shards.dealt import DealtKronecker


def refuse(what: str) -> NoReturn:
    raise CamberError(f"Influence on a sharded model does not support {what}.")


class ShardedSource(TorchSource):
    """See `Source`. Its `layout` is that of the parameters that this rank owns."""

    def __init__(self, objective: Objective, *, is_queries: bool = False) -> None:
        self._first_plan = Plan.of(objective, "Influence", takes_shards=True)
        assert self._first_plan.shards is not None
        self._shards = self._first_plan.shards
        super().__init__(objective, is_queries=is_queries)
        self._exchange, self._owners = self._shards.exchange, self._shards.owners
        if len(set(self._owners.values())) < ranks.world_size(self._group):
            refuse("more ranks than there are modules with chosen parameters")
        shapes = objective.layout.shapes.items()
        self.layout = Layout({n: shape for n, shape in shapes if self._owners[n] == self.rank})
        self._account = self._exchange.open_account()

    def _plan(self, objective: Objective, label: str, **options: Any) -> Plan:
        """All passes share one set of stand-ins."""
        return replace(self._first_plan, label=label, **options)

    def require_unchanged(self) -> None:
        """A change may lie in one rank's shards alone."""
        ranks.together(self._group, super().require_unchanged)

    def own_part(self, curvature: Any) -> Any:
        if isinstance(curvature, DealtKronecker):
            if curvature.owners != self._owners:
                raise CamberError("The curvature is for other parameters than the objective.")
            return curvature.local
        if isinstance(curvature, Operator):
            refuse("exact solves, or factors that are not its own. Use EKFAC()")
        if not isinstance(curvature, Mapping):
            return curvature
        layout, own = self._shards.layout, dict[str, Tensor]()
        for name, shard in layout.split(layout.flatten(curvature)).items():
            whole = layout.shardings[name].gather(shard).view(layout.whole.shapes[name])
            own |= {name: whole} if name in self.layout.shapes else {}
        return own

    def _stored(self, name: str, rows: Tensor, number: int) -> Tensor:
        self._exchange.send(self._account, (name, self.rank, number), rows, self._owners[name])
        return rows.new_empty(len(rows), 0)

    def _stacked(self, rows: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        received, found = self._exchange.withdraw(self._account), {}
        for name, shape in self.layout.shapes.items():
            keys = sorted(key for key in received if key[0] == name)
            found[name] = self._joined([self.like.new_zeros(0, *shape), *map(received.pop, keys)])
        return found

    def _postpones(self, micro_batch: MicroBatch) -> bool:
        if not shares_a_pass(micro_batch.loss, self._objective):
            refuse("queries whose loss is not one of PyTorch's")
        return False

    @contextmanager
    def _inner_products(
        self, directions: Directions, per: str
    ) -> Iterator[Callable[[str, SampleGradient], Tensor]]:
        if per == "term":
            refuse('per="term"')

        def products(name: str, gradient: SampleGradient) -> Tensor:
            part = self._exchange.fetch(offer, name, self._owners[name])
            return Products(Directions(directions.count, {name: part}))(name, gradient)

        with self._exchange.offering(directions.parts.__getitem__) as offer:
            yield products

    @contextmanager
    def _forms(self, inverse: Inverse) -> Iterator[Callable[[Gradients], dict[str, Tensor]]]:
        damping = {p.run: own for p, own in zip(inverse.blocks.parts, inverse.damping, strict=True)}

        def form_of(names: tuple[str, ...]) -> QuadraticForm:
            blocks: Any = inverse.blocks.block(list(names))
            return QuadraticForm(blocks, [damping[part.run] for part in blocks.parts])

        def form(gradients: Gradients) -> dict[str, Tensor]:
            shares: dict[str, Tensor] = {}
            for owner in sorted({self._owners[name] for name in gradients}):
                own = {n: x for n, x in gradients.items() if self._owners[n] == owner}
                shares |= self._exchange.fetch(offer, tuple(own), owner)(own)
            return shares

        with self._exchange.offering(form_of) as offer:
            yield form

    def checksum(self) -> int:
        refuse("an index")

    def describe_data(self) -> tuple[int | None, list[float]]:
        refuse("an index")


def torch_source(objective: Any) -> TorchSource:
    is_sharded = isinstance(objective, Objective) and find_mesh(objective.model) is not None
    return (ShardedSource if is_sharded else TorchSource)(objective)
