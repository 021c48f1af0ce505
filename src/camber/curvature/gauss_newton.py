"""Matrices of the form Jᵀ M J, where J is the Jacobian of the output."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from camber.autograd.second_order import Tensors
from camber.base.errors import require_choice, require_count
from camber.curvature.dense import summed_ggn
from camber.curvature.differentiable import DifferentiableGGN
from camber.curvature.jacobian import Linearization
from camber.curvature.operator import CurvatureOperator, Product
from camber.linalg.operator import Operator
from camber.objective.losses.base import BatchLoss
from camber.objective.objective import Objective
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts

Middle = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The output, and the product of M with a tensor like it."""


def _prepare(
    middle_of: Callable[[MicroBatch], Middle], micro_batch: MicroBatch, checks: DerivativeChecks
) -> Product:
    output, middle = middle_of(micro_batch)
    jacobian = Linearization(output, micro_batch.cuts, checks)

    def product(vector: Tensors, wanted: Tensors) -> list[Tensor | None]:
        return jacobian.transposed_times(middle(jacobian.times(vector)), wanted)

    return product


def _outer_by_sample(loss: BatchLoss, column: Tensor, tangent: Tensor) -> Tensor:
    return column * loss.spread(loss.sum_by_sample(column * tangent))


def _outer_by_term(loss: BatchLoss, column: Tensor, tangent: Tensor) -> Tensor:
    return column * loss.sum_by_term(column * tangent)


def _exact(micro_batch: MicroBatch) -> Middle:
    return (micro_batch.head or micro_batch.loss).joint_hessian()


def _sampled(count: int, micro_batch: MicroBatch) -> Middle:
    loss, generator = micro_batch.loss, micro_batch.generator()
    start, outer = generator.get_state(), _outer_by_term if loss.owner is None else _outer_by_sample

    def middle(tangent: Tensor) -> Tensor:
        total = torch.zeros_like(tangent, dtype=torch.promote_types(tangent.dtype, torch.float32))
        # The columns are drawn again for each product, which saves holding them.
        for sign, column in loss.sampled_sqrt_hessian(count, generator.set_state(start)):
            total.add_(outer(loss, column, tangent), alpha=sign)
        return total

    return loss.output, middle


class GGN(CurvatureOperator):
    """The generalised Gauss-Newton matrix Jᵀ(∇²loss)J, split at the output (Schraudolph 2002).

    Whatever else the loss reads, such as a learned variance, counts as an output too. A last
    log-softmax before `NLLLoss`, or a last sigmoid before `BCELoss`, counts as part of the loss. A
    loss that is not convex in the output gives an indefinite matrix.

    Args:
        samples: An integer gives an unbiased estimate of this matrix, from that many Monte-Carlo
            samples of ∇²loss for each data point. The objective's `seed` fixes them.
    """

    def __init__(self, objective: Objective, samples: int | None = None) -> None:
        require_count("samples", samples, optional=True)
        middle = _exact if samples is None else partial(_sampled, samples)
        super().__init__(objective, partial(_prepare, middle), ordered=samples is not None)
        self._is_exact = samples is None

    def _with_graph(self) -> Operator:
        return DifferentiableGGN(self) if self._is_exact else super()._with_graph()

    def _dense(self) -> Tensor | None:
        if not self._is_exact or self.row_layout != self.column_layout:
            return None
        self @ self._graphs.passes.plan.like.new_zeros(self.shape[1])  # This checks and counts.
        summed = summed_ggn(self._graphs.passes, self.row_layout)
        scale = self._fixed_scale or self._scale(self._graphs.counts)
        return None if summed is None else summed.mul_(scale)


def _empirical(per: str, coupled: str, micro_batch: MicroBatch) -> Middle:
    loss = micro_batch.loss
    if per == "sample":
        micro_batch.require_separate_samples(coupled)
    loss.require_no_bypass()
    return loss.output, partial(
        _outer_by_sample if per == "sample" else _outer_by_term, loss, loss.gradient()
    )


class EmpiricalFisher(CurvatureOperator):
    """The objective's reduction (mean or sum) of gₙgₙᵀ, with no further factor for any loss.

    Args:
        per: With `"term"`, each term of the loss (a token, a pixel) counts as a sample, which
            matches the GGN's scale on sequences.
    """

    def __init__(self, objective: Objective, per: Literal["sample", "term"] = "sample") -> None:
        require_choice("per", per, ("sample", "term"))
        self._per, middle = per, partial(_empirical, per, getattr(objective, "coupled", "refuse"))
        super().__init__(objective, partial(_prepare, middle), per_sample=per == "sample")

    def _scale(self, counts: Counts) -> float:
        return counts.scale * (counts.sample_scale if self._per == "sample" else counts.term_scale)
