"""What turns per-sample gradients into a result."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from camber.base.errors import warn
from camber.base.memory import require_fit
from camber.base.quantities import Quantity
from camber.graph.rank_one import RankOne
from camber.graph.reader import Reader
from camber.graph.sample_gradient import SampleGradient
from camber.objective import allocation, recycling
from camber.objective.evaluation import Piece
from camber.objective.ranks import Sums, Tally
from camber.objective.sweep import Sweep
from camber.quantities.sources import Source

Gradients = dict[str, SampleGradient]

_VERY_LONG = 120.0  # seconds


@dataclass
class Job:
    """What all reducers of one call share.

    Attributes:
        like: A tensor of the type and on the device of the results.
        memory: The bytes that may be held.
        expected_samples: N on this rank, if it is known beforehand.
        sweep: The passes over the data, unless the job runs on one graph that exists already.
    """

    parameters: dict[str, Tensor]
    like: Tensor
    memory: int
    expected_samples: int | None = None
    sweep: Sweep | None = None
    progress: bool | None = None
    has_warned: bool = field(default=False, init=False)

    @property
    def entries(self) -> int:
        """P."""
        return sum(parameter.numel() for parameter in self.parameters.values())

    def zeros(self, name: str, *leading: int) -> Tensor:
        return allocation.empty(self.like, (*leading, *self.parameters[name].shape)).zero_()

    def require_fit(self, what: str, entries: int, alternative: str) -> None:
        require_fit(what, entries * self.like.element_size(), alternative, budget=self.memory)

    def forecast(
        self, piece: Piece, started: float, done: int, count: int, alternative: str
    ) -> None:
        """Warns once if `done` of a piece's `count` passes since `started` foretell a long run."""
        pieces = max((self.expected_samples or 0) / piece.samples, 1)
        seconds = (time.perf_counter() - started) / done * count * pieces
        if seconds > _VERY_LONG and not self.has_warned:
            self.has_warned = True
            duration = (
                f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
            )
            scope = "" if self.expected_samples else " for each batch"
            warn(
                f"This exact result takes {count:,} backward passes for every {piece.samples} "
                f"samples, about {duration}{scope}. {alternative}"
            )


class Reducer:
    """Accumulates one quantity. For each piece the engine calls `begin`, `add` for each column of
    `source`, and `end`. After each pass it calls `conclude`.

    Attributes:
        source: Where its cotangents come from, if it needs any.
        wanted: The moments that `add` asks for.
        per_sample: Whether it tells samples apart.
        twice: Whether it differentiates the graph two times.
        first: Whether its `add` comes before the others', which then reuse its work.
        sums: What is added over the ranks after a pass.
    """

    source: Source | None = None
    wanted: frozenset[str] = frozenset()
    per_sample, twice, first = True, False, False

    def __init__(self, quantity: Any, job: Job) -> None:
        self.quantity, self.job = quantity, job
        self.sums: Sums = {}
        self._held: dict[Any, float] = {}

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        """Returns the parameters whose gradients `add` needs."""
        return self.job.parameters

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        """A parameter that the output does not depend on is missing from `gradients`."""

    def end(self, piece: Piece) -> None:
        return None

    def conclude(self, tally: Tally) -> bool:
        """Whether the result is complete. If not, there is another pass."""
        return True

    def result(self, tally: Tally) -> Any:
        raise NotImplementedError

    def scale(self, tally: Tally) -> float:
        """What the sums are multiplied by in the end."""
        return tally.scale

    def early_scale(self, piece: Piece) -> float:
        """`scale` if this piece settles it, or else 1. Kernels apply it without a further pass."""
        return 1 if piece.overall is None else self.scale(piece.overall)

    def accumulate(self, key: Any, value: Tensor, sign: int = 1, *, held: float = 1) -> None:
        """Adds to `sums[key]`. It takes `value` over, as fresh memory is slow to get.

        Args:
            held: A factor that `value` has been multiplied by already.
        """
        value = value.to(self.job.like)
        if key in self.sums:
            self.sums[key].add_(value, alpha=sign * self._held[key] / held)
        else:
            value = value.contiguous()
            self.sums[key], self._held[key] = value if sign == 1 else -value, held

    def accumulate_moment(
        self, piece: Piece, name: str, gradient: SampleGradient, moment: str, sign: int = 1
    ) -> None:
        if isinstance(gradient.form, RankOne) and gradient.wanted.get(moment) == 1:
            scale = self.early_scale(piece)
            self.accumulate(name, gradient.scaled_moment(moment, scale), sign, held=scale)
        else:
            found = gradient.moment(moment) if name in self.sums else gradient.take(moment)
            self.accumulate(name, found, sign)

    def scaled_sums(self, factor: float) -> dict[str, Tensor]:
        """The sums by parameter name, scaled in place; zeros for an unused parameter."""
        sums = {
            n: self.sums[n] if n in self.sums else self.job.zeros(n) for n in self.job.parameters
        }
        by_rest = defaultdict(list)
        for name, total in sums.items():
            by_rest[factor / self._held.get(name, 1)].append(total)
        for rest, totals in by_rest.items():
            if rest != 1:
                torch._foreach_mul_(totals, rest)
        return sums


class SampleStore:
    """A per-sample result for each parameter, written in place as the pieces come."""

    def __init__(self, job: Job, what: str, alternative: str, count: int | None = None) -> None:
        self.job, self.what, self.alternative = job, what, alternative
        self.tensors: dict[str, Tensor] = {}
        self._capacity = self._filled = 0
        self._reserve(job.expected_samples or 0 if count is None else count)

    def _reserve(self, count: int) -> None:
        job = self.job
        job.require_fit(f"{self.what} of {count:,} samples", count * job.entries, self.alternative)
        for name, parameter in job.parameters.items():
            grown = recycling.empty(job.like, (count, *parameter.shape), (self.what, name))
            if self._filled:
                grown[: self._filled] = self.tensors[name][: self._filled]
            self.tensors[name] = grown
        self._capacity = count
        size, room = count * job.entries * job.like.element_size(), job.memory // 4
        recycling.release(keep=room if 2 * size <= room else 0)  # a loop takes turns in two

    def next_rows(self, count: int) -> dict[str, Tensor]:
        """The rows of the next samples, not initialised."""
        start, stop = self._filled, self._filled + count
        if stop > self._capacity:
            size = self.job.entries * self.job.like.element_size()
            self._reserve(max(stop, min(2 * self._capacity, self.job.memory // size)))
        self._filled = stop
        return {name: tensor[start:stop] for name, tensor in self.tensors.items()}

    def result(self, factor: float) -> dict[str, Tensor]:
        filled = {name: tensor[: self._filled] for name, tensor in self.tensors.items()}
        return filled if factor == 1 else {name: rows.mul_(factor) for name, rows in filled.items()}


R = TypeVar("R", bound=type[Reducer])
REDUCERS: dict[type[Quantity], type[Reducer]] = {}


def reduces(*quantities: type[Quantity]) -> Callable[[R], R]:
    """Registers the reducer of some quantities."""

    def register(reducer: R) -> R:
        REDUCERS.update(dict.fromkeys(quantities, reducer))
        return reducer

    return register
