"""Holds rows back until there are enough for a fast product.

Adding a few rows to a wide factor takes as long as reading and writing the factor. And a factor
that gets at most half as many rows as it is wide is best left as those rows.
"""

import torch
from torch import Tensor

from camber.linalg.kronecker.root import Root
from camber.objective import allocation
from camber.quantities.kronecker.moments import add_outer_products, symmetric, write_symmetric

_MOST_LATER = 128  # rows that may wait once the sum is written


class _BandedRoot(Root):
    """Computes one triangle of its entries."""

    def entries(self) -> Tensor:
        total = allocation.empty(self.rows, (1, self.rows.shape[2], self.rows.shape[2]))
        write_symmetric(total, self.rows[0], self.weight)
        return total


class Backlog:
    """The one way to the sums that it starts, as they may lag behind or be unwritten.

    Args:
        memory: The bytes that waiting rows may take. With none, every sum is always up to date.
    """

    def __init__(self, memory: int) -> None:
        self._room, self._defers = memory, memory > 0
        self._waiting: dict[Tensor, list[Tensor]] = {}
        self._unwritten: set[Tensor] = set()

    def start(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A sum of nothing."""
        if not (self._defers and len(shape) == 3 and shape[0] == 1):
            return allocation.empty(like, shape).zero_()
        total = like.new_empty(1).as_strided(shape, (0, 0, 0))  # it gets memory once it is written
        self._waiting[total] = []
        self._unwritten.add(total)
        return total

    def add(self, total: Tensor, rows: Tensor) -> None:
        """`add_outer_products`, now or later."""
        waiting, width = self._waiting.get(total), rows.shape[-1]
        count = width // 2 if total in self._unwritten else min(width // 2, _MOST_LATER)
        entries, most = rows.numel(), count * width
        if waiting is None or entries > most or rows.nbytes > self._room:
            return add_outer_products(self.up_to_date(total), rows)
        if entries + sum(map(Tensor.numel, waiting)) > most:
            self.up_to_date(total)
        # A copy, as they may lie in a larger tensor, or in one that the model writes again.
        waiting.append(rows.clone(memory_format=torch.contiguous_format).view(-1, width))
        self._room -= rows.nbytes

    def up_to_date(self, total: Tensor) -> Tensor:
        """The sum, for others to add to."""
        if total in self._unwritten:
            self._unwritten.remove(total)
            total.data = allocation.empty(total, total.shape).zero_()
        if self._waiting.get(total):
            add_outer_products(total, self._take(total)[:, None])
        return total

    def finish(self, total: Tensor, factor: float) -> Tensor | Root:
        """The whole matrix, times `factor`. It uses `total` up."""
        if total in self._unwritten and any(map(len, self._waiting[total])):
            return _BandedRoot(self._take(total)[None], factor)
        symmetric(self.up_to_date(total), factor)
        return total

    def _take(self, total: Tensor) -> Tensor:
        waiting = self._waiting[total]
        rows = waiting[0] if len(waiting) == 1 else torch.cat(waiting)
        waiting.clear()
        self._room += rows.nbytes
        return rows
