"""Vectors whose outer products sum to the GGN."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camber.base.quantities import SqrtGGN
from camber.capture.capture import Capture, Gradients
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.differentiable import ggn_roots
from camber.compat.backpack.extensions.backprop_extension import (
    BackpropExtension,
    Conclusion,
    reduced,
)
from camber.compat.backpack.losses import ExtendedLosses, count_by_output, roots_by_output
from camber.objective.losses.base import SignedCotangent
from camber.per_sample.inputs import ALL
from camber.quantities.gauss_newton import require_convex
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer
from camber.quantities.sources import Source, SqrtHessian
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts


@dataclass(frozen=True)
class _RootsByOutput(Source):
    def cotangents(self, micro_batch: MicroBatch) -> Iterator[SignedCotangent]:
        assert isinstance(micro_batch.loss, ExtendedLosses)
        return micro_batch.loss.columns(roots_by_output)

    def count(self, micro_batch: MicroBatch) -> int:
        assert isinstance(micro_batch.loss, ExtendedLosses)
        return sum(count_by_output(term.loss) for term in micro_batch.loss.parts)


class _ColumnReducer(Reducer):
    """Keeps the chosen samples' vjps with each column of the loss Hessian's square root."""

    goes_first = True

    def __init__(self, quantity: SqrtGGN, job: Job, indices: list[int] | None) -> None:
        super().__init__(quantity, job)
        self.source = (
            _RootsByOutput() if quantity.samples is None else SqrtHessian(quantity.samples)
        )
        self.indices, self.takes_groups = indices, indices is None

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        assert isinstance(micro_batch.loss, ExtendedLosses)
        job, draws = self.job, self.quantity.samples
        count = (
            draws * len(micro_batch.loss.parts)
            if draws
            else max(_RootsByOutput().count(micro_batch), 1)
        )
        samples = micro_batch.samples if self.indices is None else len(self.indices)
        job.require_fit(
            f"A square root of the GGN with {count:,} columns for {samples:,} samples",
            count * samples * job.layout.size,
            "Use SqrtGGNMC, `subsampling` or a smaller batch.",
        )
        self.sums = {name: job.zeros(name, count, samples) for name in job.parameters}
        return job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        require_convex(column, "square root")
        for name, gradient in gradients.items():
            rows = self.sums[name][column.number : column.number + column.copies].flatten(0, 1)
            if self.indices is None:
                gradient.write(rows)
            for row, sample in enumerate(self.indices or ()):
                rows[row] = gradient.materialize(slice(sample, sample + 1))[0]

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        return self.sums


class _SqrtGGN(BackpropExtension):
    def start(self, found: BackwardPass) -> Conclusion:
        indices = self._indices(found.samples)
        return reduced(found, _ColumnReducer(SqrtGGN(self._mc_samples), found.job, indices))

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        indices, columns = self._indices(found.samples), dict[str, list[Tensor]]()
        for _, gradients in ggn_roots(found, self._mc_samples):
            for name, gradient in gradients.items():
                rows = gradient.materialize(ALL)
                columns.setdefault(name, []).append(rows if indices is None else rows[indices])
        return {name: torch.stack(own) for name, own in columns.items()}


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
