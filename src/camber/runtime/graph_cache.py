"""Keeps the graphs of an operator between its products, for as many batches as memory allows."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from camber.autograd.tensors import versions
from camber.base.memory import claimed_bytes, free_bytes
from camber.objective import batches
from camber.runtime.fingerprint import Fingerprint
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Pass, Passes
from camber.runtime.ranks import Counts, Sums
from camber.runtime.recomputation.footprint import WORKING_FACTOR

Prepared = TypeVar("Prepared")

_KEPT_FACTOR = 2  # A forward graph with that of its gradient, relative to the first alone.


class _Entry(NamedTuple, Generic[Prepared]):
    prepared: Prepared
    batch_index: int
    counts: Counts


class GraphCache(Generic[Prepared]):
    """Passes over prepared micro-batches. The first one decides what is kept for the others.

    Args:
        size: The bytes that one prepared micro-batch holds.
    """

    def __init__(
        self,
        passes: Passes,
        size: Callable[[MicroBatch], float] = lambda batch: _KEPT_FACTOR * batch.graph_bytes,
    ) -> None:
        self.passes, self._size = passes, size
        objective = passes.objective
        self.fingerprint = Fingerprint(
            objective.model, objective.loss, objective.forward, objective.penalty
        )
        self._versions: list[int] | None = None
        self._kept: list[_Entry[Prepared]] = []
        self._is_complete = False
        self._claims = range(0)  # How many bytes an algorithm may hold beside the kept graphs.

    def run(
        self,
        prepare: Callable[[MicroBatch], Prepared],
        work: Callable[[Iterator[Prepared]], Sums],
        zeros: Callable[[], Sums] | None = None,
        vector: Tensor | None = None,
    ) -> tuple[Sums, Counts]:
        """As `Passes.run`, where `work` gets `prepare(micro_batch)` for each micro-batch."""
        sums, counts = self.passes.run(
            lambda data: work(self._iterate(data, prepare)), zeros, vector
        )
        counts.require_linear(self.passes.plan.label)
        return sums, counts

    def _iterate(self, data: Pass, prepare: Callable[[MicroBatch], Prepared]) -> Iterator[Prepared]:
        self.fingerprint.require_same_tensors()
        # A graph survives no write to a parameter or to the user's batches, even of equal values.
        objective = self.passes.objective
        held = () if objective.data.held_bytes else objective.data.kept or ()
        current = versions([*objective.model.parameters(), *batches.tensors(held)])
        is_stale = not self.fingerprint.has_same_settings() or current != self._versions
        if is_stale or claimed_bytes() not in self._claims:
            self._kept, self._versions = [], None
            yield from self._first_pass(data, prepare)
            self._versions = current
        else:
            first = 0
            for entry in self._kept:
                first, data.counts = entry.batch_index + 1, entry.counts
                yield entry.prepared
            if self._is_complete:
                return
            yield from map(prepare, data.starting_at(first))
        self.fingerprint.accept_settings()

    def _first_pass(
        self, data: Pass, prepare: Callable[[MicroBatch], Prepared]
    ) -> Iterator[Prepared]:
        source, kept = self.passes.objective.data, list[_Entry[Prepared]]()
        room, is_complete, claimed = self._room(), True, claimed_bytes()
        spare, largest = room, 0
        for micro_batch in data:
            index, largest = micro_batch.batch_index, max(largest, micro_batch.graph_bytes)
            room -= self._size(micro_batch)
            spare = room - WORKING_FACTOR * largest - source.held_bytes
            if is_complete and spare < claimed:
                is_complete, kept = False, [entry for entry in kept if entry.batch_index < index]
            if source.overflowed:  # A loader that is read again may start with other batches.
                is_complete, kept = False, []
            prepared = prepare(micro_batch)
            if is_complete:
                kept.append(_Entry(prepared, index, data.counts))
            yield prepared
            del micro_batch, prepared
        self._kept, self._is_complete = kept, is_complete
        self._claims = range(int(spare) + 1) if is_complete else range(claimed, claimed + 1)

    def _room(self) -> float:
        plan, budget = self.passes.plan, self.passes.plan.memory
        if self.passes.objective.memory is None:  # Other operators may have taken their share.
            budget = min(budget, free_bytes(plan.like.device) // 2)
        return budget - 3 * sum(leaf.nbytes for leaf in plan.leaves)
