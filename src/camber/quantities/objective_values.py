"""The loss, the sample losses and the gradient."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from camber.base.quantities import Gradient, Loss, SampleLosses
from camber.graph.reader import Reader
from camber.graph.sample_gradient import TOTAL
from camber.objective.evaluation import Piece
from camber.objective.nodes import gradients as gradients_of, pull_back
from camber.objective.ranks import Tally
from camber.quantities.reducer import Gradients, Job, Reducer, reduces
from camber.quantities.sources import RootsAlongGradient


@reduces(Loss)
class LossReducer(Reducer):
    per_sample = False

    def end(self, piece: Piece) -> None:
        total = piece.loss.total.detach()
        self.sums["total"] = self.sums.get("total", 0) + total.cpu().double()

    def result(self, tally: Tally) -> Tensor:
        value = (self.sums["total"] * tally.scale).to(self.job.like)
        if self.job.sweep is None or self.job.sweep.objective.penalty is None:
            return value
        with self.job.sweep.session():
            penalty = self.job.sweep.penalty()
        return value if penalty is None else value + penalty.detach().to(value)


@reduces(SampleLosses)
class SampleLossReducer(Reducer):
    def __init__(self, quantity: SampleLosses, job: Job) -> None:
        super().__init__(quantity, job)
        self.totals = [job.like.new_zeros(0)]

    def end(self, piece: Piece) -> None:
        self.totals.append(piece.loss.sample_totals().detach().to(self.job.like))

    def result(self, tally: Tally) -> Tensor:
        return torch.cat(self.totals) * tally.sample_scale


@reduces(Gradient)
class GradientReducer(Reducer):
    """A plain backward pass, unless it is given a `source` that other reducers pay for anyway."""

    per_sample, wanted = False, frozenset({TOTAL})

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        if self.source is None:
            self._add_plainly(piece)
        return self.job.parameters

    def _add_plainly(self, piece: Piece) -> None:
        (root, cotangent), scale = piece.loss.start(), 1.0
        if piece.overall and cotangent.numel() < self.job.entries and piece.scales_by_sample:
            scale = self.early_scale(piece)
            cotangent = cotangent * scale
        found = pull_back([root], list(self.job.parameters.values()), [cotangent])
        seen = {cotangent.untyped_storage().data_ptr()}
        for name, gradient in zip(self.job.parameters, found, strict=True):
            if gradient is not None:  # autograd may give one tensor for two parameters
                memory = gradient.untyped_storage().data_ptr()
                self.accumulate(name, gradient.clone() if memory in seen else gradient, held=scale)
                seen.add(memory)

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        for name, gradient in gradients.items():
            self.accumulate_moment(piece, name, gradient, TOTAL)

    def result(self, tally: Tally) -> dict[str, Tensor]:
        result, sweep = self.scaled_sums(tally.scale), self.job.sweep
        if sweep is not None and sweep.objective.penalty is not None:
            with sweep.session():
                slopes = gradients_of([sweep.penalty()], sweep.leaves)
            for total, slope in zip(result.values(), slopes, strict=True):
                total += slope.to(total.device)
        return result


class RootGradientReducer(GradientReducer):
    """Takes the gradient from the first column of a root, on the pieces where that holds it."""

    source, wanted, first = RootsAlongGradient(), frozenset(), True
    _weights: Tensor | None = None

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        pays = piece.scales_by_sample and not reader().router.general
        self._weights = piece.loss.gradient_weights() if pays else None
        if self._weights is not None:
            return self.job.parameters
        self._add_plainly(piece)
        return ()

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        if self._weights is not None:
            scale = self.early_scale(piece)
            weights, self._weights = self._weights.to(self.job.like) * scale, None
            for name, gradient in gradients.items():
                self.accumulate(name, gradient.weighted_total(weights), held=scale)
