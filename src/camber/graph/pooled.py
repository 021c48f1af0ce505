"""Forms of a convolution that max pooling follows.

A channel's gradient is a weighted sum of the P patches at its maxima, where a matrix product takes
all T. That is what an embedding bag computes, with patches for a table and a bag for each channel.
"""

import math
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.graph.forms import Outer, Shift
from camber.graph.maxima import Maxima, Pooling
from camber.graph.patches import Patches
from camber.graph.place import Place

_LEAST_WORK = 2**22  # multiplications of the matrix product
_POSITIONS_FOR_A_MAXIMUM = 3  # a bag multiplies at half the rate of a matrix product, or less
_LONGEST_SUM = 2**12  # a bag adds its rows one by one, and so loses digits
_LARGEST_TABLE = 2**21  # entries for each sample; each channel reads it again
_WORTH_GATHERING = 128  # entries of a patch
_NARROWEST_LINE = 24
_WORTH_SUMMING = 64  # positions; with fewer, one product for all samples is faster


@cache
def _has_fast_bags() -> bool:
    """PyTorch compiles a kernel for them on these processors."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class Bags:
    """The patches at the maxima, for a convolution with one image for each sample.

    Attributes:
        height: Into how many bags a channel's sum is cut. Overlapping patches are read from their
            lines, which are fewer to copy and stay in the cache.
    """

    def __init__(self, patches: Patches, pooling: Pooling) -> None:
        self.patches, self.pooling = patches, pooling
        height = patches.window.kernel[0]
        by_line = patches.overlap and patches.shape[3] >= _NARROWEST_LINE * height
        self.height = height if by_line else 1
        self._kept: dict[range, tuple[Tensor, Tensor]] | None = None

    def pays(self, like: Tensor) -> bool:
        """Whether they are faster than a matrix product, in this type and on this device."""
        (samples, outputs, count), patches = self.pooling.positions.shape, self.patches
        _, positions, _, inputs = patches.shape
        return (
            (like.is_cpu and like.dtype == torch.float32 and _has_fast_bags())
            and samples * outputs * positions * inputs >= _LEAST_WORK
            and count <= min(positions // _POSITIONS_FOR_A_MAXIMUM, _LONGEST_SUM)
            and patches.entries_each // self.height <= _LARGEST_TABLE
            and (self.pooling.is_direct or inputs >= _WORTH_GATHERING)
        )

    @property
    def entries_each(self) -> int:
        """What a sample's table, indices and weights hold."""
        terms = self.height * self.pooling.positions.shape[1:].numel()
        return self.patches.entries_each // self.height + 2 * terms

    def keep(self) -> None:
        """Holds tables and indices once they are made."""
        self._kept = {}

    def weighted(self, weights: Tensor, samples: slice) -> Tensor:
        """The (n, O, I) sums of these samples' patches, with (n, O, P) weights."""
        (table, rows), (count, outputs, each) = self._table(samples), weights.shape
        starts = torch.arange(0, len(rows), each, dtype=rows.dtype, device=rows.device)
        terms = weights[:, :, None].expand(-1, -1, self.height, -1).contiguous().view(-1)
        sums = F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=terms)
        return sums.view(count, outputs, -1)

    def _table(self, samples: slice) -> tuple[Tensor, Tensor]:
        chosen, kept = range(self.patches.shape[0])[samples], self._kept
        if kept is not None and chosen in kept:
            return kept[chosen]
        found = self._make(samples)
        if kept is not None and sum(map(len, kept)) + len(chosen) <= self.patches.shape[0]:
            kept[chosen] = found
        return found

    def _make(self, samples: slice) -> tuple[Tensor, Tensor]:
        """The table, and its rows in the order (n, G, O, height, P)."""
        patches, window = self.patches, self.patches.window
        source = patches.lines(samples) if self.height > 1 else patches[samples]
        table = source.reshape(-1, patches.shape[3] // self.height)
        count, groups = len(source), window.groups
        line = window.dilation[0] * math.prod(window.positions[1:]) * groups
        positions = self.pooling.positions[samples].unflatten(1, (groups, -1))[:, :, :, None]
        rows = positions.to(torch.int32, memory_format=torch.contiguous_format)
        numbers = torch.arange(len(table), dtype=rows.dtype, device=rows.device).view(count, -1)
        firsts = numbers.unfold(1, groups, line)[:, : self.height].mT
        return table, torch.add(firsts[:, :, None, :, None], rows, alpha=groups).reshape(-1)


class PooledOuter(Outer):
    """`Outer`, whose cotangents are spread over all positions only if they are asked for."""

    valid = None

    def __init__(self, place: Place, maxima: Maxima, bags: Bags, anchor: Any) -> None:
        self.place, self.maxima, self.bags, self.anchor = place, maxima, bags, anchor
        self.right, self.positions = bags.patches, bags.patches.shape[1]

    @cached_property
    def left(self) -> Tensor:  # type: ignore[override]
        return self.maxima.spread.flatten(2).mT.unflatten(2, self.place.size[:2])

    @property
    def working_entries(self) -> int:
        return self.place.entries + self.bags.entries_each

    def explicit(self, samples: slice) -> Tensor:
        sums = self.bags.weighted(self.maxima.values[samples], samples)
        return sums.unflatten(1, self.place.size[:2])

    def total(self, weights: Tensor | None = None) -> Tensor | None:  # type: ignore[override]
        return None if self.positions >= _WORTH_SUMMING else super().total(weights)


class PooledShift(Shift):
    """`Shift`, likewise."""

    def __init__(self, place: Place, maxima: Maxima, positions: int, anchor: Any) -> None:
        self.place, self.maxima, self.positions, self.anchor = place, maxima, positions, anchor

    @cached_property
    def left(self) -> Tensor:  # type: ignore[override]
        return self.maxima.spread.flatten(2).mT

    @cached_property
    def gradients(self) -> Tensor:  # type: ignore[override]
        return self.maxima.values.mT.sum(1)
