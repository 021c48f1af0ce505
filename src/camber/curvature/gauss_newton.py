"""Matrices of the form Jᵀ M J, where J is the Jacobian of the output."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from camber.base.errors import require_choice, require_count
from camber.curvature.jacobian import Linearization
from camber.curvature.operator import CurvatureOperator, Product
from camber.objective.evaluation import Piece
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.given import refuse_curvature
from camber.objective.objective import Objective
from camber.objective.ranks import Tally
from camber.objective.second_order import Tensors
from camber.objective.sweep import Sweep

Middle = Callable[[Tensor], Tensor]


def _prepare(middle_of: Callable[[Piece], Middle], sweep: Sweep, piece: Piece) -> Product:
    if sweep.per_sample:
        sweep.require_samples(piece)
    middle = middle_of(piece)
    sweep.check_derivatives(piece, second=False)
    jacobian = Linearization(piece.loss.output, sweep.parameters)

    def product(vector: Tensors, wanted: Tensors) -> list[Tensor | None]:
        return jacobian.transposed_times(middle(jacobian.times(vector)), wanted)

    return product


def _exact(piece: Piece) -> Middle:
    return piece.loss.hessian_times


def _outer_by_sample(loss: BatchLoss, column: Tensor, tangent: Tensor) -> Tensor:
    return column * loss.spread(loss.sum_by_sample(column * tangent))


def _sampled(count: int, piece: Piece) -> Middle:
    loss, generator = piece.loss, piece.generator()
    start = generator.get_state()

    def middle(tangent: Tensor) -> Tensor:
        total = torch.zeros_like(tangent, dtype=torch.promote_types(tangent.dtype, torch.float32))
        for sign, column in loss.draws(count, generator.set_state(start)):  # drawn again, not held
            if loss.owner is None:
                total.add_(column * loss.sum_by_term(column * tangent), alpha=sign)
            else:
                total.add_(_outer_by_sample(loss, column, tangent), alpha=sign)
        return total

    return middle


class GGN(CurvatureOperator):
    """The generalised Gauss-Newton matrix Jᵀ(∇²loss)J, split at the output (Schraudolph 2002).

    A last log-softmax before `NLLLoss`, or a last sigmoid before `BCELoss`, counts as part of the
    loss. A loss that is not convex in the output gives an indefinite matrix.

    Args:
        samples: An integer gives the Monte-Carlo Fisher from that many draws per sample, which
            the objective's `seed` fixes.
    """

    def __init__(self, objective: Objective, samples: int | None = None) -> None:
        require_count("samples", samples, optional=True)
        sweep = Sweep(objective, "GGN", twice=True)
        if objective.loss is None:
            refuse_curvature()
        sweep.needs_order = samples is not None
        middle = _exact if samples is None else partial(_sampled, samples)
        super().__init__(sweep, partial(_prepare, middle))


def _empirical(per: str, piece: Piece) -> Middle:
    loss = piece.loss
    loss.require_no_bypass()
    gradient = loss.gradient()
    if per == "sample":
        return partial(_outer_by_sample, loss, gradient)
    return lambda tangent: gradient * loss.sum_by_term(gradient * tangent)


class EmpiricalFisher(CurvatureOperator):
    """The objective's reduction (mean or sum) of gₙgₙᵀ, with no further factor for any loss.

    Args:
        per: With `"term"`, each term of the loss (a token, a pixel) counts as a sample, which
            matches the GGN's scale on sequences.
    """

    def __init__(self, objective: Objective, per: Literal["sample", "term"] = "sample") -> None:
        require_choice("per", per, ("sample", "term"))
        self._per = per
        sweep = Sweep(objective, "EmpiricalFisher", twice=True, per_sample=per == "sample")
        super().__init__(sweep, partial(_prepare, partial(_empirical, per)))

    def _scale(self, tally: Tally) -> float:
        return tally.scale * (tally.sample_scale if self._per == "sample" else tally.term_scale)
