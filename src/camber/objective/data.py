"""The data as a sequence of batches that is the same on every pass."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from camber.autograd.tensors import view_base
from camber.base.errors import CamberError, InvalidArgument
from camber.base.memory import format_bytes
from camber.objective import batches
from camber.objective.batches import Batch


def _may_be_splits(tensors: Sequence[Tensor]) -> bool:
    """Whether they look like `rows.split(n)`: of one kind, and unequal in length or adjacent."""
    if len({(tensor.shape[1:], tensor.dtype) for tensor in tensors}) > 1 or tensors[0].ndim == 0:
        return False
    return any(
        len(one) != len(other)
        or (
            view_base(one) is view_base(other) is not one
            and one.storage_offset() + len(one) * one.stride(0) == other.storage_offset()
        )
        for one, other in pairwise(tensors)
    )


def _is_one_batch(data: Any, has_forward: bool) -> bool:
    if (
        isinstance(data, Tensor | Mapping)
        or batches.is_graph(data)
        or not isinstance(data, Iterable)
    ):
        return True
    if not isinstance(data, tuple | list):
        return False
    if hasattr(data, "_fields"):
        return True
    if all(isinstance(item, Tensor) for item in data) and len(data) > 1:
        is_pair = len(data) == 2 and not has_forward and data[0].shape == data[1].shape
        if _may_be_splits(data) and not is_pair:
            raise InvalidArgument(
                f"The data is {len(data)} tensors of one kind: the fields of one batch, or several "
                "batches? Say which with single_batch=True or single_batch=False."
            )
        return True
    nested = [isinstance(item, tuple | list | Mapping) for item in data]
    if isinstance(data, tuple):
        return not all(nested)
    return any(isinstance(item, Tensor) for item in data)


def _without_repeats(loader: Any) -> Any:
    """Leaves out the repeats with which a `DistributedSampler` evens out the ranks."""
    sampler: Any = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    is_padded = isinstance(sampler, DistributedSampler) and not sampler.drop_last
    if not (isinstance(loader, DataLoader) and is_padded):
        return loader
    size, rank, ranks = len(sampler.dataset), sampler.rank, sampler.num_replicas
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    batch_sampler.sampler = list(sampler)[: len(range(rank, size, ranks))]
    trimmed = copy.copy(loader)
    vars(trimmed).update(batch_sampler=batch_sampler, persistent_workers=False)
    return trimmed


def _with_own_workers(loader: Any) -> Any:
    """Persistent workers serve one iteration, so a second would cut the user's epoch short."""
    if not (isinstance(loader, DataLoader) and loader.persistent_workers):
        return loader
    own = copy.copy(loader)
    vars(own).update(persistent_workers=False)
    return own


