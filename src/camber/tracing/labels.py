"""What is known about the samples in a tensor.

A tensor without a label depends on no sample. The trace stores a label for each block of memory,
and not for each tensor. So views, and writes through views, need no rules of their own: a view's
strides tell where the samples lie in it.
"""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor


class Axis(NamedTuple):
    """Index i along `dim` depends on sample (i // inner) % N alone.

    For (N · T, D) rows that lie sample by sample, `inner` is T. Sequence-first, it is 1.
    """

    dim: int
    inner: int


class One(NamedTuple):
    """The whole tensor depends on one sample alone, as in a Python loop over the samples."""

    sample: int


class Mixed(NamedTuple):
    """An entry may depend on several samples.

    Attributes:
        cause: Why, as a clause.
        is_certain: Whether it does, as after a mean over the samples. Otherwise camber has only
            lost track of them.
    """

    cause: str
    is_certain: bool = False


Label = Axis | One | Mixed
MemoryLabel = int | One | Mixed
"""An integer is a period: byte b of the memory belongs to sample (b // period) % N."""

_CUT_APART = Mixed("the axis of the samples is sliced or split")


def label_of(tensor: Tensor, memory: MemoryLabel, samples: int) -> Label:
    """The label of a view into memory with that label."""
    if not isinstance(memory, int):
        return memory
    period, rest = divmod(memory, tensor.element_size())
    if rest:
        return _CUT_APART
    return _locate(period, tensor.shape, tensor.stride(), tensor.storage_offset(), samples)


def memory_label(tensor: Tensor, label: Label, samples: int) -> MemoryLabel:
    """The label for the tensor's memory under which the tensor has `label`."""
    if not isinstance(label, Axis):
        return label
    period = tensor.stride(label.dim) * label.inner * tensor.element_size()
    found = label_of(tensor, period, samples) if period else _CUT_APART
    return period if isinstance(found, Axis) and found == label else _CUT_APART


@lru_cache(maxsize=4096)
def _locate(
    period: int, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, samples: int
) -> Label:
    cycle, axis, extent = period * samples, None, 0
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size <= 1 or stride % cycle == 0:  # A step along this axis stays with its sample.
            continue
        # The one axis that may run over the samples goes through all of them a whole number of
        # times. The other axes together must stay within one sample's stretch of memory.
        if axis is None and period % stride == 0 and size * stride % cycle == 0:
            axis = dim
        else:
            extent += (size - 1) * stride
    start = offset % cycle
    if axis is None:
        return One(start // period) if start % period + extent < period else _CUT_APART
    return Axis(axis, period // strides[axis]) if start + extent < strides[axis] else _CUT_APART
