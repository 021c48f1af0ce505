"""Decides whether a batch is split into micro-batches, and where.

A batch is split only if `micro_batch` or `memory` demands it, and only if traces prove that no
result changes. Otherwise it runs whole, or is refused if it cannot fit.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from camber.autograd.graph import is_custom
from camber.autograd.tensors import widened
from camber.base.memory import require_fit
from camber.objective import batches
from camber.objective.losses.combination import Combination
from camber.objective.losses.given import GivenLoss
from camber.runtime.coupling import batch_statistics
from camber.runtime.evaluation import Evaluator
from camber.runtime.forward_pass import ForwardPass, Samples
from camber.runtime.isolation.state import Changes
from camber.runtime.losses.weighting import Weighting, evaluation_mode, totals_agree
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.recomputation.footprint import WORKING_FACTOR
from camber.runtime.recomputation.tape import repeated_modules
from camber.tracing.constants import ConstantsTrace

_MARGIN = 2

# For each model and way to run it: the entries of one sample, and the bytes of its graph. This only
# saves a probe where memory is ample, so no result depends on it.
_hints: WeakKeyDictionary[nn.Module, dict[Any, tuple[float, int]]] = WeakKeyDictionary()


def even_slices(count: int, largest: int) -> list[slice]:
    parts = -(-count // largest)
    return [slice(*ends) for ends in pairwise(count * i // parts for i in range(parts + 1))]


@dataclass(frozen=True)
class _Profile:
    """What a run on a few samples shows.

    Attributes:
        sample_bytes: How much the graph grows with each sample.
        obstacle: Why the batch cannot be split, if this run shows that.
        constants: See `ConstantsTrace`.
    """

    sample_bytes: int = 0
    obstacle: str | None = None
    constants: frozenset[str] = frozenset()
    is_known_loss: bool = False


def obstacle_in(evaluator: Evaluator, forward: ForwardPass) -> str | None:
    """Why this run does not prove that its samples stay apart, if it does not."""
    assert forward.trace is not None
    if forward.trace.has_batch_statistics:
        return batch_statistics(evaluator.objective.model)
    if forward.trace.is_incidental:
        return "the model puts its samples in an order that depends on the data"
    mixing = forward.mixing()
    return mixing and f"its samples may affect each other: {mixing.cause}"


class Splitter:
    """The decisions of one job. All jobs on an objective decide alike, so their masks agree."""

    def __init__(self, evaluator: Evaluator, weighting: Weighting) -> None:
        self.evaluator, self.weighting = evaluator, weighting
        self.objective, self.plan = evaluator.objective, evaluator.plan
        self._profiles: dict[Any, _Profile] = {}
        self._hints = _hints.setdefault(self.objective.model, {})
        code = getattr(self.objective.forward, "__code__", type(self.objective.forward))
        self._hint_key = code, self.objective.layout.size, self.plan.like.dtype

    def split(self, samples: Samples, index: int, *, is_alone: bool) -> tuple[list[slice], bool]:
        """The micro-batches, and whether an unknown loss has been checked on the batch.

        Args:
            index: The batch's number, for messages.
            is_alone: Whether it is all the data.
        """
        count, whole = samples.count or 1, [slice(None)]
        size = min(self.plan.micro_batch or count, count)
        if count == 1 or (size == count and self._expected_bytes(samples) * _MARGIN <= self._room):
            return whole, False
        first = self._profile(samples, min(2, count - 1))
        self._hints[self._hint_key] = _entries_each(samples), first.sample_bytes
        size = min(size, max(self._room // (first.sample_bytes + 1), 1))
        if size == count:
            return whole, False
        slices, is_checked = even_slices(count, size), False
        obstacle = self._obstacle(samples, first, size)
        if obstacle is None and not first.is_known_loss:
            obstacle, is_checked = self._check_loss(samples, slices, index, is_alone)
        if obstacle is None:
            return slices, is_checked
        # Recomputation may save it. That needs at least the largest block's share.
        blocks = len(repeated_modules(self.evaluator.runner.modules))
        require_fit(
            f"A batch of {count} samples",
            count * first.sample_bytes // max(blocks, 1),
            f"It cannot be cut into micro-batches, because {obstacle}. Use smaller batches, or "
            "raise `memory`.",
            budget=self.plan.memory,
        )
        return whole, is_checked

    def note(self, forward: ForwardPass) -> None:
        """Forgets a hint that this run has shown to be too low."""
        hint = self._hints.get(self._hint_key)
        if (
            hint
            and hint[1]
            and forward.size > max(_MARGIN * self._expected_bytes(forward.samples), self._room)
        ):
            del self._hints[self._hint_key]

    @property
    def _room(self) -> int:
        """For the graph of one micro-batch. Its work may take half of the memory."""
        return self.plan.memory // (2 * WORKING_FACTOR)

    def _expected_bytes(self, samples: Samples) -> float:
        if self._hint_key not in self._hints:
            return float("inf")
        entries, size = self._hints[self._hint_key]
        # Attention grows with the square of a sample's length.
        return (samples.count or 1) * size * max(_entries_each(samples) / entries, 1) ** 2

    def _obstacle(self, samples: Samples, first: _Profile, size: int) -> str | None:
        if self.plan.whole_batches:
            return "its averages are taken over the batch"
        if first.obstacle is not None:
            return first.obstacle
        # One of the two runs has two samples or more, and neither has more than it must.
        second = self._profile(samples, size if size > 2 else 2 if samples.count == 2 else 1)
        is_alike = (first.constants, first.is_known_loss) == (
            second.constants,
            second.is_known_loss,
        )
        if second.obstacle is None and not is_alike:
            return "the model's arithmetic depends on the size of the batch"
        return second.obstacle

    def _profile(self, samples: Samples, count: int) -> _Profile:
        """A proof needs no values, so it serves this job's other batches of the same shapes."""
        key = count, samples.count, batches.shapes(samples.batch)
        if key not in self._profiles:
            try:
                self._profiles[key] = self._run_probe(samples.take(slice(count)), count)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The whole batch is then run, and shows any true fault.
                cause = f"the model raises {type(error).__name__} on a part of a batch"
                self._profiles[key] = _Profile(obstacle=cause)
        return self._profiles[key]

    def _run_probe(self, samples: Samples, count: int) -> _Profile:
        # The graph for second derivatives is the largest, and is used for every job.
        forward = self.evaluator.forward(samples, order=2, tracer=ConstantsTrace, is_probe=True)
        trace, loss = forward.trace, self.evaluator.micro_batch(forward).loss
        assert isinstance(trace, ConstantsTrace)
        for tensor in forward.loss_inputs():
            trace.meet_rows(tensor)
        is_given, obstacle = isinstance(loss, GivenLoss), obstacle_in(self.evaluator, forward)
        form = loss.form if isinstance(loss, Combination) else None
        constants = frozenset([*trace.constants, repr(form and form.coefficients)])
        is_scalar = is_given and loss.output.ndim == 0 and not loss.is_weighed
        if is_scalar or (form and (form.rest is not None or not form.coefficients)):
            obstacle = "its loss is a scalar that camber cannot take apart"
        elif loss.bypass and forward.run.changes.containers:
            obstacle = "its loss may read what the forward pass has stored"
        elif trace.depends_on_place:
            obstacle = obstacle or "the model treats a sample according to its place in the batch"
        elif obstacle is None and count == 2 and not self._backward_adds_up(forward):
            obstacle = "a hook or a custom backward treats a sample according to the others"
        sample_bytes = (forward.size + loss.output.nbytes) // count
        return _Profile(
            sample_bytes, obstacle, constants, loss.is_weighed or is_given or bool(form)
        )

    def _backward_adds_up(self, pair: ForwardPass) -> bool:
        """A trace does not see the user's code in a backward pass, so that is compared directly."""
        if not (pair.run.has_hooks or any(map(is_custom, pair.run.graph))):
            return True

        def total(part: slice) -> Tensor:
            forward = self.evaluator.forward(pair.samples.take(part), order=1, is_probe=True)
            tensors = (x for x in forward.loss_inputs() if x.is_floating_point())
            return torch.stack(
                [widened(x).clamp(-1e4, 1e4).sin().add(2).sum() for x in tensors]
            ).sum()

        with evaluation_mode(self.objective.model), self.evaluator.runner.linearity.paused():
            parts = [total(slice(1)), total(slice(1, 2))]
            return totals_agree(total(slice(2)), parts, self.plan.leaves)

    def _check_loss(
        self, samples: Samples, slices: list[slice], index: int, is_alone: bool
    ) -> tuple[str | None, bool]:
        """An unknown loss must add up along this very split. The parts' outputs are joined."""
        runs = (self.evaluator.forward(samples.take(part), order=0).run for part in slices)
        joined = batches.join([batches.detached(run.result) for run in runs])
        if joined is None:
            return "the outputs of its parts differ in shape", False
        loss, _ = self.evaluator.losses.of_outputs(
            joined[0], joined[1], samples.count or 1, 0, Changes()
        )
        whole = MicroBatch(loss, {}, 0, 0, batch=samples.batch, batch_index=index)
        adds_up = self.weighting.check(whole, slices, is_alone=is_alone)
        return None if adds_up else "its loss is not the sum of its parts", True


def _entries_each(samples: Samples) -> float:
    return max(sum(x.numel() for x in batches.tensors(samples.batch)), 1) / (samples.count or 1)
