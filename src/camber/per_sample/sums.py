"""Sums over rows, each in the form that is fastest for its shape."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_MANY_ROWS, _SMALL_PRODUCT, _STRETCHES = 4096, 2**16, 8


def _memory_order(rows: Tensor) -> list[int] | None:
    """The axes from the largest stride on, behind the first. `None` if they are in that order.

    A sum is fast only if its result is in the order of its terms' memory.
    """
    if rows.ndim <= 2 or rows.is_contiguous():
        return None
    order = [0, *sorted(range(1, rows.ndim), key=lambda axis: -rows.stride()[axis])]
    moving = [axis for axis in order if rows.shape[axis] > 1]
    return None if moving == sorted(moving) else order


def _sum_in_order(
    add: Callable[[Tensor, Tensor | None], Tensor],
    rows: Tensor,
    into: Tensor | None,
    order: list[int],
) -> Tensor:
    axes = [axis - 1 for axis in order[1:]]
    total = add(rows.permute(order), None if into is None else into.permute(axes))
    return total.movedim(tuple(range(len(axes))), tuple(axes))


def squared_norms(rows: Tensor) -> Tensor:
    """Of (n, …) rows. A long row is summed in parts, which keeps float32 accurate."""
    if order := _memory_order(rows):
        rows = rows.permute(order)
        if not rows.is_contiguous():
            return torch.linalg.vector_norm(rows, dim=-1).square().flatten(1).sum(1)
    rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
    if rows.shape[1] <= 1024 or not rows.is_cpu:  # An accelerator sums in a tree anyway.
        return torch.linalg.vector_norm(rows, dim=1).square()
    width = math.gcd(rows.shape[1], 1024)
    if width < 64:
        return rows.square().sum(1)
    return torch.linalg.vector_norm(rows.reshape(len(rows), -1, width), dim=2).square().sum(1)


def summed_rows(rows: Tensor, into: Tensor | None = None) -> Tensor:
    """The sum of (n, …) rows, added to `into` if that is given."""
    if order := _memory_order(rows):
        return _sum_in_order(summed_rows, rows, into, order)
    return rows.sum(0) if into is None else into.add_(rows[0] if len(rows) == 1 else rows.sum(0))


def summed_squares(rows: Tensor, into: Tensor | None = None) -> Tensor:
    """`summed_rows` of the squared entries."""
    if order := _memory_order(rows):
        return _sum_in_order(summed_squares, rows, into, order)
    if rows.shape[1:].numel() < 2**15 or not rows.is_cpu:
        return summed_rows(rows * rows, into)
    into = rows.new_zeros(rows.shape[1:]) if into is None else into
    for row in rows.unbind():  # This reads each long row once, and makes no copy.
        into.addcmul_(row, row)
    return into


def outer_products(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
    """The (G, O, I) sum of the outer products of (…, G, O) rows with (…, G, I) rows.

    Args:
        into: A tensor, which may be strided, that the sum is added to.
    """
    left, right = left.flatten(0, -3), right.flatten(0, -3)
    (rows, groups, outputs), inputs = left.shape, right.shape[2]
    if groups > 1:
        product = left.permute(1, 2, 0) @ right.transpose(0, 1)
    elif rows >= _MANY_ROWS and outputs * inputs <= _SMALL_PRODUCT and left.is_cpu:
        # BLAS shares out the entries of the result, which are too few here. So the rows are split.
        count = math.gcd(rows, _STRETCHES)
        left, right = (x.reshape(count, rows // count, x.shape[-1]) for x in (left, right))
        product = torch.bmm(left.mT, right).sum(0, keepdim=True)
    elif into is None:
        product = torch.mm(left[:, 0].T, right[:, 0])[None]
    else:
        into[0].addmm_(left[:, 0].T, right[:, 0])
        return into
    return product if into is None else into.add_(product)
