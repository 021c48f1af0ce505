"""Sums of outer products of rows, which are what Kronecker factors are made of."""

from itertools import pairwise

import torch
from torch import Tensor

_BAND = 192  # narrower bands would save more arithmetic, at a worse rate


def add_outer_products(total: Tensor, rows: Tensor) -> None:
    """Adds Σ r rᵀ over (…, G, W) rows to the lower triangle of (G, W, W), or its diagonal to (G, W)."""
    rows = rows.reshape(-1, *rows.shape[-2:]).transpose(0, 1)
    if total.ndim == 2:
        total += torch.linalg.vector_norm(rows, dim=1).square_()
        return
    width = rows.shape[2]
    bands = min(max(width // _BAND, 1), 8)
    for start, stop in pairwise(width * band // bands for band in range(bands + 1)):
        left, right, target = (
            rows[..., start:stop].mT,
            rows[..., :stop],
            total[:, start:stop, :stop],
        )
        if len(rows) == 1:
            target[0].addmm_(left[0], right[0])  # writes in place to a strided target
        else:
            target += left @ right


def symmetric(total: Tensor, factor: float) -> Tensor:
    """The whole matrix of a sum from `add_outer_products`, times `factor`. It overwrites `total`."""
    if total.ndim == 3:
        for start in range(0, total.shape[1], _BAND):
            band = slice(start, start + _BAND)
            corner = total[:, band, band].tril()
            total[:, band, band] = corner + corner.tril(-1).mT
            total[:, :start, band] = total[:, band, :start].mT
    return total.mul_(factor)
