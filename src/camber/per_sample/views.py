"""Which part of a parameter an operation reads."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


def stand_in(shape: Sequence[int]) -> Tensor:
    """A tensor to take views of, for their sizes and strides. Its memory is never touched."""
    return torch.empty(tuple(shape), dtype=torch.uint8, device="cpu")


class StridedView(NamedTuple):
    """A strided view of a row-major tensor: a transposed weight, or a third of a packed one."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor) -> "StridedView":
        strides = (
            0 if size == 1 else step for size, step in zip(view.shape, view.stride(), strict=True)
        )
        return cls(tuple(view.shape), tuple(strides), int(view.storage_offset()))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "StridedView":
        return cls.of(stand_in(shape))

    @property
    def entries(self) -> int:
        return math.prod(self.size)

    @property
    def storage_order(self) -> list[int]:
        """The axes, from the largest stride to the smallest."""
        return sorted(range(len(self.size)), key=lambda axis: -self.stride[axis])

    @property
    def is_slice(self) -> bool:
        """Whether it holds all the entries between its first and its last."""
        step = 1
        for axis in reversed(self.storage_order):
            if self.size[axis] > 1 and self.stride[axis] != step:
                return False
            step *= self.size[axis]
        return True

    def within(self, whole: Tensor, leading: int = 0) -> Tensor:
        """This part of a contiguous tensor, behind its `leading` axes."""
        size, stride = whole.shape[:leading] + self.size, whole.stride()[:leading] + self.stride
        return whole.as_strided(size, stride, whole.storage_offset() + self.offset)

    def expand(self, values: Tensor, shape: tuple[int, ...], leading: int = 0) -> Tensor:
        """Values of this part as a tensor of the whole `shape`, with zeros elsewhere."""
        lead, order = values.shape[:leading], _permutation(self)
        covers = self.entries == math.prod(shape)
        if covers and order is None:
            return values if values.shape[leading:] == shape else values.reshape(lead + shape)
        values = values.reshape(lead + self.size)
        if covers and order is not None:
            axes = [*range(leading), *(leading + axis for axis in order)]
            return values.permute(axes).reshape(lead + shape)
        whole = values.new_zeros(lead + shape)
        self.within(whole, leading).copy_(values)
        return whole


def are_disjoint(views: Sequence[StridedView]) -> bool:
    """Whether they are slices that do not overlap."""
    pairs = pairwise(sorted(views, key=lambda view: view.offset))
    are_apart = all(one.offset + one.entries <= other.offset for one, other in pairs)
    return are_apart and all(view.is_slice for view in views)


def assembled(parts: Sequence[tuple[StridedView, Tensor]], shape: tuple[int, ...]) -> Tensor:
    """The sum of some views' values, as a tensor of the whole `shape`."""
    if len(parts) == 1:
        return parts[0][0].expand(parts[0][1], shape)
    whole = parts[0][1].new_zeros(shape)
    for view, values in parts:
        view.within(whole).add_(values.reshape(view.size))
    return whole


@lru_cache(maxsize=4096)
def _permutation(view: StridedView) -> tuple[int, ...] | None:
    """The view's axes in storage order, or `None` if its entries are in that order already."""
    moving = [axis for axis in view.storage_order if view.size[axis] > 1]
    return None if moving == sorted(moving) else tuple(view.storage_order)
