"""The part of an objective's data that one process of a report works on."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.batches import Batch
from camber.objective.data import Data
from camber.objective.objective import Objective
from camber.report.findings import Preview
from camber.report.subject import Subject, preview_of
from camber.runtime import ranks
from camber.runtime.isolation.randomness import GENERATORS, Randomness


class _Share:
    """Every `stride`-th batch of the first `limit` samples, from batch `first` on.

    Attributes:
        positions: For each sample of the last pass, its index in the whole data.
    """

    def __init__(self, source: Iterable[Batch], limit: int | None, first: int, stride: int) -> None:
        self.source, self.limit, self.first, self.stride = source, limit, first, stride
        self.positions: list[int] = []

    def __iter__(self) -> Iterator[Batch]:
        seen, self.positions = 0, []
        for index, batch in enumerate(self.source if self.limit != 0 else ()):
            count = batches.count_samples(batch) or 0
            if self.limit is not None and seen + count > self.limit:
                batch = batches.take(batch, count, slice(self.limit - seen))
                count = self.limit - seen
            if index % self.stride == self.first:
                self.positions += range(seen, seen + count)
                yield batch
            seen += count
            if seen == self.limit:
                return


def portion(title: str, objective: Objective, samples: int | None, group: Any) -> Subject:
    """Limits the objective to its first `samples`, and shares its batches among the `group`.

    An objective with a group of its own holds this rank's shard already.
    """
    source, prefix, first, stride = objective.data.source, "", 0, 1
    if objective.group is not None:
        rank, size = ranks.rank(objective.group), ranks.world_size(objective.group)
        prefix = f"rank {rank}, "
        samples = samples and len(range(rank, samples, size))
    elif group is not None:
        source = _require_same_data(source, group)
        objective.group, first, stride = group, ranks.rank(group), ranks.world_size(group)
    share = None
    if samples is not None or stride > 1:
        share = _Share(source, samples, first, stride)
        objective.data = Data(iter(share) if isinstance(source, Iterator) else share, False, True)

    def preview(index: int) -> Preview:
        position = index if share is None else share.positions[index]
        return preview_of(objective, index, f"{prefix}sample {position}")

    return Subject(title, objective, preview)


def _require_same_data(source: Iterable[Batch], group: Any) -> Iterable[Batch]:
    """Refuses data that the user has sharded already: sharding it again would drop most of it."""
    with Randomness([], GENERATORS).seeded(0):
        start = list(itertools.islice(source, 1))
    marks = [
        (leaf.shape, float(leaf.detach().cpu().to(torch.float64).nan_to_num().sum()))
        if isinstance(leaf, Tensor)
        else repr(leaf) * (batches.length(leaf) is not None)
        for leaf in batches.leaves(start)
    ]
    if any(other != marks for other in ranks.gather(group, marks)):
        raise CamberError(
            "The ranks hold different data, but the objective has no group. If each holds its own "
            "shard, give the function a parameter `group` and pass it on to camber.Objective."
        )
    return itertools.chain(start, source) if isinstance(source, Iterator) else source
