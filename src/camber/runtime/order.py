"""Puts a `DataLoader` in the order of its data set, so that each sample's position is known."""

import copy
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from camber.base.errors import CamberError
from camber.objective.batches import Batch
from camber.objective.data import Data
from camber.objective.objective import Objective, variant
from camber.runtime.isolation.randomness import GENERATORS, OWN_GENERATORS, Randomness

_COUNT_INSTEAD = (
    "Use a plain DataLoader, or pass list(loader), for results in the order in which samples come."
)


class Order:
    """A batch sampler that gives the same positions on every pass.

    Attributes:
        positions: Those of all samples, batch after batch.
        starts: Where each batch starts among them.
        size: The length of the data set.
    """

    def __init__(self, positions: Any, starts: Any, size: int) -> None:
        self.positions, self.starts, self.size = positions, starts, size
        self._is_read = False

    def __len__(self) -> int:
        return len(self.starts)

    def _start(self, batch: int) -> int:
        return int(self.starts[batch]) if batch < len(self) else len(self.positions)

    def __iter__(self) -> Iterator[list[int]]:
        self._is_read = True
        for batch in range(len(self)):
            yield self.between(self._start(batch), self._start(batch + 1)).tolist()

    def between(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.positions[start:stop], np.int64)

    def require_batch(self, batch: int, start: int, stop: int) -> None:
        """Refuses samples `start:stop` of a pass that do not lie in this batch of the sampler."""
        if not (self._is_read and self._start(batch) <= start <= stop <= self._start(batch + 1)):
            raise CamberError(
                "The loader's batches do not have one sample for each item that its sampler names, "
                f"so their positions in the data set are not known. {_COUNT_INSTEAD}"
            )


def is_loader(source: Any) -> bool:
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def in_order(loader: Any, seed: int) -> tuple[Any, Order | None]:
    """A copy of the loader that does not shuffle, and its order.

    There is none if the data set's items are whole batches.
    """
    field = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler, size = getattr(loader, field), len(loader.dataset)
    fixed: Any
    if type(sampler) is BatchSampler:
        positions, is_shuffled = _positions(sampler.sampler, seed)
        if sampler.drop_last and not is_shuffled:  # Shuffled, each sample has had its turns.
            positions = positions[: len(positions) - len(positions) % sampler.batch_size]
        fixed = Order(positions, range(0, len(positions), sampler.batch_size), size)
    elif (drawn := _draw(sampler, seed)) and all(isinstance(x, Integral) for x in drawn):
        fixed = _distinct(sorted(drawn)).tolist()
    else:
        groups = sorted(sorted(_integers(batch)) for batch in drawn)
        starts = np.cumsum([0, *map(len, groups)])[:-1]
        fixed = Order(_distinct([position for own in groups for position in own]), starts, size)
    ordered = copy.copy(loader)
    vars(ordered).update({field: fixed}, persistent_workers=False, in_order=True)
    return ordered, fixed if isinstance(fixed, Order) else None


def by_position(objective: Objective) -> Objective:
    """For a result with a row for each sample: the objective, in the order of its data set."""
    loader = objective.data.source
    if not is_loader(loader) or _is_sequential(loader):
        return objective
    return variant(objective, data=_Ascending(*in_order(loader, objective.seed)))


def _is_sequential(loader: Any) -> bool:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return type(sampler.sampler if type(sampler) is BatchSampler else sampler) is SequentialSampler


class _Ascending(Data):
    """The batches of a loader from `in_order`, if they give the positions from low to high."""

    def __init__(self, loader: Any, order: Order | None) -> None:
        if order is not None and (np.diff(order.positions) < 0).any():
            raise CamberError(
                "The loader's batch sampler groups samples that are apart in the data set, so the "
                f"result cannot follow its order. {_COUNT_INSTEAD}"
            )
        super().__init__(loader, False, True)
        self._order = order

    def read(self, memory: int, iterate: Callable[[Any], Iterator[Batch]]) -> Iterator[Batch]:
        for batch in super().read(memory, iterate):
            if self._order is not None:  # A subclass of the loader may have a sampler elsewhere.
                self._order.require_batch(0, 0, 0)
            yield batch


def _positions(sampler: Any, seed: int) -> tuple[Any, bool]:
    """The positions that a sampler gives, sorted, and whether it shuffles them."""
    if type(sampler) in (SequentialSampler, RandomSampler):
        size = len(sampler.data_source)
        if len(sampler) == size and not getattr(sampler, "replacement", False):
            return range(size), type(sampler) is RandomSampler
    drawn = _integers(_draw(sampler, seed))
    return _distinct(sorted(drawn)), drawn != sorted(drawn)


def _draw(sampler: Any, seed: int) -> list[Any]:
    """One epoch of a sampler. No generator of the user's advances."""
    owners = (sampler, getattr(sampler, "sampler", None))
    held = (x for owner in owners for x in getattr(owner, "__dict__", {}).values())
    own = [x for x in held if isinstance(x, OWN_GENERATORS)]
    with Randomness([], GENERATORS).seeded(seed % 2**32, own):
        return [copy.copy(item) for item in sampler]  # A batch sampler may refill one list.


def _integers(keys: Any) -> list[int]:
    if isinstance(keys, str) or not all(hasattr(key, "__index__") and key >= 0 for key in keys):
        raise CamberError(
            f"The loader's sampler gives keys that are no positions. {_COUNT_INSTEAD}"
        )
    return [int(key) for key in keys]


def _distinct(positions: Sequence[int]) -> np.ndarray:
    found = np.array(positions, np.int64)
    if len(np.unique(found)) < len(found):
        raise CamberError(
            "The loader's sampler draws some samples more than once, so they have no one result. "
            "Use a loader that gives each sample once, with any weights in the loss."
        )
    return found
