"""Per-sample gradients and their statistics (Dangel, Kunstner and Hennig 2020)."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from camber.autograd.tensors import addcmul_each, addcmul_each_
from camber.base import quantities
from camber.base.errors import InvalidArgument
from camber.capture.capture import Capture, Gradients
from camber.per_sample.gradient import NORMS, SQUARES, SUM, SampleGradient
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer, SampleStore, SumOverRanks, reduces
from camber.quantities.sources import LossGradient
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts


@reduces(quantities.SampleGradients)
class SampleGradientReducer(Reducer):
    source, goes_first = LossGradient(), True

    def __init__(self, quantity: quantities.SampleGradients, job: Job) -> None:
        super().__init__(quantity, job)
        self._indices, self._seen = quantity.indices, 0
        way_out = (
            "Choose `indices` or fewer `params`, or use SampleSquaredNorms, SampleGram or Variance."
        )
        count = None if self._indices is None else len(self._indices)
        self._store = SampleStore(job, "SampleGradients", way_out, count)
        self._rows = {} if count is None else self._store.next_rows(count)
        for rows in self._rows.values():
            rows.zero_()

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        self._seen += micro_batch.samples
        if self._indices is None:
            self._rows = self._store.next_rows(micro_batch.samples)
        return self.job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        for name, gradient in gradients.items():
            if self._indices is None:
                gradient.write(self._rows.pop(name))
            for row, index in enumerate(self._indices or ()):
                if 0 <= (sample := index - micro_batch.offset) < micro_batch.samples:
                    self._rows[name][row] = gradient.materialize(slice(sample, sample + 1))[0]

    def end(self, micro_batch: MicroBatch) -> None:
        while self._rows and self._indices is None:  # The output does not depend on these.
            self._rows.popitem()[1].zero_()

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        if self._indices and max(self._indices) >= self._seen:
            raise InvalidArgument(
                f"indices holds {max(self._indices)}, but there are {self._seen} samples."
            )
        return self._store.result(counts.sample_scale)


@reduces(quantities.SampleSquaredNorms)
class NormReducer(Reducer):
    source, wanted = LossGradient(), frozenset({NORMS})

    def __init__(self, quantity: quantities.SampleSquaredNorms, job: Job) -> None:
        super().__init__(quantity, job)
        self._blocks = [job.like.new_zeros(len(job.parameters), 0)]
        self._norms: dict[str, Tensor] = {}

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        self._norms |= {name: gradient.norms() for name, gradient in gradients.items()}

    def end(self, micro_batch: MicroBatch) -> None:
        zeros = self.job.like.new_zeros(micro_batch.samples)
        self._blocks.append(torch.stack([self._norms.pop(n, zeros) for n in self.job.parameters]))

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        norms = torch.cat(self._blocks, 1).mul_(counts.sample_scale**2)
        return dict(zip(self.job.parameters, norms.unbind(), strict=True))


@reduces(quantities.ClippedGradient)
class ClippingReducer(Reducer):
    """Clipping needs the scale of the ℓₙ, which is known only at the end of a pass.

    The scale of the first micro-batch is tried, and a second pass follows if the data has another.
    """

    source, wanted, streams = LossGradient(), frozenset({NORMS}), False
    _scale: float | None = None
    _is_settled = False

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        if not micro_batch.loss.weight or not gradients:
            return
        self._scale = self._scale or Counts().plus(micro_batch.loss).sample_scale
        norms = torch.stack([gradient.norms() for gradient in gradients.values()]).sum(0).sqrt()
        weights = (self.quantity.max_norm / (self._scale * norms)).clamp_(max=1)
        for name, gradient in gradients.items():
            self.accumulate(name, gradient.sum(weights))

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        super().merge(counts, sum_over_ranks)
        scale = self._scale or counts.sample_scale
        missed = self.job.like.new_tensor(
            not math.isclose(scale, counts.sample_scale, rel_tol=1e-12)
        )
        if self._is_settled or not sum_over_ranks({"missed": missed})["missed"]:
            return True
        self._scale, self._is_settled = counts.sample_scale, True
        self.reset()
        return False

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        return self.scaled_sums(counts.scale)


@reduces(quantities.SecondMoment)
class SecondMomentReducer(Reducer):
    source, wanted = LossGradient(), frozenset({SQUARES})

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        for name, gradient in gradients.items():
            self.accumulate(name, gradient.squares())

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        return self.scaled_sums(counts.square_scale)


@reduces(quantities.Variance)
class VarianceReducer(Reducer):
    """Merges centred sums (Chan, Golub and LeVeque 1983), so nothing cancels or turns negative."""

    source, wanted, streams = LossGradient(), frozenset({SQUARES, SUM}), False

    def __init__(self, quantity: quantities.Variance, job: Job) -> None:
        super().__init__(quantity, job)
        self._count = 0
        self._totals: dict[str, Tensor] = {}
        self._centred: dict[str, Tensor] = {}

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        old, new = self._count, micro_batch.samples
        found = dict(zip(gradients, _centred_squares(list(gradients.values())), strict=True))
        for name in self.job.parameters:
            total = gradients[name].sum() if name in gradients else self.job.zeros(name)
            centred = found.pop(name) if name in gradients else self.job.zeros(name)
            if old:
                gap = torch.sub(total, self._totals[name], alpha=new / old)
                centred.add_(self._centred[name]).addcmul_(
                    gap, gap, value=old / (new * (old + new))
                )
                total = torch.add(self._totals[name], total, out=gap)
            self._totals[name], self._centred[name] = total, centred
        self._count += new

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        """The ranks first agree on the mean, so that their sums are centred there."""
        if self.job.is_distributed:
            totals = {
                name: self._totals.get(name, self.job.zeros(name)) for name in self.job.parameters
            }
            centred = {}
            for name, overall in sum_over_ranks(totals).items():
                gap = totals[name] / max(self._count, 1) - overall / counts.samples
                centred[name] = self._centred.get(name, 0) + self._count * gap.square()
            self._centred = sum_over_ranks(centred)
        return super().merge(counts, sum_over_ranks)

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        return {name: x.mul_(counts.square_scale).contiguous() for name, x in self._centred.items()}


def _centred_squares(gradients: list[SampleGradient]) -> list[Tensor]:
    """Σₙ (gₙ − ḡ)² for each tensor, as Σ g² − (Σ g)² / N where that leaves enough digits."""
    if not gradients or (samples := gradients[0].samples) == 1:
        return [torch.zeros_like(gradient.sum()) for gradient in gradients]
    squares, totals = [g.squares() for g in gradients], [g.sum() for g in gradients]
    # A margin is taken off and put back. What falls below zero in between has cancelled too far.
    margin = (1 / 64 if squares[0].dtype == torch.float32 else 1e-5) / samples
    found = addcmul_each(squares, totals, totals, value=-1 / samples - margin)
    lowest = torch.stack([x.amin() if x.numel() else x.sum() for x in found]).tolist()
    addcmul_each_(found, totals, totals, value=margin)
    return [
        centred if least >= 0 else gradient.centred_squares()
        for gradient, centred, least in zip(gradients, found, lowest, strict=True)
    ]
