"""What the curvature operators share: the sum over the data, blocks and mini-batches."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.curvature.cache import GraphCache
from camber.linalg.layout import Layout
from camber.linalg.operator import Operator
from camber.objective import allocation
from camber.objective.data import Data
from camber.objective.evaluation import Piece
from camber.objective.precision import first_not_finite
from camber.objective.ranks import Sums, Tally
from camber.objective.second_order import Tensors
from camber.objective.sweep import Sweep

Product = Callable[[Tensors, Tensors], Sequence[Tensor | None]]
"""One piece's share of a product: (the vector by name, the parameters of the rows) -> the rows."""


def by_name(columns: Tensor, layout: Layout) -> list[Tensors]:
    """Each column of a (P, k) matrix as views shaped like the parameters."""
    rows = columns.detach().T
    return [
        layout.unflatten(row.clone() if row.is_inference() else row.contiguous()) for row in rows
    ]


class RunningSum:
    """k sums of per-parameter tensors. The first term is copied, which saves a pass of zeros."""

    def __init__(self, count: int, layout: Layout, sweep: Sweep) -> None:
        self._rows = allocation.empty(sweep.like, (count, layout.size))
        self._views = [list(layout.unflatten(row).values()) for row in self._rows]
        self._started = [False] * count

    def add(self, index: int, tensors: Sequence[Tensor | None]) -> None:
        targets, terms, started = [], [], self._started[index]
        for target, tensor in zip(self._views[index], tensors, strict=True):
            if tensor is not None:
                targets.append(target)
                terms.append(tensor.to(target.device))
            elif not started:
                target.zero_()
        if terms:
            torch._foreach_add_(targets, terms) if started else torch._foreach_copy_(targets, terms)
        self._started[index] = True

    def result(self) -> Tensor:
        """(k, P)."""
        return self._rows if all(self._started) else self._rows.zero_()


def require_finite(product: Tensor, argument: Tensor, name: str) -> Tensor:
    if first_not_finite([(name, product)]) is not None:
        if not bool(argument.isfinite().all()):
            raise CamberError("The vector holds NaN or infinity.")
        raise CamberError(
            f"A product with the {name} is not finite, although the loss is. Some operation has no "
            "finite derivative here (a root or a norm at zero, a masked infinity), or overflows."
        )
    return product


class CurvatureOperator(Operator):
    """A symmetric matrix that is a sum over pieces of the data, or a block of one.

    Args:
        prepare: Gives a piece's `Product`, which holds its graph.
    """

    row_layout: Layout
    column_layout: Layout

    def __init__(self, sweep: Sweep, prepare: Callable[[Sweep, Piece], Product]) -> None:
        layout = sweep.objective.layout
        shape = (layout.size, layout.size)
        super().__init__(shape, sweep.dtype, sweep.device, xp, symmetric=True, rows=layout)
        self._progress, self._memory = sweep.objective.progress, sweep.objective.memory
        self._sweep, self._cache = sweep, GraphCache(sweep, prepare)
        self._fixed_scale: float | None = None

    def _scale(self, tally: Tally) -> float:
        """What the sum over all pieces is multiplied by."""
        return tally.scale

    def _add_once(self, product: Tensor, V: Tensor) -> None:
        """Adds what is no sum over the data to the (P, k) product."""

    def _wanted(self) -> Tensors:
        return {name: self._sweep.parameters[name] for name in self.row_layout.shapes}

    def _matmat(self, V: Tensor) -> Tensor:
        sweep, count = self._sweep, V.shape[1]

        def work() -> Sums:
            vectors, wanted = by_name(V, self.column_layout), self._wanted()
            total = RunningSum(count, self.row_layout, sweep)
            for product in self._cache:
                for index, vector in enumerate(vectors):
                    total.add(index, product(vector, wanted))
                del product
            return {"rows": total.result()}

        rows = sweep.run(work, lambda: {"rows": V.new_zeros(count, self.shape[0])})["rows"]
        result = rows.mul_(self._fixed_scale or self._scale(sweep.tally)).T
        self._add_once(result, V)
        return require_finite(result, V, type(self).__name__)

    def _rmatmat(self, U: Tensor) -> Tensor:
        return self._block(self.column_layout, self.row_layout)._matmat(U)

    def _block(self, rows: Layout, columns: Layout) -> Operator:
        """Shares the kept graphs, and differentiates no further than the block needs."""
        block = copy.copy(self)
        block.row_layout, block.column_layout = rows, columns
        block.shape, block.symmetric = (rows.size, columns.size), rows == columns
        return block

    def _minibatches(self) -> Iterator[Operator]:
        sweep = self._sweep
        if sweep.objective.group is not None:
            raise CamberError("The mini-batch mode runs in one process. Use minibatch=False.")
        if not sweep.tally.samples:
            self @ sweep.like.new_zeros(self.shape[1])  # counts the data
        batches: Any = sweep.objective.data.kept
        if batches is None:
            raise CamberError("The mini-batch mode needs the batches in memory. Raise `memory`.")
        for batch in batches:
            objective = copy.copy(sweep.objective)
            objective.data = Data(batch, single_batch=True, has_forward=True)
            part = copy.copy(self)
            part._sweep = Sweep(objective, sweep.label, twice=True, per_sample=sweep.per_sample)
            part._sweep.is_part, part._sweep.autocast = True, sweep.autocast
            part._cache = GraphCache(part._sweep, self._cache.prepare)
            part._fixed_scale = len(batches) * self._scale(sweep.tally)
            yield part
