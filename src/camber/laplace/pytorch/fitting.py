"""The passes over the training data."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from camber.base.quantities import KroneckerQuantity, Quantity
from camber.curvature.gauss_newton import GGN
from camber.laplace.likelihood import DISTRIBUTION, GAUSSIAN, Fit, Likelihood
from camber.laplace.pytorch import densities
from camber.laplace.pytorch.reading import kind_of, refuse_loss
from camber.laplace.structures import eigenpairs
from camber.objective.objective import Objective, variant
from camber.quantities.collection import collect
from camber.quantities.reducer import reduces
from camber.quantities.values import LossReducer
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts
from camber.runtime.settings import checksum


@dataclass(frozen=True)
class _SummedLoss(Quantity):
    """The loss before a mean divides it, and the counts. Every batch must be of this `kind`."""

    kind: str


@reduces(_SummedLoss)
class _SummedLossReducer(LossReducer):
    # A link is recognised in the graph, and a likelihood is a product over separate samples.
    order, per_sample = 1, True

    def end(self, micro_batch: MicroBatch) -> None:
        if kind_of(micro_batch)[0] != self.quantity.kind:
            refuse_loss("this one changes its kind from batch to batch")
        super().end(micro_batch)

    def finalize(self, counts: Counts) -> Any:
        return float(self.sums["total"]), counts


def fit(train: Objective, likelihood: Likelihood, curvature: Any) -> tuple[Any, Fit]:
    """The curvature in a form that `structure_of` takes, and what else the evidence needs."""
    kind, train = likelihood.kind, variant(train, penalty=None)
    is_empirical = isinstance(curvature, KroneckerQuantity) and curvature.empirical
    curved = densities.with_fisher_loss(train) if kind == DISTRIBUTION else train
    if isinstance(curvature, Quantity):
        (loss, counts), result = collect(curved, _SummedLoss(kind), curvature)
    else:
        loss, counts = collect(curved, _SummedLoss(kind))
        result = eigenpairs(GGN(curved), curvature, Plan.of(curved, "Laplace").memory)
    if kind == DISTRIBUTION:
        try:
            loss = densities.summed_loss(train)
        except densities.NoTargets:
            loss = None
    scale = counts.scale * (counts.term_scale if is_empirical else 1)
    if kind == GAUSSIAN:
        loss, scale = loss / 2, scale * 2
    return result, Fit(loss, counts.terms, scale)


def values_of(objective: Objective) -> dict[str, Tensor]:
    """Copies of the chosen parameters, in the type of the results."""
    plan = Plan.of(objective, "Laplace")
    return {name: x.detach().to(plan.like, copy=True) for name, x in plan.parameters.items()}


def signature(model: nn.Module) -> int:
    """A checksum of the model's state, kinds of module and real-valued attributes.

    It is the same on every device. Other attributes may be counters, and are in `settings_of`.
    """
    state = {n: x for n, x in model.state_dict().items() if isinstance(x, Tensor) and x.numel()}
    sums = list(map(checksum, state.values()))
    totals = torch.stack([total.to(sums[0].device) for total in sums]).tolist()
    kinds = [
        (type(module).__name__, sorted(x for x in vars(module).items() if type(x[1]) is float))
        for module in model.modules()
    ]
    return zlib.crc32(repr((kinds, list(state), totals)).encode())
