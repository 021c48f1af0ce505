"""Per-sample gradients and their statistics (Dangel, Kunstner and Hennig 2020)."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from camber.autograd.tensors import addcmul_each, addcmul_each_, mul_each_
from camber.base import quantities
from camber.base.errors import InvalidArgument
from camber.capture.capture import Capture, Gradients
from camber.per_sample.factored import Dense
from camber.per_sample.gradient import NORMS, SQUARES, SUM, SampleGradient
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer, SampleStore, SumOverRanks, reduces
from camber.quantities.sources import LossGradient
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts

_MOST_FORMED = 2**26  # The bytes of one parameter's per-sample gradients that clipping may hold.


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


def _held_bytes(gradients: Gradients) -> int:
    """About what holding them takes: the cotangents of their uses, and inputs as large."""
    uses = (use for gradient in gradients.values() for use in gradient.uses)
    return sum(2 * use.cotangents.nbytes for use in uses if use.role is not None)


def _formed(gradient: SampleGradient) -> SampleGradient:
    """The same gradients as (N, P) numbers, in the layout in which their use makes them."""
    use = gradient.whole
    rows = torch.cat([use.materialize(chunk) for chunk in gradient.chunks()])
    return SampleGradient(gradient.shape, [Dense(use.view, use.workspace, rows)], len(rows))


@reduces(quantities.ClippedGradient)
class ClippingReducer(Reducer):
    """Clipping needs the scale of the ℓₙ, which is known only at the end of a pass.

    The scale of the first micro-batch is tried, and a second pass follows if the data has another.

    It also needs the norms of all layers before it can weigh any. Their factors are held while they
    fit. Beyond that, a second backward pass weighs the samples at the output (Li et al. 2022).
    """

    source = LossGradient()
    _scale: float | None = None
    _is_settled = False

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        self._norms: list[Tensor] = []
        self._held: Gradients = {}
        self._left_out: list[str] = []
        is_plain = not (micro_batch.coupling or micro_batch.may_have_hooks)
        self._room = self.job.workspace.memory // 8 if is_plain else math.inf
        return self.job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        for name, gradient in gradients.items():
            norms, size = gradient.whole.norms(), _held_bytes({name: gradient})
            formed = gradient.samples * math.prod(gradient.shape) * self.job.like.element_size()
            if norms is None and formed <= min(self._room, _MOST_FORMED):
                # The norms need the gradients themselves, which then give the sum cheaply too.
                gradient, size = _formed(gradient), formed
            self._norms.append(gradient.norms() if norms is None else norms)
            self._room -= size
            if self._room >= 0:
                self._held[name] = gradient
            else:
                self._left_out.append(name)

    def end(self, micro_batch: MicroBatch) -> None:
        loss, held, self._held = micro_batch.loss, self._held, {}
        if not loss.weight or not self._norms:
            return
        self._scale = self._scale or Counts().plus(loss).sample_scale
        norms = torch.stack(self._norms).sum(0).sqrt()
        weights = (self.quantity.max_norm / (self._scale * norms)).clamp_(max=1)
        while held:
            name, gradient = held.popitem()
            self.accumulate(name, gradient.sum(weights))
        if self._left_out:
            self.accumulate_vjp(loss.output, loss.gradient() * loss.spread(weights), self._left_out)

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

    source, wanted = LossGradient(), frozenset({SQUARES, SUM})

    def __init__(self, quantity: quantities.Variance, job: Job) -> None:
        super().__init__(quantity, job)
        self._count = 0
        self._totals: dict[str, Tensor] = {}
        self._centred: dict[str, Tensor] = {}

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        self._waiting: Gradients = {}
        self._unreached, self._held = set(self.job.parameters), 0
        return self.job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        """Some layers are held and merged together, as each merge waits for the device."""
        self._waiting |= gradients
        self._unreached -= gradients.keys()
        self._held += _held_bytes(gradients)
        if self._held > self.job.workspace.memory // 16:
            self._merge_waiting(micro_batch.samples, ())

    def end(self, micro_batch: MicroBatch) -> None:
        self._merge_waiting(micro_batch.samples, self._unreached)
        self._count += micro_batch.samples

    def _merge_waiting(self, new: int, unreached: Collection[str]) -> None:
        old, gradients, self._waiting, self._held = self._count, self._waiting, {}, 0
        found = dict(zip(gradients, _centred_squares(list(gradients.values())), strict=True))
        if (shards := self.job.shards) is not None:
            # The ranks cannot merge in turn. In float64, plain sums keep the digits that cancel.
            for name, gradient in gradients.items():
                total = gradient.sum().double()
                squares = found.pop(name).double().addcmul_(total, total, value=1 / new)
                for key, term in (("sum", total), ("squares", squares)):
                    shards.exchange.scatter(self.account, name, term, (key, name))
            return
        for name in (*gradients, *unreached):
            total = gradients[name].sum() if name in gradients else self.job.zeros(name)
            centred = found.pop(name) if name in gradients else self.job.zeros(name)
            if old:
                gap = torch.sub(total, self._totals[name], alpha=new / old)
                centred.add_(self._centred[name]).addcmul_(
                    gap, gap, value=old / (new * (old + new))
                )
                total = torch.add(self._totals[name], total, out=gap)
            self._totals[name], self._centred[name] = total, centred

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        """The ranks first agree on the mean, so that their sums are centred there."""
        if (shards := self.job.shards) is not None:
            for name, shape in shards.layout.shapes.items():
                zeros = self.job.like.new_zeros(shape, dtype=torch.float64)
                total, squares = (self.sums.pop((key, name), zeros) for key in ("sum", "squares"))
                self._totals[name] = total.to(self.job.like)
                centred = torch.addcmul(squares, total, total, value=-1 / counts.samples)
                self._centred[name] = centred.clamp_(min=0).to(self.job.like)
        elif self.job.is_distributed:
            totals = {
                name: self._totals.get(name, self.job.zeros(name)) for name in self.job.parameters
            }
            merged = {}
            for name, overall in sum_over_ranks(totals).items():
                gap = totals[name] / max(self._count, 1) - overall / counts.samples
                merged[name] = self._centred.get(name, 0) + self._count * gap.square()
            self._centred = sum_over_ranks(merged)
        return super().merge(counts, sum_over_ranks)

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        mul_each_(list(self._centred.values()), counts.square_scale)
        return {name: self._centred[name].contiguous() for name in self.job.parameters}


class SingleSample(InvalidArgument):
    """The data has one sample, which shows no noise."""


@reduces(quantities.GradientNoiseScale)
class NoiseScaleReducer(VarianceReducer):
    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        if counts.samples < 2:
            raise SingleSample("GradientNoiseScale needs at least two samples.")
        is_complete = super().merge(counts, sum_over_ranks)
        if self.job.shards is None:
            self._totals = sum_over_ranks(
                {name: self._totals.get(name, self.job.zeros(name)) for name in self.job.parameters}
            )
        return is_complete

    def finalize(self, counts: Counts) -> Any:
        """The ratio does not depend on the scale of the ℓₙ."""
        variance = {name: x / counts.samples for name, x in self._centred.items()}
        mean = {name: x / counts.samples for name, x in self._totals.items()}
        space = (self.job.shards.layout if self.job.shards else self.job.layout).space
        return noise_scale(variance, mean, counts.samples, space.total)


def noise_scale(
    variance: dict[str, Tensor],
    mean: dict[str, Tensor],
    samples: int,
    total: Callable[[Tensor], Tensor] = lambda part: part,
) -> Tensor:
    """tr Σ / ‖g‖² from the moments of N gradients, whose ‖ḡ‖² has the mean ‖g‖² + tr Σ / N."""
    noise = torch.stack([x.sum() for x in variance.values()]).sum() * samples / (samples - 1)
    signal = torch.stack([x.square().sum() for x in mean.values()]).sum()
    noise, signal = total(torch.stack([noise, signal]))
    return noise / (signal - noise / samples)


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
