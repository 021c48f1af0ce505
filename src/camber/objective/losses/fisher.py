"""A loss whose GGN is the Fisher information of the model's predictive distribution."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, distributions as D, nn

from camber.autograd.tensors import widened
from camber.base.errors import CamberError, InvalidArgument, require_choice
from camber.objective import batches
from camber.objective.distributions import Parametrized
from camber.objective.losses.base import BatchLoss, folded_owner
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.softmax import CrossEntropy


class FisherLoss(nn.Module):
    """The mean over samples of KL(p held fixed ‖ p), where p is the model's distribution.

    Its value and its gradient are zero. Its `GGN`, `Hessian`, `DiagGGN` and Kronecker factors are
    those of the true Fisher information (Martens 2020). It needs no target. The tensors that
    define p count as the model's output, so they may read parameters, as a policy's scale does.

    Args:
        distribution: Makes the output into a `torch.distributions` object, unless it is one.
        reduction: `"mean"` or `"sum"` over the samples. A sample's actions or positions are summed.
    """

    def __init__(
        self,
        distribution: Callable[[Any], D.Distribution] | None = None,
        *,
        reduction: Literal["mean", "sum"] = "mean",
    ) -> None:
        super().__init__()
        require_choice("reduction", reduction, ("mean", "sum"))
        if distribution is not None and not callable(distribution):
            raise InvalidArgument(
                f"distribution must be a function of the output, not {type(distribution).__name__}."
            )
        self.distribution, self.reduction = distribution, reduction

    def forward(self, output: Any, target: Any = None) -> Tensor:
        parts = self.taken_apart(output)
        first = next(iter(parts.arguments.values()))
        return divergence(parts) / (len(first) if self.reduction == "mean" and first.ndim else 1)

    def taken_apart(self, output: Any) -> Parametrized:
        """The distribution for an output of the model."""
        found = output if self.distribution is None else self.distribution(output)
        if not isinstance(found, D.Distribution):
            raise CamberError(
                f"FisherLoss needs a distribution, and got a {type(found).__name__}. Say how to "
                "make one, as in FisherLoss(lambda logits: Categorical(logits=logits))."
            )
        return Parametrized.of(found)

    def of_batch(self, parts: Parametrized, samples: int, parameters: list[Tensor]) -> BatchLoss:
        if parts.family in (D.Categorical, D.OneHotCategorical):
            loss: BatchLoss = _categorical(parts.arguments["logits"], samples)
        else:
            count = samples if self.reduction == "mean" else 1

            def evaluate(parts: Parametrized, target: None) -> tuple[Tensor, None]:
                return divergence(parts) / count, None

            value = evaluate(parts, None)[0]
            loss = _Divergence(evaluate, (parts, None), samples, value, None, parameters)
        loss.weigh(self.reduction, samples)
        return loss


def divergence(parts: Parametrized) -> Tensor:
    """The summed KL(p held fixed ‖ p), or a function that equals it to second order."""
    parts = batches.map_tensors(widened, parts)
    fixed, free = batches.detached(parts).base(), parts.base()
    return _QUADRATIC.get(parts.family, D.kl_divergence)(fixed, free).sum()


def _laplace(p: D.Laplace, q: D.Laplace) -> Tensor:
    """PyTorch's formula holds |μ − μ'|, whose second derivative autograd takes to be zero."""
    return ((q.loc - p.loc).square() + (q.scale - p.scale).square()) / (2 * p.scale.square())


def _student(p: D.StudentT, q: D.StudentT) -> Tensor:
    """From its Fisher information (Lange, Little and Taylor 1989). The KL has no closed form."""
    df, shift, stretch = p.df, (q.loc - p.loc) / p.scale, (q.scale - p.scale) / p.scale
    step, both = q.df - df, (df + 1) * (df + 3)
    tails = ((df / 2).polygamma(1) - ((df + 1) / 2).polygamma(1)) / 4 - (df + 5) / (2 * df * both)
    spread = ((df + 1) * shift.square() + 2 * df * stretch.square()) / (df + 3)
    return (spread - 4 * stretch * step / both + tails * step.square()) / 2


_QUADRATIC: dict[type, Callable[[Any, Any], Tensor]] = {D.Laplace: _laplace, D.StudentT: _student}


def _categorical(logits: Tensor, samples: int) -> BatchLoss:
    """The cross-entropy with p as the target, whose closed forms serve any number of classes."""
    rows = logits.reshape(-1, logits.shape[-1])
    rows = rows.clamp(min=torch.finfo(rows.dtype).min / 2)  # A masked action would give 0 · ∞.
    loss = CrossEntropy(rows, widened(rows.detach()).softmax(1))
    loss.total, loss.values = loss.total - loss.total.detach(), torch.zeros_like(loss.values)
    loss.samples, loss.owner = samples, folded_owner(rows, samples)
    return loss


class _Divergence(GeneralLoss):
    coupling = None  # Each sample's term reads that sample's rows alone.

    def sample_totals(self) -> Tensor:
        return self.sum_by_sample(torch.zeros_like(self.leaf))

    def _without_noise(self, values: Tensor, largest: Tensor) -> Tensor:
        return values.clamp(min=0)
