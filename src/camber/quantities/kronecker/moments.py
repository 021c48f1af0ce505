"""Sums of outer products of rows, which are what Kronecker factors are made of.

A dense sum of shape (G, W, W) is right on and below its diagonal, until `symmetric` completes it.
"""

from itertools import pairwise

import torch
from torch import Tensor

from camber.graph.forms import chunks
from camber.graph.patches import Patches

_BAND = 128  # narrower bands would save more arithmetic, at a worse rate


def _add_product(target: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds leftᵀ right for (G, R, ·) rows, in place also for a strided target."""
    if len(target) == 1:
        target[0].addmm_(left[0].T, right[0])
    else:
        target += left.mT @ right


def add_outer_products(total: Tensor, rows: Tensor) -> None:
    """Adds Σ r rᵀ over (…, G, W) rows to a dense sum, or its diagonal to a (G, W) one."""
    rows = rows.reshape(-1, *rows.shape[-2:]).transpose(0, 1)
    if total.ndim == 2:
        total += rows.square().sum(1)
        return
    width = rows.shape[2]
    bands = min(max(width // _BAND, 1), 8)
    edges = [width * band // bands // 16 * 16 for band in range(bands)]
    for start, stop in pairwise([*edges, width]):
        _add_product(total[:, start:stop, :stop], rows[..., start:stop], rows[..., :stop])


def add_overlapping_patches(total: Tensor, patches: Patches) -> None:
    """`add_outer_products` for patches that overlap, in about 1/k of the arithmetic.

    Block (a, b) of the sum is Σₕ Uₕ₊ₐᵀ Uₕ₊ᵦ over the lines U. Blocks with the same a − b run over
    nearly the same lines, so each stretch of lines is multiplied once for all of them.
    """
    window, (samples, _, groups, _) = patches.window, patches.shape
    height, gap, count = window.kernel[0], window.dilation[0], window.positions[0]
    width = patches.shape[3] // height
    blocks = total.view(groups, height, width, height, width)
    for part in chunks(samples, patches.entries_each // height // 2, total):
        view = patches.lines(part).transpose(0, 1)
        lines = view.reshape(len(view), -1, groups, width)
        for offset in range(height):
            starts = [b * gap for b in range(height - offset)]
            for first, last in pairwise(sorted({*starts, *(start + count for start in starts)})):
                covering = [b for b, start in enumerate(starts) if start <= first < start + count]
                lower = lines[first + offset * gap : last + offset * gap].flatten(0, 1)
                upper, product = (
                    lines[first:last].flatten(0, 1),
                    total.new_zeros(groups, width, width),
                )
                if offset:
                    _add_product(product, lower.transpose(0, 1), upper.transpose(0, 1))
                else:
                    add_outer_products(product, upper)
                for b in covering:
                    blocks[:, b + offset, :, b] += product


def symmetric(total: Tensor, factor: float) -> Tensor:
    """The whole matrix, times `factor`. It overwrites `total`."""
    if total.ndim == 2:
        return total.mul_(factor)
    for start in range(0, total.shape[1], _BAND):
        band = slice(start, start + _BAND)
        corner = total[:, band, band].tril()
        torch.add(corner, corner.tril(-1).mT, out=total[:, band, band])
        total[:, band, : band.stop].mul_(factor)
        total[:, :start, band] = total[:, band, :start].mT
    return total
