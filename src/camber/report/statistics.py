"""The part of a report that comes from `collect`: layers and samples."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from camber.autograd.fsdp import is_dtensor
from camber.base import quantities
from camber.base.errors import CamberError
from camber.objective.losses.given import GivenLoss
from camber.objective.objective import Objective
from camber.quantities.collection import collect
from camber.report.effort import Effort
from camber.report.findings import Layer, Sample
from camber.report.subject import Subject
from camber.runtime import ranks
from camber.runtime.passes import Pass, Passes
from camber.runtime.plan import Plan

_SHOWN_SAMPLES = 10


@dataclass(frozen=True)
class Census:
    """The samples of all ranks, the loss's reduction, and the passes that an exact GGN takes."""

    samples: int
    reduction: str
    columns: int


@dataclass
class Statistics:
    """The fields of `Report` that have these names."""

    layers: list[Layer] = field(default_factory=list)
    curvature_draws: int | None = None
    top_samples: list[Sample] = field(default_factory=list)
    median_gradient_norm: float | None = None
    unavailable: dict[str, str] = field(default_factory=dict)


def take_census(objective: Objective) -> Census:
    columns = [0]

    def work(data: Pass) -> ranks.Sums:
        for loss in (micro_batch.loss for micro_batch in data):
            if not (isinstance(loss, GivenLoss) or loss.bypass):
                columns.append(loss.column_count())
        return {}

    _, counts = Passes(objective, Plan.of(objective, "counting", takes_shards=True)).run(work)
    widest = max(ranks.gather(objective.group, max(columns)))
    return Census(counts.samples, str(counts.reduction), widest)


def gather_statistics(
    subject: Subject, census: Census, effort: Effort, top: dict[str, Tensor]
) -> Statistics:
    """Measures what the model allows, and keeps the reason for the rest.

    Args:
        top: The top eigenvector.
    """
    objective, found = copy.copy(subject.objective), Statistics()
    objective.penalty = None  # it is no part of any sample's gradient
    variances: dict[str, float] = {}
    curvatures: dict[str, float] = {}
    try:
        variance, norms, losses = collect(
            objective,
            quantities.Variance(),
            quantities.SampleSquaredNorms(),
            quantities.SampleLosses(),
        )
    except CamberError as refusal:
        found.unavailable["per_sample"] = str(refusal)
    else:
        variances = _sum_by_layer(variance)
        lengths = torch.stack(list(norms.values())).sum(0).sqrt()
        found.top_samples, found.median_gradient_norm = _outliers(subject, lengths, losses)
    draws = None if census.columns <= effort.exact_columns else effort.draws
    try:
        curvatures = _sum_by_layer(collect(objective, quantities.DiagGGN(samples=draws)))
        found.curvature_draws = draws
    except CamberError as refusal:
        found.unavailable["curvature"] = str(refusal)

    gradient = collect(objective, quantities.Gradient())
    squares = _sum_by_layer({name: part.square() for name, part in gradient.items()})
    shares = _sum_by_layer({name: part.square() for name, part in top.items()})
    sizes = _sum_by_layer({name: part.numel() for name, part in gradient.items()})
    for name, square in squares.items():
        mean = math.sqrt(square) / (census.samples if census.reduction == "sum" else 1)
        noise = math.sqrt(variances[name]) if variances else None
        scale = (noise / mean) ** 2 if noise is not None and mean else None
        found.layers.append(
            Layer(name, int(sizes[name]), curvatures.get(name), shares[name], mean, noise, scale)
        )
    return found


def _sum_by_layer(values: Mapping[str, Tensor | int]) -> dict[str, float]:
    """A layer is the module that holds a parameter. One at the top level stands for itself."""
    sums: dict[str, float] = defaultdict(float)
    for name, value in values.items():
        total: Any = value.sum() if isinstance(value, Tensor) else value
        sums[name.rpartition(".")[0] or name] += float(
            total.full_tensor() if is_dtensor(total) else total
        )
    return dict(sums)


def _outliers(subject: Subject, norms: Tensor, losses: Tensor) -> tuple[list[Sample], float]:
    """The samples with the largest gradients, and the median norm, over all ranks."""
    largest = norms.argsort(descending=True, stable=True)[:_SHOWN_SAMPLES].tolist()
    own = [Sample(subject.preview(i), float(norms[i]), float(losses[i])) for i in largest]
    answers = ranks.gather(subject.objective.group, (own, norms.tolist()))
    samples = sorted((s for shown, _ in answers for s in shown), key=lambda s: -s.gradient_norm)
    return samples[:_SHOWN_SAMPLES], median_low(norm for _, part in answers for norm in part)
