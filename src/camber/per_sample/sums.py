"""Sums over rows, each in the form that is fastest for its shape."""

import math

import torch
from torch import Tensor

_MANY_ROWS, _SMALL_PRODUCT, _ROW_GROUPS = 4096, 2**16, 8
_MOST_SQUARES = 2**22  # The entries that are squared at once.


def squared_norms(rows: Tensor) -> Tensor:
    """For (n, …) rows. A long row is summed in parts, which keeps float32 accurate."""
    entries = rows.shape[1:].numel()
    if entries <= 1024 or not rows.is_cpu:  # An accelerator sums in a tree anyway.
        return torch.linalg.vector_norm(rows.reshape(len(rows), entries), dim=1).square()
    if (width := math.gcd(entries, 1024)) < 64:
        return rows.reshape(len(rows), entries).square().sum(1)
    parts = torch.linalg.vector_norm(rows.reshape(len(rows), -1, width), dim=2)
    return torch.linalg.vecdot(parts, parts)


def summed_rows(rows: Tensor, into: Tensor | None = None) -> Tensor:
    """The sum of (n, …) rows, added to `into` if that is given."""
    return rows.sum(0) if into is None else into.add_(rows[0] if len(rows) == 1 else rows.sum(0))


def summed_squares(rows: Tensor, into: Tensor | None = None) -> Tensor:
    """`summed_rows` of the squared entries."""
    if rows.shape[1:].numel() < 2**15 or not rows.is_cpu:
        step = max(_MOST_SQUARES // max(rows.shape[1:].numel(), 1), 1)
        for part in rows.split(step) if len(rows) > step else [rows]:
            into = summed_rows(part * part, into)
        assert into is not None
        return into
    into = rows.new_zeros(rows.shape[1:]) if into is None else into
    for row in rows.unbind():  # This reads each long row once, and makes no copy.
        into.addcmul_(row, row)
    return into


def outer_products(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
    """The (G, O, I) sum of the outer products of (…, G, O) rows with (…, G, I) rows.

    Args:
        into: A tensor, which may be strided, that the sum is added to.
    """
    groups, outputs, inputs = *left.shape[-2:], right.shape[-1]
    rows = left.shape[:-2].numel()
    if groups > 1:
        product = left.flatten(0, -3).permute(1, 2, 0) @ right.flatten(0, -3).transpose(0, 1)
    elif rows >= _MANY_ROWS and outputs * inputs <= _SMALL_PRODUCT and left.is_cpu:
        # BLAS gives each thread some entries of the result. These are few, so the rows are split.
        count = math.gcd(rows, _ROW_GROUPS)
        left, right = (x.reshape(count, rows // count, x.shape[-1]) for x in (left, right))
        product = torch.bmm(left.mT, right).sum(0, keepdim=True)
    else:
        left, right = left.reshape(rows, outputs).T, right.reshape(rows, inputs)
        if into is None:
            return torch.mm(left, right)[None]
        into[0].addmm_(left, right)
        return into
    return product if into is None else into.add_(product)
