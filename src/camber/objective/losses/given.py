"""A loss that `forward` returns itself, so that there is no output to split at."""

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.objective.losses.base import BatchLoss, Column, folded_owner
from camber.objective.precision import widened


def refuse_curvature() -> NoReturn:
    raise CamberError(
        "With loss=None there is no output at which to split the GGN. Pass the loss as `loss` and "
        "have `forward` return (output, target), or use the Hessian."
    )


class GivenLoss(BatchLoss):
    """One value per sample, or a scalar. `weigh` must be called before it is used."""

    def __init__(self, value: Tensor, samples: int, hint: float | None) -> None:
        if not isinstance(value, Tensor) or value.shape not in ((), (samples,)):
            found = (
                f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise CamberError(
                f"With loss=None, `forward` must return a scalar or {samples} values, one for each "
                f"sample, not {found}."
            )
        self.output, self.samples, self.hint = value, samples, hint
        self.owner = folded_owner(value, samples)

    def weigh(self, reduction: str, weight: float) -> None:
        self.reduction, self.weight, self.terms = reduction, weight, weight
        self._factor = weight if reduction == "mean" and self.output.ndim == 0 else 1
        value = widened(self.output).sum()
        self.total = value * self._factor if weight else value.new_zeros(())

    def gradient(self) -> Tensor:
        return torch.full_like(self.output, self._factor)

    def sample_totals(self) -> Tensor:
        return self.sum_by_sample(widened(self.output.detach()))

    def owners(self) -> Tensor:
        if self.owner is None:
            raise CamberError(
                "`forward` returns a scalar loss, so nothing can be computed per sample. Return "
                "one value for each sample, or pass the loss as `loss`."
            )
        return self.owner

    def hessian_times(self, tangent: Tensor) -> Tensor:
        refuse_curvature()

    def roots(self) -> Iterator[Column]:
        refuse_curvature()

    def root_count(self) -> int:
        refuse_curvature()

    def draws(self, count: int, generator: torch.Generator) -> Iterator[Column]:
        refuse_curvature()

    def sum_by_term(self, entries: Tensor) -> Tensor:
        self.owners()
        return entries
