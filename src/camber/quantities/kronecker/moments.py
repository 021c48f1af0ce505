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

_MOST_WAITING = 128  # Rows, once the matrix exists.


class SecondMoment:
    """Σ r rᵀ over rows r of width W in each of G groups, as a (G, W, W) matrix or its diagonal.

    Adding a few rows to a wide matrix takes as long as reading and writing it, so rows wait until
    there are enough. If there never are more than W / 2, the sum stays in the form of its rows.

    Args:
        total: A tensor of the sum's shape. With `may_wait`, its memory is not used.
        may_wait: Whether rows may wait. If not, `total` is always up to date.
    """

    def __init__(self, total: Tensor, *, may_wait: bool) -> None:
        self._total, self._is_written = total, not may_wait
        self._waiting: list[Tensor] | None = [] if may_wait else None

    @staticmethod
    def of_nothing(like: Tensor, shape: tuple[int, ...], *, may_wait: bool) -> "SecondMoment":
        may_wait = may_wait and len(shape) == 3 and shape[0] == 1
        total = like.new_zeros(()).expand(shape) if may_wait else like.new_zeros(shape)
        return SecondMoment(total, may_wait=may_wait)

    def add(self, rows: Tensor) -> None:
        """Takes (…, G, W) rows."""
        width, rows = rows.shape[-1], rows.flatten(0, -3)
        most = min(width // 2, _MOST_WAITING) if self._is_written else width // 2
        if self._waiting is None or len(rows) > most:
            return _add_outer_products(self.matrix(), rows)
        if len(rows) + sum(map(len, self._waiting)) > most:
            self.matrix()
        # They are copied, as they may lie in a larger tensor or in one that is written again.
        self._waiting.append(rows.clone(memory_format=torch.contiguous_format))

    def matrix(self) -> Tensor:
        """The sum so far, for the caller to add to. Only its lower triangle is kept right."""
        if not self._is_written:
            self._total, self._is_written = self._total.new_zeros(self._total.shape), True
        if self._waiting:
            _add_outer_products(self._total, torch.cat(self._waiting))
            self._waiting.clear()
        return self._total

    def finish(self, factor: float) -> Tensor | Root:
        """The whole sum times `factor`. It uses this object up."""
        if not self._is_written and self._waiting and sum(map(len, self._waiting)):
            return Root(torch.cat(self._waiting).transpose(0, 1), factor)
        total = self.matrix().mul_(factor)
        for start, stop in _bands(total) if total.ndim == 3 else ():
            total[:, start:stop, stop:] = total[:, stop:, start:stop].mT
        return total


def _bands(total: Tensor) -> Iterator[tuple[int, int]]:
    """Bands of columns. Narrower ones would skip more of the upper triangle, at a worse rate."""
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

    Block (a, b) of the sum is Σₕ Uₕ₊ₐᵀ Uₕ₊ᵦ over the lines U. Blocks with the same a − b run over
    nearly the same lines, so each stretch of lines is multiplied once for all of them.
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
    """Ranges of lines outside the padding, each with the b whose block (b + offset, b) has it."""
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
