"""The diagonal and the square root of the GGN."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.base.quantities import DiagGGN, SqrtGGN
from camber.capture.capture import Capture, Gradients
from camber.per_sample.factored import Factored
from camber.per_sample.gradient import SQUARES, SampleGradient
from camber.per_sample.inputs import ALL
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer, SampleStore, reduces
from camber.quantities.sources import SqrtHessian
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts


def require_convex(column: Column, what: str) -> None:
    if column.sign < 0:
        raise CamberError(
            f"The loss is not convex in the output, so its GGN is indefinite and has no {what}. "
            "DiagGGN and GGN products are still exact."
        )


@reduces(DiagGGN)
class DiagonalReducer(Reducer):
    """Sums the signed squares of the per-sample gradients, over the columns of the square root.

    Attributes:
        rows: The present micro-batch's part of a per-sample result.
    """

    takes_groups = True

    def __init__(self, quantity: Any, job: Job) -> None:
        super().__init__(quantity, job)
        self.source = SqrtHessian(getattr(quantity, "samples", None))
        self.rows: dict[str, Tensor] = {}
        self._store: SampleStore | None = None
        if quantity.per_sample:
            what = f"{type(quantity).__name__}(per_sample=True)"
            self._store = SampleStore(
                job, what, "Use fewer samples or `params`, or the summed diagonal."
            )
        else:
            self.wanted = frozenset({SQUARES})
        self._deferred: dict[str, tuple[Factored, Tensor]] = {}

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        if self._store is not None:
            self.rows = {
                n: x.zero_() for n, x in self._store.next_rows(micro_batch.samples).items()
            }
        return self.job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        for name, gradient in gradients.items():
            # With one row for each sample, the squared cotangents of all columns share a product.
            if (use := gradient.whole).has_one_row and self.source != SqrtHessian(1):
                if name not in self._deferred:
                    self._deferred[name] = use, torch.zeros_like(use.cotangents)
                squares, rows = self._deferred[name][1], use.cotangents
                if column.copies == 1:
                    squares.addcmul_(rows, rows, value=column.sign)
                else:
                    squares.add_(
                        rows.square().unflatten(0, (column.copies, -1)).sum(0), alpha=column.sign
                    )
            elif self._store is None:
                self.accumulate(name, gradient.squares(), column.sign)
            else:
                samples = torch.arange(gradient.samples, device=self.job.like.device)
                samples %= micro_batch.samples
                for chunk in gradient.chunks():
                    part = gradient.materialize(chunk).square_()
                    self.rows[name].index_add_(0, samples[chunk], part, alpha=column.sign)

    def end(self, micro_batch: MicroBatch) -> None:
        while self._deferred:
            name, (use, squares) = self._deferred.popitem()
            shape = tuple(self.job.parameters[name].shape)
            squared = SampleGradient(shape, [use.squared(squares)], micro_batch.samples)
            if self._store is None:
                self.accumulate(name, squared.sum())
            else:
                self.rows[name] += squared.materialize(ALL)

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        if self._store is None:
            return self.scaled_sums(counts.scale)
        return self._store.result(counts.sample_scale)


@reduces(SqrtGGN)
class SquareRootReducer(Reducer):
    goes_first = takes_groups = True

    def __init__(self, quantity: SqrtGGN, job: Job) -> None:
        super().__init__(quantity, job)
        self.source = SqrtHessian(quantity.samples)
        self._parts: list[dict[str, Tensor]] = []
        self._samples = self._columns = 0

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        assert self.source is not None
        job, count = self.job, max(self.source.count(micro_batch), 1)
        self._columns = max(self._columns, count)
        self._samples = self._samples + micro_batch.samples
        samples = max(job.expected_samples or 0, self._samples)
        job.require_fit(
            f"SqrtGGN with {self._columns:,} columns for {samples:,} samples",
            self._columns * samples * job.layout.size,
            "Use SqrtGGN(samples=1), fewer samples or `params`, or the GGN operator.",
        )
        self._parts.append({n: job.zeros(n, count, micro_batch.samples) for n in job.parameters})
        return job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        require_convex(column, "square root")
        for name, gradient in gradients.items():
            rows = self._parts[-1][name][column.number : column.number + column.copies]
            gradient.write(rows.flatten(0, 1))

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        roots = {}
        for name in self.job.parameters:
            parts = [own.pop(name) for own in self._parts]
            if len(parts) == 1:
                root = parts[0]
            else:  # A micro-batch with fewer columns gets zeros for the rest.
                root, start = self.job.zeros(name, self._columns, self._samples), 0
                for part in parts:
                    root[: len(part), start : start + part.shape[1]] = part
                    start += part.shape[1]
            roots[name] = root.mul_(counts.scale**0.5)
        return roots
