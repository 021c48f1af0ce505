"""Keeps graphs between products, for as many batches as memory allows."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from camber.base.memory import claimed_bytes, free_bytes
from camber.objective.bilinear import BILINEAR
from camber.objective.cutting import WORKING_FACTOR
from camber.objective.evaluation import Piece
from camber.objective.parameters import Fingerprint
from camber.objective.ranks import Tally
from camber.objective.sweep import Sweep

Prepared = TypeVar("Prepared")

_KEPT_FACTOR = 2.5  # a forward graph with that of its gradient, relative to the first alone


class _Entry(NamedTuple, Generic[Prepared]):
    prepared: Prepared
    batch_index: int
    tally: Tally


class GraphCache(Generic[Prepared]):
    """Iterates over `prepare(sweep, piece)`. The first pass decides what is kept for the others."""

    def __init__(self, sweep: Sweep, prepare: Callable[[Sweep, Piece], Prepared]) -> None:
        self.sweep, self.prepare = sweep, prepare
        sweep.kernels = BILINEAR
        self.fingerprint = Fingerprint(sweep.objective.model)
        self._versions: list[int] | None = None
        self._kept: list[_Entry[Prepared]] = []
        self._complete = False
        self._claims = range(0)  # the bytes held by an algorithm that the kept graphs suit

    def __iter__(self) -> Iterator[Prepared]:
        """One pass. Call it within `sweep.run`."""
        self.fingerprint.require_unchanged()
        # A graph does not survive a write to a parameter, even of the same values.
        versions = [parameter._version for parameter in self.sweep.objective.model.parameters()]
        if versions != self._versions or claimed_bytes() not in self._claims:
            self._kept, self._versions = [], None
            yield from self._first_pass()
            self._versions = versions
            return
        skip = 0
        for entry in self._kept:
            skip, self.sweep.tally = entry.batch_index + 1, entry.tally
            yield entry.prepared
        if not self._complete:
            for piece in self.sweep.pieces(skip):
                yield self.prepare(self.sweep, piece)
                del piece

    def _first_pass(self) -> Iterator[Prepared]:
        sweep, data = self.sweep, self.sweep.objective.data
        kept: list[_Entry[Prepared]] = []
        room, complete, claimed = self._room(), True, claimed_bytes()
        spare = room
        for piece in sweep.pieces():
            index = piece.batch_index
            room -= _KEPT_FACTOR * piece.graph_bytes
            spare = room - WORKING_FACTOR * sweep.largest_piece - data.held_bytes
            if complete and spare < claimed:
                complete, kept = False, [entry for entry in kept if entry.batch_index < index]
            if data.overflowed:  # a loader that is read again may start with other batches
                complete, kept = False, []
            prepared = self.prepare(sweep, piece)
            if complete:
                kept.append(_Entry(prepared, index, sweep.tally))
            yield prepared
            del piece, prepared
        self._kept, self._complete = kept, complete
        self._claims = range(int(spare) + 1) if complete else range(claimed, claimed + 1)

    def _room(self) -> float:
        sweep = self.sweep
        budget = sweep.objective.budget(sweep.device)
        if sweep.objective.memory is None:  # other operators may have taken their share since
            budget = min(budget, free_bytes(sweep.device) // 2)
        return budget - 3 * sum(leaf.nbytes for leaf in sweep.leaves)
