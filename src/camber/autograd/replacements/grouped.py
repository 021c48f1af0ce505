"""Grouped matrix products, with which a mixture of experts runs all its experts in one call."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def grouped_product(
    kernel: Callable[..., Tensor], rows: Tensor, weights: Tensor, offs: Any = None, **options: Any
) -> Tensor:
    """(R, I) rows, sorted by group, times the (G, I, O) matrix of their group.

    As one product for each group, the graph shows each expert as a linear map with its own rows.
    The kernel itself loops in this way, except for bfloat16 on some GPUs.

    Args:
        kernel: Takes the other forms of the product.
        offs: (G,) where each group's rows end. Any rows after the last group give zeros.
    """
    is_plain = all(option is None for option in options.values())
    if not (is_plain and rows.ndim == 2 and weights.ndim == 3 and offs is not None):
        return kernel(rows, weights, offs, **options)
    sizes = [stop - start for start, stop in pairwise([0, *offs.tolist(), len(rows)])]
    *groups, rest = rows.split(sizes)
    with torch.autocast(rows.device.type, enabled=False):  # It does not act on the kernel either.
        products = [x @ w for x, w in zip(groups, weights.unbind(), strict=True) if len(x)]
    return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[2])])
