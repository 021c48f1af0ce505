"""The part of an objective's data that one process works on."""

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


class Share:
    """Every `stride`-th batch of the first `limit` samples, from batch `first` on.

    Attributes:
        prefix: What a sample's name starts with, to say whose data it is in.
        positions: For each sample of the last pass, its index in the whole data.
    """

    def __init__(
        self, source: Iterable[Batch], limit: int | None, first: int, stride: int, prefix: str
    ) -> None:
        self.source, self.limit, self.first, self.stride = source, limit, first, stride
        self.prefix = prefix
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


def share_of(objective: Objective, samples: int | None, group: Any) -> Share:
    """This rank's share of the first `samples`. The objective joins the `group`.

    An objective with a group of its own holds this rank's shard already.
    """
    source = objective.data.source
    if objective.group is not None:
        rank, size = ranks.rank(objective.group), ranks.world_size(objective.group)
        return Share(source, samples and len(range(rank, samples, size)), 0, 1, f"rank {rank}, ")
    if group is not None:
        source, objective.group = _require_same_data(source, group), group
    return Share(source, samples, ranks.rank(group), ranks.world_size(group), "")


def portion(title: str, objective: Objective, samples: int | None, group: Any) -> Subject:
    """Limits the objective to this rank's share of its first `samples`."""
    share = share_of(objective, samples, group)
    is_part = share.limit is not None or share.stride > 1
    if is_part or share.source is not objective.data.source:
        is_generator = isinstance(share.source, Iterator)
        objective.data = Data(iter(share) if is_generator else share, False, True)

    def preview(index: int) -> Preview:
        position = share.positions[index] if is_part else index
        return preview_of(objective, index, f"{share.prefix}sample {position}")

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
