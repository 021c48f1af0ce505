"""A few subsets of the samples, enough to tell any two apart. A probe runs once for each subset."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import combinations, count, islice

import torch
from torch import Tensor

from camber.autograd.tensors import noise_like


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def separating_subsets(size: int) -> Tensor:
    """(m, size) booleans on the CPU, with m about log₂(size) + 2. They are to be read only.

    For any two members i and j, some subset holds i and not j. That is so because each member
    is in exactly half of the subsets, and no two members are in the same ones (Sperner 1928).
    """
    subsets = next(m for m in count(2) if math.comb(m, m // 2) >= size)
    halves = list(islice(combinations(range(subsets), subsets // 2), size))
    members = torch.zeros(subsets, size, dtype=torch.bool, device="cpu")
    return members.scatter_(0, torch.tensor(halves, device="cpu").T, True)


def coupled_axes(product: Callable[[Tensor], Tensor], like: Tensor) -> Iterator[int]:
    """The axes along which a matrix connects different indices, judged by exact zeros.

    Args:
        product: Multiplies the matrix with a tensor shaped `like` this.
    """
    probe = noise_like(like)
    for axis, size in enumerate(like.shape):
        for subset in separating_subsets(size) if size > 1 else ():
            inside = subset.to(like.device).view(-1, *[1] * (like.ndim - axis - 1))
            if bool(product(probe * inside).masked_fill(inside, 0).any()):
                yield axis
                break
