"""Vectors whose outer products sum to the GGN."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from camber.base.quantities import SqrtGGN
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.extensions.base import BackpropExtension, Conclusion, reduced
from camber.compat.backpack.losses import WeightedSum, count_by_output, roots_by_output
from camber.graph.reader import Reader
from camber.objective.evaluation import Piece
from camber.objective.losses.base import Column
from camber.objective.ranks import Tally
from camber.quantities.gauss_newton import require_convex
from camber.quantities.reducer import Gradients, Job, Reducer
from camber.quantities.sources import Draws, Source


@dataclass(frozen=True)
class _RootsByOutput(Source):
    def columns(self, piece: Piece) -> Iterator[Column]:
        assert isinstance(piece.loss, WeightedSum)
        return piece.loss.columns(roots_by_output)

    def count(self, piece: Piece) -> int:
        assert isinstance(piece.loss, WeightedSum)
        return sum(count_by_output(term.loss) for term in piece.loss.parts)


class _ColumnReducer(Reducer):
    """Keeps the gradients of each column, for the chosen samples alone."""

    first = True

    def __init__(self, quantity: SqrtGGN, job: Job, indices: list[int] | None) -> None:
        super().__init__(quantity, job)
        self.source = _RootsByOutput() if quantity.samples is None else Draws(quantity.samples)
        self.indices, self.column = indices, 0

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        assert isinstance(piece.loss, WeightedSum)
        job, draws = self.job, self.quantity.samples
        count = draws * len(piece.loss.parts) if draws else max(_RootsByOutput().count(piece), 1)
        samples = piece.samples if self.indices is None else len(self.indices)
        job.require_fit(
            f"A square root of the GGN with {count:,} columns for {samples:,} samples",
            count * samples * job.entries,
            "Use SqrtGGNMC, `subsampling` or a smaller batch.",
        )
        self.sums = {name: job.zeros(name, count, samples) for name in job.parameters}
        return job.parameters

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        require_convex(sign, "square root")
        for name, gradient in gradients.items():
            rows = self.sums[name][self.column]
            if self.indices is None:
                gradient.write(rows)
            for row, sample in enumerate(self.indices or ()):
                rows[row] = gradient.explicit(slice(sample, sample + 1))[0]
        self.column += 1

    def result(self, tally: Tally) -> dict[str, Tensor]:
        return self.sums


class _SqrtGGN(BackpropExtension):
    def start(self, found: BackwardPass) -> Conclusion:
        indices = self._indices(found.samples)
        return reduced(found, _ColumnReducer(SqrtGGN(self._mc_samples), found.job, indices))


class SqrtGGNExact(_SqrtGGN):
    """`sqrt_ggn_exact`: one vector for each output and sample, of shape (C, N, …).

    Args:
        subsampling: Indices into the batch. A mean still divides by the whole batch.
    """

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("sqrt_ggn_exact", subsampling=subsampling)


class SqrtGGNMC(_SqrtGGN):
    """`sqrt_ggn_mc`: vectors of shape (`mc_samples`, N, …) that are right in expectation.

    Args:
        mc_samples: Draws for each sample.
        subsampling: Indices into the batch. A mean still divides by the whole batch.
    """

    def __init__(self, mc_samples: int = 1, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("sqrt_ggn_mc", subsampling=subsampling, mc_samples=mc_samples)
