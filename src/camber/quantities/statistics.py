"""Per-sample gradients and their statistics (Dangel, Kunstner and Hennig 2020)."""

import math

import torch
from torch import Tensor

from camber.base import quantities
from camber.base.errors import InvalidArgument
from camber.graph.sample_gradient import NORMS, SQUARES, TOTAL, scatters
from camber.objective.evaluation import Piece
from camber.objective.ranks import Tally
from camber.quantities.reducer import Gradients, Job, Reducer, SampleStore, reduces
from camber.quantities.sources import LossGradient


@reduces(quantities.SampleGradients)
class SampleGradientReducer(Reducer):
    source, first = LossGradient(), True

    def __init__(self, quantity: quantities.SampleGradients, job: Job) -> None:
        super().__init__(quantity, job)
        self.indices, self.seen = quantity.indices, 0
        way_out = (
            "Choose `indices` or fewer `params`, or use SampleSquaredNorms, SampleGram or Variance."
        )
        count = None if self.indices is None else len(self.indices)
        self.store = SampleStore(job, "SampleGradients", way_out, count)
        self.rows = {} if count is None else self.store.next_rows(count)
        for rows in self.rows.values():
            rows.zero_()

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        self.seen += piece.samples
        if self.indices is None:
            for name, rows in self.store.next_rows(piece.samples).items():
                gradients[name].write(rows) if name in gradients else rows.zero_()
            return
        for row, index in enumerate(self.indices):
            if 0 <= (sample := index - piece.offset) < piece.samples:
                for name, gradient in gradients.items():
                    self.rows[name][row] = gradient.explicit(slice(sample, sample + 1))[0]

    def result(self, tally: Tally) -> dict[str, Tensor]:
        if self.indices and max(self.indices) >= self.seen:
            raise InvalidArgument(
                f"indices holds {max(self.indices)}, but there are {self.seen} samples."
            )
        return self.store.result(tally.sample_scale)


@reduces(quantities.SampleSquaredNorms)
class NormReducer(Reducer):
    source, wanted = LossGradient(), frozenset({NORMS})

    def __init__(self, quantity: quantities.SampleSquaredNorms, job: Job) -> None:
        super().__init__(quantity, job)
        self.pieces: list[Tensor] = []

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        norms = [
            gradients[n].moment(NORMS) if n in gradients else self.job.like.new_zeros(piece.samples)
            for n in self.job.parameters
        ]
        self.pieces.append(torch.stack(norms))

    def result(self, tally: Tally) -> dict[str, Tensor]:
        pieces = self.pieces or [self.job.like.new_zeros(len(self.job.parameters), 0)]
        norms = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        norms = norms if tally.sample_scale == 1 else norms * tally.sample_scale**2
        return dict(zip(self.job.parameters, norms.unbind(), strict=True))


@reduces(quantities.ClippedGradient)
class ClippingReducer(Reducer):
    """Clipping needs the scale of the ℓₙ, which only the end of a pass gives. The first piece's is
    tried, and a second pass follows if the whole data has another."""

    source, wanted = LossGradient(), frozenset({NORMS})

    def __init__(self, quantity: quantities.ClippedGradient, job: Job) -> None:
        super().__init__(quantity, job)
        self.sample_scale: float | None = None
        self.settled = False

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        if not piece.loss.weight or not gradients:
            return
        if self.sample_scale is None:
            self.sample_scale = Tally().plus(piece.loss).sample_scale
        squares = torch.stack([gradient.moment(NORMS) for gradient in gradients.values()]).sum(0)
        weights = (self.quantity.max_norm / (self.sample_scale * squares.sqrt())).clamp_(max=1)
        for name, gradient in gradients.items():
            self.accumulate(name, gradient.weighted_total(weights))

    def conclude(self, tally: Tally) -> bool:
        missed = self.sample_scale is not None and not math.isclose(
            self.sample_scale, tally.sample_scale, rel_tol=1e-12
        )
        misses = {"misses": self.job.like.new_tensor(missed)}
        if self.job.sweep is not None and not self.settled:
            misses = self.job.sweep.add_up(misses)
        if self.settled or not misses["misses"]:
            return True
        self.sample_scale, self.sums, self.settled = tally.sample_scale, {}, True
        return False

    def result(self, tally: Tally) -> dict[str, Tensor]:
        return self.scaled_sums(tally.scale)


@reduces(quantities.SecondMoment)
class SecondMomentReducer(Reducer):
    source, wanted = LossGradient(), frozenset({SQUARES})

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        for name, gradient in gradients.items():
            self.accumulate_moment(piece, name, gradient, SQUARES)

    def scale(self, tally: Tally) -> float:
        return tally.square_scale

    def result(self, tally: Tally) -> dict[str, Tensor]:
        return self.scaled_sums(self.scale(tally))


@reduces(quantities.Variance)
class VarianceReducer(Reducer):
    """Merges centred sums (Chan, Golub and LeVeque 1983), so nothing cancels or turns negative."""

    source, wanted = LossGradient(), frozenset({SQUARES, TOTAL})
    first = True  # it borrows the first piece's totals, and must read them before others add on

    def __init__(self, quantity: quantities.Variance, job: Job) -> None:
        super().__init__(quantity, job)
        self.count = 0
        self.totals: dict[str, Tensor] = {}
        self.scatters: dict[str, Tensor] = {}

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        old, new = self.count, piece.samples
        found = dict(zip(gradients, scatters(list(gradients.values())), strict=True))
        for name in self.job.parameters:
            if name in gradients:
                total, scatter = gradients[name].moment(TOTAL), found.pop(name)
            else:
                total, scatter = self.job.zeros(name), self.job.zeros(name)
            if old:
                gap = torch.sub(total, self.totals[name], alpha=new / old)
                self.scatters[name].add_(scatter).addcmul_(
                    gap, gap, value=old / (new * (old + new))
                )
                self.totals[name] = torch.add(self.totals[name], total, out=gap)
            else:
                self.totals[name], self.scatters[name] = total, scatter.contiguous()
        self.count += new

    def scale(self, tally: Tally) -> float:
        return tally.square_scale

    def result(self, tally: Tally) -> dict[str, Tensor]:
        sweep, self.sums = self.job.sweep, self.scatters
        if sweep is not None and sweep.objective.group is not None:
            totals = {n: self.totals.get(n, self.job.zeros(n)) for n in self.job.parameters}
            centred = {}
            for name, overall in sweep.add_up(totals).items():
                gap = totals[name] / max(self.count, 1) - overall / tally.samples
                centred[name] = self.scatters.get(name, 0) + self.count * gap.square()
            self.sums = sweep.add_up(centred)
        return self.scaled_sums(self.scale(tally))
