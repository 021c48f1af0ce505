"""Sums of outer products of rows, which are what Kronecker factors are made of."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from camber.linalg.kronecker.root import Root
from camber.per_sample.patches import Patches
from camber.per_sample.sums import outer_products, summed_squares
from camber.per_sample.workspace import Workspace

_MOST_BUFFERED = 128  # In rows, once the matrix has been allocated.


class SecondMoment:
    """Σ r rᵀ over rows r of width W in each of G groups: (G, W, W) matrices or (G, W) diagonals.

    Adding a few rows to a wide matrix takes as long as reading and writing all of it, so rows are
    buffered until there are enough. If there are never more than W / 2 in all, the matrix is never
    allocated, and the result is a low-rank `Root`.

    Args:
        total: The sum so far. With `may_buffer` only its shape is used, and the sum starts at zero.
        may_buffer: Whether rows may be buffered. If not, they are added to `total` at once.
    """

    def __init__(self, total: Tensor, *, may_buffer: bool = False) -> None:
        self._total, self._is_allocated = total, not may_buffer
        self._buffer: list[Tensor] | None = [] if may_buffer else None
        self.is_dense = total.ndim == 3

    @staticmethod
    def zeros(like: Tensor, shape: tuple[int, ...], *, may_buffer: bool) -> "SecondMoment":
        may_buffer = may_buffer and len(shape) == 3 and shape[0] == 1
        total = like.new_zeros(()).expand(shape) if may_buffer else like.new_zeros(shape)
        return SecondMoment(total, may_buffer=may_buffer)

    def add(self, rows: Tensor) -> None:
        """Adds (…, G, W) rows."""
        width, rows = rows.shape[-1], rows.flatten(0, -3)
        most = min(width // 2, _MOST_BUFFERED) if self._is_allocated else width // 2
        if self._buffer is None or len(rows) > most:
            return _add_outer_products(self.matrix(), rows)
        if len(rows) + sum(map(len, self._buffer)) > most:
            self.matrix()
        # The rows are copied, as they may be a view of a tensor that is larger or is overwritten.
        self._buffer.append(rows.clone(memory_format=torch.contiguous_format))

    def merge(self, other: "SecondMoment") -> None:
        """Adds another sum of the same shape."""
        if other._is_allocated:
            self.matrix().add_(other._total)
        for rows in other._buffer or ():
            self.add(rows)

    def matrix(self) -> Tensor:
        """The sum so far, which the caller may add to. Only its lower triangle is up to date."""
        if not self._is_allocated:
            self._total, self._is_allocated = self._total.new_zeros(self._total.shape), True
        if self._buffer:
            _add_outer_products(self._total, torch.cat(self._buffer))
            self._buffer.clear()
        return self._total

    def finish(self, factor: float | Tensor) -> Tensor | Root:
        """The whole sum times `factor`. It is scaled in place, so call this once only."""
        if not self._is_allocated and self._buffer and sum(map(len, self._buffer)):
            rows = torch.cat(self._buffer).transpose(0, 1)
            if isinstance(factor, Tensor):  # Reading it would wait for the device.
                return Root(rows.mul_(factor.sqrt()), 1.0)
            return Root(rows, factor)
        total = self.matrix().mul_(factor)
        for start, stop in _bands(total) if self.is_dense else ():
            total[:, start:stop, stop:] = total[:, stop:, start:stop].mT
        return total


def _bands(total: Tensor) -> Iterator[tuple[int, int]]:
    """Ranges of columns, of which only the part from the diagonal down is computed.

    Narrower bands would skip more of the upper triangle, but small matrix products are slower.
    """
    width = total.shape[1]
    narrowest = (128 if width < 1024 else 256) if total.is_cpu else 1024
    count = max(min(width // narrowest, 16), 1)
    return pairwise([*(width * band // count // 16 * 16 for band in range(count)), width])


def _add_outer_products(total: Tensor, rows: Tensor) -> None:
    if total.ndim == 2:
        summed_squares(rows.flatten(1), total.view(-1))
        return
    for start, stop in _bands(total):
        outer_products(rows[..., start:], rows[..., start:stop], total[:, start:, start:stop])


def overlap_pays(patches: Patches) -> bool:
    """Whether the many small products of `add_overlapping_patches` fill the device."""
    return patches.images.is_cpu or math.prod(patches.shape) * patches.shape[3] > 2**34


def add_overlapping_patches(total: Tensor, patches: Patches, workspace: Workspace) -> None:
    """Adds Σ a aᵀ over patches that overlap, in 1/k of the arithmetic for a kernel of height k.

    Let Uₕ hold the patches of image line h, for a kernel of height 1. The sum has k × k blocks, and
    block (a, b) is Σₕ Uₕ₊ₐᵀ Uₕ₊ᵦ. Blocks with the same a − b sum over nearly the same lines, so
    each range of lines is multiplied once, and the product is added to all blocks that include it.
    """
    samples, _, groups, entries = patches.shape
    height, gap = patches.window.kernel[0], patches.window.dilation[0]
    blocks = total.view(groups, height, entries // height, height, entries // height)
    for chunk in workspace.chunks(samples, patches.entries_each // height):
        view = patches.lines(chunk).transpose(0, 1)
        lines = view.reshape(len(view), -1, groups, entries // height)
        for offset in range(height):
            shift = offset * gap
            for first, last, covering in _stretches(patches, offset):
                product = outer_products(lines[first + shift : last + shift], lines[first:last])
                for b in covering:
                    blocks[:, b + offset, :, b].add_(product)
                    if offset:
                        blocks[:, b, :, b + offset].add_(product.mT)


def _stretches(patches: Patches, offset: int) -> Iterator[tuple[int, int, list[int]]]:
    """Ranges of lines outside the padding, and each b whose block (b + offset, b) has them."""
    window = patches.window
    gap, padding = window.dilation[0], window.padding[0]
    lowest, highest = padding, padding + patches.images.shape[3] - offset * gap
    spans = [
        (max(b * gap, lowest), min(b * gap + window.positions[0], highest))
        for b in range(window.kernel[0] - offset)
    ]
    for first, last in pairwise(sorted({end for span in spans for end in span})):
        if covering := [b for b, (start, stop) in enumerate(spans) if start <= first < stop]:
            yield first, last, covering
