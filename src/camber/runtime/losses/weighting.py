"""Finds out how a loss that camber does not know adds up over samples, and keeps checking it.

A loss adds up if its total on some samples is the sum of its totals on parts of them. Gradients are
compared as well as values, as the values of an untrained model are alike on any samples. The
comparison is in float64 wherever the loss runs in it, so that a small term is not lost beside a
large one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.graph import coarsest_dtype, walk
from camber.autograd.tensors import agree, noise_like, rounding, widened
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.batches import Batch
from camber.objective.losses.combination import Combination
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.runtime import ranks
from camber.runtime.evaluation import Evaluator
from camber.runtime.forward_pass import Samples
from camber.runtime.micro_batch import MicroBatch

_WAY_OUT = (
    'Pass reduction="sum", or reduction="mean" with weight=lambda batch: the count that the mean '
    "divides by. Or give all the data as one batch."
)


@dataclass(frozen=True)
class _Scheme:
    """A way to add up. If it is `hinted`, the weight is that of a known mean inside the loss."""

    reduction: str
    hinted: bool = False


@dataclass
class _Part:
    """What the loss is a function of, for some samples."""

    arguments: Any
    batch: Batch
    rows: int

    def detached(self) -> "_Part":
        return _Part(batches.detached(self.arguments), self.batch, self.rows)

    def take(self, samples: int, index: slice) -> "_Part":
        rows = len(range(samples)[index]) * self.rows // samples
        arguments, batch = (batches.take(x, samples, index) for x in (self.arguments, self.batch))
        return _Part(arguments, batch, rows)


@dataclass
class _Function:
    """A loss that can be evaluated on parts of a batch, and what it is differentiated in."""

    evaluate: Callable[[Any], tuple[Tensor, float | None]]
    leaves: list[Tensor]
    whole: _Part


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def _checked(micro_batch: MicroBatch) -> GeneralLoss | GivenLoss:
    loss = micro_batch.loss.as_function or micro_batch.loss
    assert isinstance(loss, GeneralLoss | GivenLoss)
    return loss


def _is_of_outputs(micro_batch: MicroBatch) -> bool:
    """Whether the loss can run without the model. It cannot if it reads what that has stored."""
    loss = _checked(micro_batch)
    return isinstance(loss, GeneralLoss) and not (loss.bypass and micro_batch.changes.containers)


def _is_zero(loss: GeneralLoss | GivenLoss) -> bool:
    return isinstance(loss, GeneralLoss) and bool(loss.value == 0)


def _refuse(failure: str | None) -> None:
    if failure is not None:
        raise CamberError(
            f"camber cannot tell how this loss adds up over batches: {failure}. {_WAY_OUT}"
        )


class Weighting:
    """The reduction and the weights of an unknown loss during the passes of one job."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.objective = evaluator, evaluator.objective
        self.scheme: _Scheme | None = None
        self._is_wide: bool | None = None
        self._is_guess = False
        self._units: set[str] = set()
        given = self.objective.reduction
        self.declared = given == "sum" or self.objective.weight is not None
        self.trusted = given is not None and self.objective.weight is not None
        self.start_pass()

    def start_pass(self) -> None:
        self._previous: tuple[_Function, _Part] | None = None
        self._failure: str | None = None

    def weigh(self, micro_batch: MicroBatch) -> str | None:
        """Settles the loss's reduction and weight, by the scheme that `check` has found.

        Returns:
            Why the samples affect each other through a known loss's weights or targets, if so.
        """
        loss = _checked(micro_batch)
        scheme = self.scheme or self._schemes(loss.hint)[-1]
        loss.weigh(
            scheme.reduction, self._weight(self._function(micro_batch).whole, scheme, loss.hint)
        )
        loss.is_reduction_known = not self._is_guess or bool(self._coupling(loss))
        if isinstance(micro_batch.loss, Combination):
            micro_batch.loss.weigh(loss.reduction, loss.weight)
            micro_batch.loss.is_reduction_known = loss.is_reduction_known
            return None
        if loss is not micro_batch.loss:
            return loss.coupling if self._failure else None
        if isinstance(loss, GeneralLoss) and self._failure is None:
            # The function must not hold `loss`, or the graph would outlive its micro-batch.
            function, samples = self._function(micro_batch), loss.samples
            loss.sample_total = lambda n: self._total(
                function, function.whole.take(samples, slice(n, n + 1)), scheme
            )[0]
        return None

    def require_one_unit(self, micro_batch: MicroBatch, *, is_known: bool) -> None:
        """Refuses a known mean over terms on some batches beside one over rows on others.

        No check compares the two kinds of batch, and their weights would not be in one unit.
        """
        loss = micro_batch.loss
        if loss.reduction != "mean" or self.objective.weight is not None:
            return
        if is_known or loss.as_function is not None:
            self._units |= {"terms"} if loss.weight not in (0, loss.samples) else set()
        elif not (self.scheme and self.scheme.hinted) and loss.weight != getattr(
            loss, "hint", None
        ):
            self._units.add("rows")
        if len(self._units) > 1:
            _refuse("some batches take a known mean over their terms, and others take another way")

    def _coupling(self, loss: GeneralLoss | GivenLoss) -> str | None:
        """A loss that compares samples is neither a sum nor a mean, and is split as a mean."""
        return loss.coupling if self.evaluator.plan.per_sample else None

    def check(
        self, micro_batch: MicroBatch, slices: Sequence[slice] | None, *, is_alone: bool
    ) -> bool:
        """Whether the loss of a batch is the sum of that of its `slices`, or of any two parts.

        Raises if the batch does not add up with the others, unless it `is_alone`.
        """
        loss, samples = _checked(micro_batch), micro_batch.samples
        # On a batch that is alone, a mean and a sum differ only in results that need an output.
        is_step = self.objective.is_training_step and not self.evaluator.plan.per_sample
        is_moot = is_alone and (loss is micro_batch.loss or is_step or self.objective.reduction)
        if isinstance(loss, GivenLoss) and (loss.output.ndim or is_moot or self.trusted):
            return True
        # A loss of zero, as a hinge gives, would fit any scheme.
        function = self._function(
            micro_batch, disturbed=self.scheme is None and _is_zero(loss), wide=True
        )
        whole = function.whole
        slices = slices or [slice(0, 1), slice(1, None)]
        parts = [whole.take(samples, part) for part in slices] if samples > 1 else [whole, whole]
        joined = whole.arguments if samples > 1 else batches.join([whole.arguments] * 2)
        schemes = [self.scheme] if self.scheme else self._schemes(loss.hint)
        passing = next((s for s in schemes if self._adds_up(function, parts, joined, s)), None)
        self._failure = (
            None
            if passing
            else f"on batch {micro_batch.batch_index} it is not the sum of its parts"
        )
        self.scheme = self.scheme or passing
        if self.scheme is None:  # It then matters only for the scale of per-sample results.
            twice = batches.join([whole.arguments] * 2)
            fits = (s for s in schemes if self._adds_up(function, [whole] * 2, twice, s))
            fitting = next(fits, None)
            self.scheme = fitting or schemes[-1]
            self._is_guess = fitting is None and len({s.reduction for s in schemes}) > 1
        if not (is_alone or self.trusted):
            link = whole if _is_of_outputs(micro_batch) else whole.take(samples, slice(0, 1))
            failure = self._failure
            if failure is None and self._previous is not None:
                failure = self._mismatch(function, self._previous[1].detached(), link, "batches")
            _refuse(failure)
            self._previous = function, link
        return passing is not None

    def _mismatch(self, function: _Function, other: _Part, own: _Part, what: str) -> str | None:
        """Why parts of two batches do not add up, if they do not."""
        assert self.scheme is not None
        joined = batches.join([other.arguments, own.arguments])
        if joined is None:
            guessed = self.scheme == _Scheme("mean") and not (
                self.declared or self.objective.reduction
            )
            return f"it is a mean, and the {what} differ in shape" if guessed else None
        if self._adds_up(function, [other, own], joined, self.scheme):
            return None
        return f"on two {what} together it is not the sum of the two"

    def check_ranks(self) -> None:
        """Checks each rank's last batch against that of the rank before. All ranks must call it."""
        group, failure = self.objective.group, None
        last = None if self.declared else self._previous
        sent = None
        if last is not None:
            arguments = batches.on_device(batches.detached(last[1].arguments), torch.device("cpu"))
            sent = ranks.rank(group), self.scheme, _Part(arguments, None, last[1].rows)
        earlier = [
            item for item in ranks.gather(group, sent) if item and item[0] < ranks.rank(group)
        ]
        if last is not None and earlier:
            _, scheme, other = earlier[-1]
            other.arguments = batches.on_device(other.arguments, self.evaluator.plan.like.device)
            failure = self._mismatch(last[0], other, last[1], "ranks' batches")
            failure = failure if scheme == self.scheme else "the ranks find different weights"
        if shards := self.evaluator.plan.shards:
            shards.exchange.settle()  # Another rank may be running the model.
        _refuse(next(filter(None, ranks.gather(group, failure)), None))

    def _schemes(self, hint: float | None) -> list[_Scheme]:
        """The candidates; the last is the default."""
        given, weighted = self.objective.reduction, self.objective.weight is not None
        if given == "sum":
            return [_Scheme("sum")]
        summed = [] if given or weighted else [_Scheme("sum")]
        hinted = [] if hint is None or weighted else [_Scheme("mean", hinted=True)]
        return [*summed, *hinted, _Scheme("mean")]

    def _function(
        self, micro_batch: MicroBatch, *, disturbed: bool = False, wide: bool = False
    ) -> _Function:
        """The loss as a function of the outputs or, if it needs more than those, of the batch.

        Args:
            disturbed: Add noise to the outputs.
            wide: Give them in float64, if the loss takes that.
        """
        loss, evaluator, seed = _checked(micro_batch), self.evaluator, micro_batch.seed

        def rerun(batch: Batch) -> tuple[Tensor, float | None]:
            with evaluation_mode(self.objective.model):  # No dropout, and no batch statistics.
                forward = evaluator.forward(Samples.of(batch), seed, order=1, is_probe=True)
                again = _checked(evaluator.micro_batch(forward))
            return again.value, again.hint

        if not _is_of_outputs(micro_batch):
            return _Function(
                rerun,
                evaluator.plan.leaves,
                _Part(micro_batch.batch, micro_batch.batch, micro_batch.samples),
            )
        assert isinstance(loss, GeneralLoss)
        evaluate = loss.evaluate
        rows = (
            micro_batch.samples
            if loss.owner is None or self.objective.reduction
            else len(loss.output)
        )
        is_wide = wide and self._takes_float64(loss)
        output = leaf = loss.leaf.detach().double().requires_grad_() if is_wide else loss.leaf
        if disturbed:
            output = leaf + noise_like(leaf) * (1 + 3 * float(leaf.detach().abs().max()))
        whole = _Part(loss.arguments_at(output, wide=is_wide), micro_batch.batch, rows)
        return _Function(lambda arguments: evaluate(*arguments), [leaf], whole)

    def _takes_float64(self, loss: GeneralLoss) -> bool:
        if self._is_wide is None:
            try:
                loss.evaluate(*loss.arguments_at(loss.leaf.double(), wide=True))
                self._is_wide = True
            except (RuntimeError, TypeError):
                # It holds float32 tensors of its own, or the device has no float64.
                self._is_wide = False
        return self._is_wide

    def _weight(self, part: _Part, scheme: _Scheme, hint: float | None) -> float:
        if scheme.reduction == "mean" and self.objective.weight is not None:
            weight = float(self.objective.weight(part.batch))
            if not 0 <= weight < float("inf"):
                raise CamberError(f"`weight` must give a count of zero or more, not {weight}.")
            return weight
        return hint if scheme.hinted and hint is not None else float(part.rows)

    def _total(self, function: _Function, part: _Part, scheme: _Scheme) -> tuple[Tensor, float]:
        value, hint = function.evaluate(part.arguments)
        if scheme.hinted and hint is None:
            raise CamberError("The means in the loss divide by different counts on a part.")
        weight = self._weight(part, scheme, hint)
        if not weight:
            return value.new_zeros(()), weight
        return widened(value) * (weight if scheme.reduction == "mean" else 1), weight

    def _adds_up(
        self, function: _Function, parts: list[_Part], joined: Any, scheme: _Scheme
    ) -> bool:
        try:
            found = [self._total(function, part, scheme) for part in parts]
            value = function.evaluate(joined)[0]
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False  # It does not run on parts. The caller refuses it, or leaves it whole.
        totals, weights = zip(*found, strict=True)
        if not sum(weights):
            return True
        whole = widened(value) * (sum(weights) if scheme.reduction == "mean" else 1)
        with self.evaluator.runner.linearity.paused():
            return totals_agree(whole, list(totals), function.leaves)


def totals_agree(whole: Tensor, parts: list[Tensor], leaves: list[Tensor]) -> bool:
    """Whether the parts sum to the whole, in value and in gradient."""
    tolerance = max(map(rounding, [coarsest_dtype(walk(whole)), *(leaf.dtype for leaf in leaves)]))
    stacked = torch.stack(parts)
    if not abs(float((stacked.sum() - whole).detach())) <= tolerance * float(
        stacked.detach().abs().sum()
    ):
        return False
    slopes = [gradients([total], leaves) for total in (whole, stacked.sum())]
    first, second = (torch.cat([widened(g).flatten() for g in side]) for side in slopes)
    return agree(first, second, tolerance)
