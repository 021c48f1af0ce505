"""Levenberg-Marquardt steps, solved directly."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from camber.base.quantities import SqrtGGN
from camber.curvature.gauss_newton import GGN
from camber.objective.sums import terms_of
from camber.optim.adaptive_damping import Solver, damped_update
from camber.optim.optimizer import AdaptiveOptimizer
from camber.optim.step import Step, Tensors


class GaussNewton(AdaptiveOptimizer):
    """θ ← θ − lr · (G + μI)⁻¹g, for the GGN G and an adaptive μ (Levenberg 1944; Marquardt 1963).

    It is for small models on least squares, such as a PINN, and takes any convex loss. With M
    outputs in all and P parameters, a step factorises one matrix of the smaller size, in float64.
    An objective's penalty does not enter G.

    Args:
        params: Parameters or groups of them.
        lr: A factor on the step.
        damping: The least damping. The adaptive term is added to it.
        adaptive: Raise the damping until the step lowers the loss, and lower it after a good one.
        momentum: As in `torch.optim.SGD`, on the solutions.
        weight_decay: λ adds λθ to the gradient and λ to the curvature.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        damping: float = 0.0,
        *,
        adaptive: bool = True,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr, "damping": damping, "adaptive": adaptive, "momentum": momentum,
            "weight_decay": weight_decay,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _update(self, step: Step) -> Tensors:
        gradient, matrix, is_root = _evaluate(step)
        flat = step.objective.layout.flatten(gradient)
        if is_root and len(matrix) < len(flat):
            diagonal, solve = matrix.square().sum(0), _in_sample_space(matrix, flat)
        else:
            matrix = matrix.T @ matrix if is_root else matrix
            diagonal, solve = matrix.diagonal(), _in_parameter_space(matrix, flat)
        return damped_update(step, gradient, solve, float(diagonal.max()))


def _evaluate(step: Step) -> tuple[Tensors, Tensor, bool]:
    """The gradient; and either R (M, P), with G = RᵀR, or G itself; and whether it is R."""
    terms, size = [own for _, own in terms_of(step.curvature)], step.objective.layout.size
    samples = sum(own.data.expected_samples() or 0 for own in terms)
    budget = terms[0].budget(next(iter(step.slots.values())).parameter.device)
    # G from R is more accurate, as that product is taken in float64.
    is_large = samples >= size and 8 * samples * size > budget // 16
    if is_large or any(own.group is not None for own in terms):
        return step.evaluate()[0], GGN(step.curvature).to_dense().double(), False
    gradient, roots = step.evaluate(SqrtGGN())
    rows = torch.cat([x.reshape(len(x) * x.shape[1], -1) for x in roots.values()], 1)
    return gradient, rows[rows.any(1)].double(), True


def _solved(matrix: Tensor, vector: Tensor) -> Tensor:
    factor, failure = torch.linalg.cholesky_ex(matrix)
    return torch.where(failure == 0, torch.cholesky_solve(vector[:, None], factor)[:, 0], torch.nan)


def _in_parameter_space(G: Tensor, gradient: Tensor) -> Solver:
    return lambda shift: _solved(G + shift.diag(), gradient.double()).to(gradient)


def _in_sample_space(R: Tensor, gradient: Tensor) -> Solver:
    """By the Woodbury identity: (RᵀR + D)⁻¹ = D⁻¹ − D⁻¹Rᵀ(I + RD⁻¹Rᵀ)⁻¹RD⁻¹."""
    gram, g = R @ R.T, gradient.double()

    def solve(shift: Tensor) -> Tensor:
        shift = shift.double()
        is_uniform = bool((shift == shift[0]).all())  # All trials then share the Gram matrix.
        inner = gram / shift[0] if is_uniform else (R / shift) @ R.T
        inner.diagonal().add_(1)
        return ((g - _solved(inner, R @ (g / shift)) @ R) / shift).to(gradient)

    return solve
