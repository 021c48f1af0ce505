"""A loss that `forward` returns itself, with no known loss at its end to split it at."""

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from camber.autograd.tensors import widened
from camber.base.errors import CamberError
from camber.objective.losses.base import BatchLoss, SignedCotangent, folded_owner


def refuse_curvature() -> NoReturn:
    raise CamberError(
        "There is no output at which to split the GGN. With loss=None, the loss must be a linear "
        "combination of cross-entropies and regression losses from torch.nn, and no loss may "
        "itself differentiate the model. Have `forward` return (output, target), with any "
        "derivative in the output, and pass the loss as `loss`. Or use the Hessian."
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
        self.output = self.value = value
        self.samples, self.hint = samples, hint
        self.owner = folded_owner(value, samples)

    def weigh(self, reduction: str, weight: float) -> None:
        super().weigh(reduction, weight)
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
                "The loss is a scalar with no output before it, as it is no linear combination of "
                "cross-entropies and regression losses from torch.nn. So nothing can be computed "
                "per sample. Have `forward` return one value for each sample, or an output "
                "for `loss`."
            )
        return self.owner

    def hessian_times(self, tangent: Tensor) -> Tensor:
        refuse_curvature()

    def sqrt_hessian(self) -> Iterator[SignedCotangent]:
        refuse_curvature()

    def column_count(self) -> int:
        refuse_curvature()

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        refuse_curvature()

    def sum_by_term(self, entries: Tensor) -> Tensor:
        self.owners()
        return entries
