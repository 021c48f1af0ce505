"""The likelihood of an output that is a `torch.distributions` object."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, transform_to

from camber.autograd.second_order import recording_gradients
from camber.autograd.tensors import agree, noise_like, rounding, widened
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.laplace.pytorch.reading import refuse_loss
from camber.objective import batches
from camber.objective.distributions import Parametrized
from camber.objective.forward import run_forward
from camber.objective.losses.fisher import FisherLoss
from camber.objective.losses.general import GeneralLoss
from camber.objective.objective import Objective, variant
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Sums

_DRAWS = 64


class NoTargets(CamberError):
    """The data holds inputs alone."""


def with_fisher_loss(objective: Objective) -> Objective:
    """The objective whose GGN is the Fisher information of all the data."""
    make = objective.loss.distribution if isinstance(objective.loss, FisherLoss) else None
    return variant(objective, loss=FisherLoss(make, reduction="sum"), reduction=None, weight=None)


def _summed_loss(distribution: Distribution, target: Any) -> Tensor:
    if target is None:
        raise NoTargets("The data has no targets. Give batches of (x, y).")
    densities = distribution.log_prob(target)
    if densities.shape != distribution.batch_shape:
        raise CamberError(
            f"Targets of shape {tuple(target.shape)} do not fit a distribution of shape "
            f"{tuple(distribution.batch_shape + distribution.event_shape)}."
        )
    return -widened(densities).sum()


def summed_loss(objective: Objective, visit: Callable[..., None] | None = None) -> float:
    """The negative log-likelihood of all the data.

    Args:
        visit: Gets each micro-batch's distribution, its targets and its number of samples.
    """

    def forward(model: nn.Module, batch: Any) -> tuple[Distribution, Any]:
        parts, target = run_forward(model, objective.loss, objective.forward, batch)
        return parts.build(), target

    scored, is_users = objective, not isinstance(objective.loss, FisherLoss)
    if not is_users:
        scored = variant(
            objective, forward=forward, loss=_summed_loss, reduction="sum", weight=None
        )

    def work(data: Iterable[MicroBatch]) -> Sums:
        total = torch.zeros((), dtype=torch.float64, device="cpu")
        for micro_batch in data:
            loss = micro_batch.loss
            if not isinstance(loss, GeneralLoss):
                refuse_loss("camber does not recognise this one")
            parts, target = loss.arguments_at(loss.leaf)
            value = _summed_loss(parts.build(), target)
            if is_users and not _is_multiple(loss.gradient(), gradients([value], [loss.leaf])[0]):
                refuse_loss("this one is no multiple of -distribution.log_prob(target).sum()")
            total += value.detach().cpu()
            if visit:
                visit(*batches.detached((parts, target)), micro_batch.samples)
        return {"total": total}

    with recording_gradients():
        return float(Passes(scored, Plan.of(scored, "Laplace", ordered=True)).run(work)[0]["total"])


def _is_multiple(first: Tensor, second: Tensor) -> bool:
    units = (x / x.abs().max().clamp(min=torch.finfo(x.dtype).tiny) for x in (first, second))
    return agree(next(units), next(units), rounding(first.dtype))


def split(parts: Parametrized, samples: int, values: Tensor) -> dict[str, Tensor]:
    """Values that lie side by side, shaped as the tensors of a distribution of so many samples."""
    sizes = [x.numel() // samples for x in parts.arguments.values()]
    if len(sizes) == 1:
        return dict.fromkeys(parts.arguments, values)
    if values.shape[1:] != (sum(sizes),):
        raise CamberError(f"Expected shape (N, {sum(sizes)}), not {tuple(values.shape)}.")
    pairs = zip(parts.arguments.items(), values.split(sizes, 1), strict=True)
    return {name: own.reshape(-1, *like.shape[1:]) for (name, like), own in pairs}


def predictive_loss(parts: Parametrized, target: Any, variances: dict[str, Tensor]) -> Tensor:
    """The summed log loss, from fixed draws of the distribution's tensors.

    Each is linearised where it is unconstrained, as a scale is in its logarithm.
    """
    generator, drawn = torch.Generator().manual_seed(0), {}
    for name, value in parts.arguments.items():
        drawn[name] = value = widened(value).expand(_DRAWS, *value.shape).contiguous()
        if not (constraint := parts.family.arg_constraints[name]).is_discrete:  # type: ignore[attr-defined]
            half = noise_like(value[: _DRAWS // 2], generator) * variances[name].sqrt()
            link = transform_to(constraint)
            free, step = torch.func.jvp(link.inv, (value,), (torch.cat([half, -half]),))[:2]
            drawn[name] = link(free + step)
    densities = replace(parts, arguments=drawn).build().log_prob(target)
    return -(densities.logsumexp(0) - math.log(_DRAWS)).sum()