class Data:
    """Keeps the batches while they fit. Beyond that it reads them again, and checks them.

    Args:
        is_shard: Whether other ranks hold the rest of the data.

    Attributes:
        kept: The batches, if they are in memory.
        held_bytes: What camber's copies of them take. A list that the user holds costs nothing.
        overflowed: Whether they are too large to keep.
        reordered: Whether the last pass gave the first one's samples in another order.
    """

    def __init__(
        self, source: Any, single_batch: bool | None, has_forward: bool, *, is_shard: bool = False
    ) -> None:
        if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
            raise InvalidArgument("The data is a Dataset of samples. Wrap it in a DataLoader.")
        if single_batch is None:
            single_batch = _is_one_batch(source, has_forward)
        source = _without_repeats(source) if is_shard else source
        self.source = [source] if single_batch else source
        self.kept: list[Batch] | None = None
        if isinstance(self.source, list | tuple):
            self.kept = list(self.source)
        self.held_bytes, self.overflowed, self.reordered = 0, False, False
        self._digests: tuple[int, int] | None = None

    def batch_count(self) -> int | None:
        if self.kept is not None:
            return len(self.kept)
        streams = isinstance(getattr(self.source, "dataset", None), IterableDataset)
        return len(self.source) if isinstance(self.source, Sized) and not streams else None

    def expected_samples(self) -> int | None:
        """N, as far as it can be told without a pass."""
        if self.kept is not None:
            return sum(batches.count_samples(batch) or 0 for batch in self.kept)
        loader: Any = self.source
        if getattr(loader, "batch_size", None) is None or self.batch_count() is None:
            return None
        return min(len(loader) * loader.batch_size, len(getattr(loader, "dataset", ())))

    def read(self, memory: int, iterate: Callable[[Any], Iterator[Batch]]) -> Iterator[Batch]:
        """One pass. Kept batches take a quarter of `memory`, or all of it for a generator.

        Args:
            iterate: Stands in for `iter`, so that the caller can seed the loader's random numbers.
        """
        if self.kept is None and isinstance(self.source, Iterator):
            self._exhaust_generator(iterate(self.source), memory)
        if self.kept is None:
            yield from self._stream(iterate(_with_own_workers(self.source)), memory // 4)
        else:
            yield from self.kept

    def _exhaust_generator(self, source: Iterator[Batch], budget: int) -> None:
        if self.overflowed:
            raise CamberError(
                "The data is a generator that failed or did not fit on an earlier pass."
            )
        self.overflowed, kept, size = True, [], 0
        for batch in source:
            size += batches.size_in_bytes(batch)
            if size > budget:
                raise CamberError(
                    f"The data is a generator, which can be read only once, and exceeds the "
                    f"{format_bytes(budget)} in which batches may be kept. Pass a DataLoader or "
                    "another iterable that can be read again, or raise `memory`."
                )
            kept.append(batches.private_copy(batch))
        self.kept, self.held_bytes, self.overflowed = kept, size, False

    def _stream(self, source: Iterator[Batch], budget: int) -> Iterator[Batch]:
        kept: list[Batch] = []
        size = contents = order = 0
        with ExitStack() as stack:
            for generator in _own_generators(self.source):
                stack.callback(generator.set_state, generator.get_state())
            for batch in source:
                size += batches.size_in_bytes(batch)
                if size <= budget and not self.overflowed:
                    kept.append(batches.private_copy(batch))  # A loader may reuse its buffers.
                    self.held_bytes = size
                else:
                    self.overflowed, self.held_bytes = True, 0
                    while kept:
                        contents, order = _digest(kept.pop(0), contents, order)
                    contents, order = _digest(batch, contents, order)
                yield batch
        if not self.overflowed:
            self.kept = kept
            return
        first = self._digests = self._digests or (contents, order)
        if contents != first[0]:
            raise CamberError(
                "The data differs from one pass to the next (random augmentation, shuffling with "
                "drop_last, or a stream), and is too large to keep. Make it repeatable, or raise "
                "`memory`."
            )
        self.reordered = order != first[1]


def _own_generators(loader: Any) -> list[torch.Generator]:
    samplers = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    owners = [loader, *samplers, getattr(samplers[1], "sampler", None)]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _digest(batch: Batch, contents: int, order: int) -> tuple[int, int]:
    """Adds a batch to two checksums: of the set of samples, and of their sequence."""
    samples = batches.count_samples(batch) or 1
    sums = [0] * samples
    for leaf in batches.leaves(batch):
        size = batches.length(leaf)
        if not size or size % samples:
            continue
        if isinstance(leaf, list | tuple):
            fold = size // samples
            rows: Any = ["\0".join(leaf[i : i + fold]).encode() for i in range(0, size, fold)]
        else:
            dense = torch.as_tensor(leaf, device="cpu").detach().to_dense()
            rows = dense.flatten().contiguous().view(torch.uint8).view(samples, -1).numpy()
        sums = [zlib.crc32(row, value) for row, value in zip(rows, sums, strict=True)]
    return contents + sum(value * value for value in sums), hash((order, *sums))
