"""An objective's data as a stream, which keeps no batch and knows each sample's position."""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.batches import Batch
from camber.objective.data import Data
from camber.runtime import ranks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.order import Order, in_order, is_loader

Iterate = Callable[[Any], Iterator[Batch]]

_READ_ONCE = (
    "The training data is a generator, and has been read already. Each call takes a pass, and so "
    "does each group of queries that fits in `memory`. Pass an iterable that can be read again, "
    "or write an index."
)
_NOT_REPEATABLE = (
    "The data gives other samples, or another order, from one pass to the next, so scores have no "
    "positions. Make it repeatable, or pass list(data)."
)


class Stream(Data):
    """The batches of `origin`, in one order on every pass.

    Args:
        may_keep: Whether batches are kept while they fit, as queries are.
    """

    def __init__(self, origin: Data, seed: int, *, may_keep: bool = False) -> None:
        self.order: Order | None = None
        self._origin: Data | None = origin
        self._may_keep, self._watch = may_keep, lambda index, batch: None
        source = origin.source
        if is_loader(source):
            (source, self.order), self._origin = in_order(source, seed), None
        elif origin.kept is not None:
            source, self._origin = origin.kept, None
        super().__init__(source, False, True)

    def keeping(self) -> "Stream":
        """For a job of several passes. A generator can serve it only by keeping its batches."""
        if not isinstance(self.source, Iterator):
            return self
        return self._with(_may_keep=True)

    def watched(self, watch: Callable[[int, Batch], None]) -> "Stream":
        """The same, with a call for each batch that is read, and its number."""
        return self._with(_watch=watch)

    def _with(self, **changes: Any) -> "Stream":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def read(self, memory: int, iterate: Iterate) -> Iterator[Batch]:
        for index, batch in enumerate(self._read(memory, iterate)):
            self._watch(index, batch)
            yield batch

    def _read(self, memory: int, iterate: Iterate) -> Iterator[Batch]:
        origin = self._origin
        if origin is not None and isinstance(origin.source, Iterator):
            if origin.kept is not None or self._may_keep:
                yield from origin.read(memory, iterate)
            else:
                yield from _read_once(origin, iterate)
            return
        try:
            yield from super().read(memory if self._may_keep else 0, iterate)
        except CamberError as error:
            raise CamberError(_NOT_REPEATABLE) from error
        if self.reordered:
            raise CamberError(_NOT_REPEATABLE)

    def positions(self, micro_batch: MicroBatch) -> np.ndarray:
        """(n,) those of its samples in this rank's data."""
        start, stop = micro_batch.offset, micro_batch.offset + micro_batch.samples
        if self.order is None:
            return np.arange(start, stop)
        self.order.require_batch(micro_batch.batch_index, start, stop)
        return self.order.between(start, stop)

    def require_all(self, samples: int) -> None:
        """Refuses a pass that has given fewer samples than the loader's sampler names."""
        if self.order is not None and len(self.order):
            self.order.require_batch(len(self.order), samples, samples)

    def locate(self, samples: int, group: Any) -> tuple[int, int]:
        """Where this rank's positions start among those of all ranks, and how many those are.

        Ranks that draw different samples of one data set share its positions. Otherwise each
        rank's data follows that of the rank before.
        """
        order = self.order
        sizes = ranks.gather(group, samples if order is None else order.size)
        parts = ranks.gather(group, None if order is None else order.positions)
        if len(sizes) > 1 and len(set(sizes)) == 1 and all(part is not None for part in parts):
            count = sum(map(len, parts))
            if count <= sizes[0] and len(np.unique(np.concatenate(parts))) == count:
                return 0, sizes[0]
        return sum(sizes[: ranks.rank(group)]), sum(sizes)


def _read_once(origin: Data, iterate: Iterate) -> Iterator[Batch]:
    """A generator's batches. A look at the first one alone does not use it up."""
    if origin.overflowed:
        raise CamberError(_READ_ONCE)
    generator = origin.source
    items = iterate(generator)
    first = list(map(batches.private_copy, itertools.islice(items, 1)))
    origin.source = itertools.chain(first, generator)
    yield from first
    # No other job may take what is left of it for all the data.
    origin.source, origin.overflowed = iter(()), True
    yield from items


def checksum(batch: Batch, before: int) -> int:
    """Adds the arrays and the texts of a batch to a checksum."""
    for leaf in batches.leaves(batch):
        if batches.is_graph(leaf):
            before = checksum(leaf.to_dict(), before)
        elif isinstance(leaf, torch.Tensor):
            values = leaf.detach().cpu().to_dense().flatten().contiguous()
            before = zlib.crc32(values.view(torch.uint8).numpy().data, before)
        elif batches.length(leaf) is not None:
            before = zlib.crc32(repr(np.asarray(leaf).tolist()).encode(), before)
    return before
