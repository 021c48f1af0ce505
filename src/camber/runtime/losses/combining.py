"""Weights the terms of a `Combination` as one batch of all the data would weight them.

Each mean in it divides by a count of its own, such as the masked tokens for one head and the
samples for another. The terms share their backward passes, so the ratios of those counts must be
known beforehand. A pass without a graph finds them.
"""

from collections.abc import Generator
from contextlib import closing
from functools import partial

import torch

from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.combination import Combination
from camber.objective.seeds import mix_seed
from camber.runtime import ranks
from camber.runtime.evaluation import Evaluator
from camber.runtime.forward_pass import Samples
from camber.runtime.isolation.randomness import Randomness
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.splitting import Splitter

_Form = tuple[tuple[float, str], ...]


class NeedsCounts(Exception):
    """Stops a pass at its first micro-batch. It starts again after `Combining.count`."""


def _form(loss: BatchLoss | None) -> _Form | None:
    """The coefficient and the reduction of each term."""
    if not isinstance(loss, Combination) or not (coefficients := loss.form.coefficients):
        return None
    return tuple(zip(coefficients, (x.reduction for x in loss.losses), strict=True))


def _needs_counts(form: _Form) -> bool:
    return len(form) > 1 and any(reduction == "mean" for _, reduction in form)


class Combining:
    """The weights of one job. A combination that it leaves unweighed is checked by `Weighting`."""

    def __init__(self, evaluator: Evaluator, splitter: Splitter) -> None:
        self.evaluator, self.splitter, self.objective = evaluator, splitter, evaluator.objective
        self._has_started = self._mixes_rows = False
        self._form: _Form | None = None  # Set if the coefficients are constants.
        self._counts: list[float] | None = None  # The samples, and then each term's count.

    def weigh(self, micro_batch: MicroBatch, *, is_alone: bool) -> None:
        loss = micro_batch.loss
        self._start(loss, Samples(micro_batch.batch, micro_batch.samples))
        if self._mixes_rows and isinstance(loss, Combination):
            loss.coupling = "a term of the loss has no rows of its own for each sample"
        if self._form is None:
            return
        loss = self._checked(loss)
        if not _needs_counts(self._form):
            first = loss.losses[0]
            loss.weigh(first.reduction, float(first.weight), [1.0] * len(self._form))
            return
        if self._counts is None and not is_alone:
            raise NeedsCounts
        samples, *counts = self._counts or [loss.samples, *loss.counts]
        units = [
            samples if reduction == "sum" else count and samples / count
            for (_, reduction), count in zip(self._form, counts, strict=True)
        ]
        loss.weigh("mean", loss.samples, units)

    def count(self) -> None:
        """Counts this rank's data, if its loss needs that."""
        found = []
        with closing(self._micro_batches()) as micro_batches:
            for samples, seed in micro_batches:
                if not self._has_started:  # Two samples show the usual case, a single known loss.
                    if (probe := self._probe(samples, 2)) is not None and _form(probe) is None:
                        return
                    self._start(self._loss(samples, seed), samples)
                if self._form is None or not _needs_counts(self._form):
                    return
                loss = self._checked(self._loss(samples, seed))
                found.append([loss.samples, *loss.counts])
        self._counts = [sum(column) for column in zip(*found, strict=True)]

    def add_ranks(self) -> None:
        """Adds up what all ranks have counted."""
        if found := list(filter(None, ranks.gather(self.objective.group, self._counts))):
            self._counts = [sum(column) for column in zip(*found, strict=True)]

    def _start(self, loss: BatchLoss, samples: Samples) -> None:
        """Finds out whether the coefficients are constants. One such as 1 / len(batch) is not."""
        is_first, self._has_started = not self._has_started, True
        if not (is_first and isinstance(loss, Combination)) or self.objective.weight is not None:
            return
        # A router's term depends on the batching anyway. Any other rest must be shown to add up.
        if loss.form.rest is not None and not self.evaluator.losses.has_router:
            return
        found = (self._probe(samples, copies) for copies in (2, 3))
        if len(probes := [probe for probe in found if isinstance(probe, Combination)]) < 2:
            return
        two, three = ([known.output.numel() for known in probe.losses] for probe in probes)
        self._mixes_rows = [3 * entries for entries in two] != [2 * entries for entries in three]
        if not self._mixes_rows and all(_form(probe) == _form(loss) for probe in probes):
            self._form = _form(loss)

    def _checked(self, loss: BatchLoss) -> Combination:
        is_alike = isinstance(loss, Combination) and _form(loss) == self._form
        if not (isinstance(loss, Combination) and is_alike) or (
            loss.form.rest is not None and not self.evaluator.losses.has_router
        ):
            raise CamberError(
                "The model's loss combines other terms, or with other factors, from one batch to "
                'the next. Pass reduction="mean" with weight=lambda batch: the count that the mean '
                "divides by. Or give all the data as one batch."
            )
        return loss

    def _loss(self, samples: Samples, seed: int, *, is_probe: bool = False) -> BatchLoss:
        forward = self.evaluator.forward(samples, seed, order=0, is_probe=is_probe)
        return self.evaluator.losses.of_pass(forward)[0]

    def _probe(self, samples: Samples, copies: int) -> BatchLoss | None:
        """The loss on copies of the first sample, or `None` if the model does not take those."""
        if not (
            batches.lengths(samples.batch) and batches.is_regular(samples.batch, samples.count or 1)
        ):
            return None
        try:
            return self._loss(samples.take([0] * copies), 0, is_probe=True)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None

    def _micro_batches(self) -> Generator[tuple[Samples, int], None, None]:
        """Those of a pass, with their seeds, as the model may draw the targets that count."""
        plan, rank = self.evaluator.plan, ranks.rank(self.objective.group)
        iterate = partial(Randomness(self.evaluator.runner.devices).iterate, seed=plan.seed)
        for index, batch in enumerate(self.objective.data.read(plan.memory, iterate)):
            if (samples := Samples.of(batch)).count != 0:
                slices, _ = self.splitter.split(samples, index, is_alone=False)
                for number, part in enumerate(slices):
                    seed = mix_seed(plan.seed, rank, index, number)
                    yield samples.take(part) if len(slices) > 1 else samples, seed
