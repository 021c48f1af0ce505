"""The user's data as one fixed sequence of batches."""

import sys
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import Any

import jax
import numpy as np

from camber.base.errors import CamberError, InvalidArgument
from camber.base.memory import format_bytes
from camber.jax.model import Batch
from camber.jax.trees import checksum, is_under_jit, snapshot


class Data:
    """Reads the data once and keeps it, so that shuffling cannot change the objective.

    Data that exceeds `budget` bytes is read again on each pass, and must then be the same.
    `visit` is called on each batch of the first reading.
    """

    def __init__(self, source: Any, budget: int, visit: Callable[[Batch], Any]) -> None:
        _require_batches(source)
        self._source = source
        self._kept: dict[int, Batch] = {}
        self._checksums: dict[int, int] = {}
        self.samples = self.largest = held = 0
        in_memory = isinstance(self._source, list | tuple)
        for index, batch in self._read():
            visit(batch)
            self.samples += batch.size
            self.largest = max(self.largest, batch.size)
            held += sum(array.nbytes for array in jax.tree.leaves(batch))
            self._kept[index] = batch
            if in_memory or held <= budget or is_under_jit():
                continue
            if isinstance(self._source, Iterator):
                raise CamberError(
                    f"The data is an iterator, which can be read only once, and it exceeds the "
                    f"{format_bytes(budget)} that may be kept. Pass something that can be iterated "
                    "again, or raise `memory`."
                )
            self._checksums |= {i: checksum(kept) for i, kept in self._kept.items()}
            self._kept.clear()
        if not self.samples:
            raise CamberError("The data is empty. If it is a generator, it may have been used up.")

    def __iter__(self) -> Iterator[tuple[int, Batch]]:
        """The batches that hold samples, each with its index in the data."""
        if self._kept:
            yield from self._kept.items()
            return
        seen = 0
        for index, batch in self._read():
            if self._checksums.get(index) != checksum(batch):
                break
            seen += batch.size
            yield index, batch
        else:
            if seen == self.samples:
                return
        raise CamberError(
            "The data differs from one pass to the next (shuffling, random augmentation), and is "
            "too large to be kept. Make it repeat exactly, or raise `memory`."
        )

    def only(self, index: int, batch: Batch) -> "Data":
        """One of the batches, as data of its own."""
        part = copy(self)
        part._kept, part.samples = {index: batch}, batch.size
        return part

    def _read(self) -> Iterator[tuple[int, Batch]]:
        start = 0
        for index, item in enumerate(self._source):
            inputs, targets, size = _parse(item, index)
            if size:
                yield index, Batch(inputs, targets, np.arange(start, start + size))
            start += size


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _require_batches(source: Any) -> None:
    if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
        raise InvalidArgument(f"data must be a batch or an iterable of batches, not {source!r}.")
    torch_data: Any = sys.modules.get("torch.utils.data")
    is_dataset = torch_data and isinstance(source, torch_data.Dataset)
    if is_dataset and not isinstance(source, torch_data.IterableDataset):
        raise InvalidArgument("The data is a Dataset of samples. Wrap it in a DataLoader.")


def is_one_batch(source: Any, trace: Callable[[Batch], Any]) -> bool:
    """Whether the data is one batch or several. `trace` raises if the model rejects a batch."""
    if _is_array(source) or isinstance(source, Mapping):
        return True
    if not isinstance(source, list | tuple) or len(source) != 2:
        return False
    if hasattr(source, "_fields"):
        return True
    if all(isinstance(item, list | tuple | Mapping) for item in source):
        return _is_pair_of_containers(source, trace)
    if isinstance(source, list) and all(map(_is_array, source)):
        first, second = source
        if (first.shape[1:], first.dtype) == (second.shape[1:], second.dtype):
            raise InvalidArgument(
                "A list of two like arrays may be inputs and targets, or two batches. Say which "
                "with single_batch=True or False."
            )
    return True


def _is_pair_of_containers(source: Any, trace: Callable[[Batch], Any]) -> bool:
    """Whether two containers are inputs and targets, and not two batches, by what can be traced."""

    def accepts(item: Any) -> bool:
        try:
            inputs, targets, size = _parse(item, 0)
            if size:
                trace(Batch(inputs, targets, np.arange(size)))
        except Exception:  # if neither reading works, the likelier one is run again and raises
            return False
        return True

    first, second = source
    mappings = isinstance(first, Mapping), isinstance(second, Mapping)
    unlike = mappings[0] != mappings[1] or (all(mappings) and set(first) != set(second))
    if unlike and isinstance(source, tuple):
        return True
    if not accepts(first):
        return accepts(source) or (unlike or len(first) != len(second))
    if isinstance(source, tuple) and not any(mappings) and accepts(source):
        raise InvalidArgument(
            "The data may be one batch, with a tuple of inputs and a tuple of targets, or two "
            "batches, and apply and loss accept both. Say which with single_batch=True or False."
        )
    return False


def _parse(item: Any, index: int) -> tuple[Any, Any, int]:
    """The inputs, the targets and the number of samples."""
    if _is_array(item) or isinstance(item, Mapping):
        pair = [dict(item) if isinstance(item, Mapping) else item]
    elif isinstance(item, list | tuple) and len(item) in (1, 2):
        pair = list(item)
    else:
        raise InvalidArgument(
            f"Batch {index} is not a pair (inputs, targets), a mapping or an array. Group several "
            "inputs or targets in a tuple or a dict."
        )
    leaves = jax.tree.leaves(pair)
    shapes = [tuple(x.shape) if _is_array(x) else type(x).__name__ for x in leaves]
    if not all(map(_is_array, leaves)) or () in shapes or len({s[0] for s in shapes}) != 1:
        raise InvalidArgument(
            f"Batch {index} must hold only arrays, all with the samples on axis 0, but it holds "
            f"{shapes}. Let apply or loss close over what belongs to no sample."
        )
    pair = jax.tree.map(snapshot, pair)
    return pair[0], pair[-1], leaves[0].shape[0]
