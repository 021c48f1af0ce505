"""The loss, the sample losses and the gradient."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from camber.autograd.vjp import gradients as gradients_of
from camber.base.quantities import Gradient, Loss, Quantity, SampleLosses
from camber.capture.capture import Capture, Gradients
from camber.per_sample.gradient import SUM
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer, SumOverRanks, reduces
from camber.quantities.sources import LossGradient
from camber.runtime.isolation.state import Changes
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts
from camber.runtime.shards.weights import own_part


@reduces(Loss)
class LossReducer(Reducer):
    order, per_sample = 0, False

    def end(self, micro_batch: MicroBatch) -> None:
        total = micro_batch.loss.total.detach()
        self.sums["total"] = self.sums.get("total", 0) + total.cpu().double()

    def finalize(self, counts: Counts) -> Tensor:
        return (self.sums["total"] * counts.scale).to(self.job.like)

    def add_penalty(self, result: Tensor, penalty: Callable[[], Tensor]) -> Tensor:
        return result + penalty().detach().to(result)


@reduces(SampleLosses)
class SampleLossReducer(Reducer):
    order = 0

    def __init__(self, quantity: SampleLosses, job: Job) -> None:
        super().__init__(quantity, job)
        self._totals = [job.like.new_zeros(0)]

    def end(self, micro_batch: MicroBatch) -> None:
        self._totals.append(micro_batch.loss.sample_totals().detach().to(self.job.like))

    def finalize(self, counts: Counts) -> Tensor:
        return torch.cat(self._totals) * counts.sample_scale


@reduces(Gradient)
class GradientReducer(Reducer):
    """A plain backward pass of its own.

    Args:
        shares_pass: Sum the per-sample gradients that another reducer asks for anyway.
    """

    per_sample, wanted = False, frozenset({SUM})

    def __init__(self, quantity: Gradient, job: Job, *, shares_pass: bool = False) -> None:
        super().__init__(quantity, job)
        self.source = LossGradient() if shares_pass else None
        self._cotangent_scale = 1.0

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        if self.source is None:
            root, cotangent = micro_batch.loss.start()
            cotangent = (
                cotangent if self._cotangent_scale == 1 else cotangent * self._cotangent_scale
            )
            self.accumulate_vjp(root, cotangent, self.job.parameters)
        return self.job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        for name, gradient in gradients.items():
            self.accumulate(name, gradient.sum())

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        """A hook that clips must see autograd's own cotangents, whose scale is known only now."""
        if not counts.nonlinear or self._cotangent_scale == counts.scale:
            return True
        self.source, self._cotangent_scale = None, counts.scale
        self.reset()
        return False

    def finalize(self, counts: Counts) -> dict[str, Tensor]:
        return self.scaled_sums(counts.scale / self._cotangent_scale)

    def add_penalty(
        self, result: dict[str, Tensor], penalty: Callable[[], Tensor]
    ) -> dict[str, Tensor]:
        found = gradients_of([penalty()], list(self.job.parameters.values()))
        return {
            n: x.add_(own_part(self.job.shards, n, own).to(x.device))
            for (n, x), own in zip(result.items(), found, strict=True)
        }


@dataclass(frozen=True)
class StateChanges(Quantity):
    """What the first forward pass did to the model's state, for an optimizer to commit."""


@reduces(StateChanges)
class StateChangeReducer(Reducer):
    order, per_sample = 0, False
    _changes: Changes | None = None

    def end(self, micro_batch: MicroBatch) -> None:
        self._changes = self._changes or micro_batch.changes

    def finalize(self, counts: Counts) -> Changes:
        return self._changes or Changes()
