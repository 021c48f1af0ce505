"""Sums of outer products of rows, which are what Kronecker factors are made of.

A dense sum of shape (G, W, W) is right up to the diagonal block of each band of rows, until
`symmetric` completes it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from camber.graph.chunking import chunks
from camber.graph.forms import Inputs
from camber.graph.patches import Patches
from camber.graph.row_sums import outer_products, summed_products, summed_squares
from camber.objective import onednn

_TILE = 16  # a cache line of float32
_ENTRIES_FOR_A_BAND = 2**17  # of the rows; with fewer, mirroring costs more than a band saves


def _bands(total: Tensor, most: int = 16) -> Iterator[tuple[int, int]]:
    """Narrower bands would save more arithmetic, at a worse rate."""
    width = total.shape[1]
    narrowest = (128 if width < 1024 else 256) if total.is_cpu else 1024
    count = max(min(width // narrowest, most), 1)
    return pairwise([*(width * band // count // _TILE * _TILE for band in range(count)), width])


def add_outer_products(total: Tensor, rows: Tensor) -> None:
    """Adds Σ r rᵀ over (…, G, W) rows to a dense sum, or its diagonal to a (G, W) one."""
    rows = rows.reshape(-1, *rows.shape[-2:])
    if total.ndim == 2:
        summed_squares(rows.flatten(1), total.view(-1))
        return
    bands, parts = list(_bands(total)), [rows]
    suits_onednn = onednn.pays(len(rows), total.shape[1], bands[0][1]) and onednn.accepts(rows)
    if suits_onednn and len(total) == 1 < len(bands):
        count = onednn.rounded(len(rows))  # transposed once here, or else for each band
        parts = [rows[:count, 0].T.contiguous().T[:, None], rows[count:]]
    for part in filter(len, parts):
        for start, stop in bands:
            outer_products(part[..., start:], part[..., start:stop], total[:, start:, start:stop])


def overlap_pays(inputs: Inputs) -> bool:
    """Whether `add_overlapping_patches` applies. Its many products must also fill a GPU."""
    if not (isinstance(inputs, Patches) and inputs.overlap):
        return False
    return inputs.images.is_cpu or math.prod(inputs.shape) * inputs.shape[3] > 2**34


def add_overlapping_patches(total: Tensor, patches: Patches) -> None:
    """`add_outer_products` for patches that overlap, in about 1/k of the arithmetic.

    Block (a, b) of the sum is Σₕ Uₕ₊ₐᵀ Uₕ₊ᵦ over the lines U. Blocks with the same a − b run over
    nearly the same lines, so each stretch of lines is multiplied once for all of them.
    """
    samples, _, groups, entries = patches.shape
    height, gap = patches.window.kernel[0], patches.window.dilation[0]
    blocks = total.view(groups, height, entries // height, height, entries // height)
    for part in chunks(samples, patches.entries_each // height, total):
        view = patches.lines(part).transpose(0, 1)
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
    """Runs of lines outside the padding, each with the b whose block (b + offset, b) has it."""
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


def symmetric(total: Tensor, factor: float) -> None:
    """Makes `total` the whole matrix, times `factor`."""
    if total.ndim == 2:
        total.mul_(factor)
        return
    for start, stop in _bands(total):
        total[:, start:stop, :stop].mul_(factor)
        _mirror(total, start, stop)


def write_symmetric(total: Tensor, rows: Tensor, factor: float) -> None:
    """Fills a (1, W, W) tensor with `factor` times Σ r rᵀ over a few (R, W) rows."""
    for start, stop in _bands(total, round(rows.numel() / _ENTRIES_FOR_A_BAND)):
        band = total[0, start:stop, :stop]
        summed_products(rows[:, start:stop], rows[:, :stop], band, factor, overwrite=True)
        _mirror(total, start, stop)


def _mirror(total: Tensor, start: int, stop: int) -> None:
    """Copies rows to their columns, by tiles, as a long column evicts itself from the cache."""
    if start:
        tiles = total[:, start:stop, :start].unflatten(2, (-1, _TILE)).transpose(1, 2).contiguous()
        total[:, :start, start:stop].unflatten(1, (-1, _TILE)).copy_(tiles.mT)
