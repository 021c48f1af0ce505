"""Reducers, which turn per-sample gradients into a result."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from camber.autograd.tensors import as_working, mul_each, mul_each_
from camber.autograd.vjp import vjp
from camber.base.quantities import Quantity
from camber.capture.capture import Capture, Gradients
from camber.quantities.job import Job
from camber.quantities.sources import LossGradient, Source
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts, Sums

SumOverRanks = Callable[[Sums], Sums]


class Column(NamedTuple):
    """Which of a source's cotangents some gradients are for, and the sign of its outer product.

    Attributes:
        copies: How many cotangents, from `number` on. Each has its own copy of the N samples.
    """

    number: int
    sign: int
    copies: int = 1


class Reducer:
    """Accumulates one quantity.

    For each micro-batch, the engine calls `begin`, then `update` for each cotangent of `source`,
    then `end`. After each pass over the data it calls `merge`, and in the end `finalize`.

    Attributes:
        source: Where its cotangents come from, if it needs any.
        wanted: The moments of `SampleGradient` that `update` asks for.
        order: How often it differentiates the graph.
        per_sample: Whether it tells samples apart.
        streams: Whether `update` may get the parameters a layer at a time, as the backward pass
            reaches them. Otherwise it gets them all at once, and their cotangents must be held.
        goes_first: Whether it materialises the gradients, so that others can use its pass.
        takes_groups: Whether `update` may get several cotangents at once, after the first.
        needs_rows_alone: Whether its result's expectation is the same if the rows of all samples
            count as one sample's, for the parameters that have Kronecker structure.
        sums: What is added over the ranks after a pass.
        account: For a sharded model, where `accumulate` adds. It joins `sums` after the pass.
    """

    source: Source | None = None
    wanted: frozenset[str] = frozenset()
    takes_groups = needs_rows_alone = False
    order, per_sample, streams, goes_first = 1, True, True, False

    def __init__(self, quantity: Any, job: Job) -> None:
        self.quantity, self.job = quantity, job
        self.account = job.shards.exchange.open_account() if job.shards else 0
        self.reset()

    def reset(self) -> None:
        """Forgets the sums, for another pass."""
        self.sums: Sums = {}
        self._owned: set[Any] = set()

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        """Returns the parameters whose gradients `update` needs."""
        return self.job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        """A parameter that the output does not depend on never comes."""

    def end(self, micro_batch: MicroBatch) -> None:
        """Called after the last `update` for a micro-batch."""

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        """Takes the counts of all ranks, whose `sums` are added by now.

        Returns:
            Whether the result is complete. If not, there is another pass.
        """
        # Unscaled gradients of the loss are what a hook that is not linear gets from autograd too.
        is_affected = counts.nonlinear and self.source is not None
        if is_affected and (self.source != LossGradient() or counts.sample_scale != 1):
            counts.require_linear(type(self.quantity).__name__)
        return True

    def finalize(self, counts: Counts) -> Any:
        raise NotImplementedError

    def add_penalty(self, result: Any, penalty: Callable[[], Tensor]) -> Any:
        """The result with the penalty's share, if the penalty enters this quantity."""
        return result

    def accumulate(self, key: Any, value: Tensor, sign: int = 1) -> None:
        """Adds to `sums[key]`. The first value is not copied, and so never written to."""
        value = as_working(value, self.job.like)
        if (shards := self.job.shards) is not None:
            value = value if sign > 0 else -value
            if isinstance(key, str):
                shards.exchange.scatter(self.account, key, value)
            else:
                shards.exchange.send(self.account, key, value, shards.owners[key.name])
        elif key in self._owned:
            self.sums[key].add_(value, alpha=sign)
        elif key in self.sums or sign < 0:
            self.sums[key] = self.sums.get(key, 0) + (value if sign > 0 else -value)
            self._owned.add(key)
        else:
            self.sums[key] = value

    def accumulate_vjp(self, root: Tensor, cotangent: Tensor, names: Collection[str]) -> None:
        """Accumulates the gradients of a plain backward pass, by parameter name."""
        shards, leaves = self.job.shards, [self.job.parameters[name] for name in names]
        with shards.scattering(self.account, names) if shards else nullcontext():
            found = vjp([root], leaves, [cotangent])
        for name, gradient in () if shards else zip(names, found, strict=True):
            if gradient is not None:
                self.accumulate(name, gradient)

    def scaled_sums(self, factor: float) -> dict[str, Tensor]:
        """The sums by parameter name, with zeros for an unused parameter. It uses them up."""
        sums, self.sums, shards = self.sums, {}, self.job.shards
        if own := [total for name, total in sums.items() if name in self._owned]:
            mul_each_(own, factor)
        if shared := {name: total for name, total in sums.items() if name not in self._owned}:
            sums |= zip(shared, mul_each(list(shared.values()), factor), strict=True)
        return {
            name: sums[name].contiguous() if name in sums else self.job.like.new_zeros(shape)
            for name, shape in (shards.layout if shards else self.job.layout).shapes.items()
        }


class SampleStore:
    """A per-sample result for each parameter, written in place as the micro-batches come."""

    def __init__(self, job: Job, what: str, alternative: str, count: int | None = None) -> None:
        self.job, self._what, self._alternative = job, what, alternative
        self._tensors: dict[str, Tensor] = {}
        self._capacity = self._filled = 0
        self._reserve(job.expected_samples or 0 if count is None else count)

    def _reserve(self, count: int) -> None:
        job = self.job
        job.require_fit(
            f"{self._what} of {count:,} samples", count * job.layout.size, self._alternative
        )
        for name, parameter in job.parameters.items():
            resized = job.like.new_empty((count, *parameter.shape))
            if self._filled:
                resized[: self._filled] = self._tensors[name][: self._filled]
            self._tensors[name] = resized
        self._capacity = count

    def next_rows(self, count: int) -> dict[str, Tensor]:
        """The rows of the next samples, not initialised."""
        start, stop = self._filled, self._filled + count
        if stop > self._capacity:
            size = self.job.layout.size * self.job.like.element_size()
            self._reserve(max(stop, min(2 * self._capacity, self.job.workspace.memory // size)))
        self._filled = stop
        return {name: tensor[start:stop] for name, tensor in self._tensors.items()}

    def result(self, factor: float) -> dict[str, Tensor]:
        # A view would carry the unwritten rows along, into a file too.
        if self._filled < self._capacity:
            self._reserve(self._filled)
        return (
            self._tensors if factor == 1 else {n: x.mul_(factor) for n, x in self._tensors.items()}
        )


R = TypeVar("R", bound=type[Reducer])
REDUCERS: dict[type[Quantity], type[Reducer]] = {}


def reduces(*quantities: type[Quantity]) -> Callable[[R], R]:
    """Registers the reducer of some quantities."""

    def register(reducer: R) -> R:
        REDUCERS.update(dict.fromkeys(quantities, reducer))
        return reducer

    return register
