"""Newton steps by conjugate gradients."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from camber import hbp
from camber.base.errors import InvalidArgument, require_choice, require_count
from camber.curvature.gauss_newton import GGN
from camber.hbp.operators import Options
from camber.linalg.algorithms.conjugate_gradients import conjugate_gradients
from camber.linalg.operator import Operator
from camber.optim.adaptive_damping import damped_update
from camber.optim.optimizer import AdaptiveOptimizer, require_range
from camber.optim.step import Step, Tensors

_BLOCK_DEFAULTS = {"residual": "zero", "average_input": None, "average_params": None, "split": 1}


class NewtonCG(AdaptiveOptimizer):
    """θ ← θ − lr · (Q + damping · I)⁻¹g, solved by conjugate gradients from zero.

    Q is the whole GGN (Martens 2010), or the blocks of Hessian backpropagation (Dangel, Harmeling
    and Hennig 2020), each a system of its own. A system that meets negative curvature stops with
    the iterate before it, or with the gradient if there is none yet, so the solution never points
    uphill. A system with a zero gradient gives zero. An objective's penalty does not enter Q.

    Args:
        params: Parameters or groups of them.
        lr: The learning rate.
        damping: Added to the diagonal of Q.
        adaptive: Add more damping while a step would raise the loss, as `GaussNewton` does. It
            costs a forward pass in each step.
        curvature: `"ggn"` or `"hbp"`.
        residual: For `"hbp"`, as in `camber.hbp.curvature`. The default gives the GGN's blocks.
        average_input: The same.
        average_params: The same.
        split: The same: the most sub-blocks of one parameter.
        tol: A system stops once its residual is within max(tol · ‖g‖, atol).
        atol: See `tol`.
        max_iter: The most products in one step. Stopping there is normal and does not warn.
        momentum: As in `torch.optim.SGD`, on the solutions.
        weight_decay: λ adds λθ to the gradient and λ to the curvature.
    """

    _options_of_old_states: ClassVar[dict[str, Any]] = {"adaptive": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        damping: float = 0.02,
        *,
        adaptive: bool = True,
        curvature: Literal["ggn", "hbp"] = "ggn",
        residual: Literal["exact", "zero", "clip", "abs"] = "zero",
        average_input: Literal["outer", "mean"] | None = None,
        average_params: Literal["outer", "mean"] | None = None,
        split: int = 1,
        tol: float = 0.1,
        atol: float = 0.0,
        max_iter: int = 50,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr, "damping": damping, "curvature": curvature, "residual": residual,
            "average_input": average_input, "average_params": average_params, "split": split,
            "tol": tol, "atol": atol, "max_iter": max_iter, "momentum": momentum,
            "weight_decay": weight_decay, "adaptive": adaptive,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        require_choice("curvature", options["curvature"], ("ggn", "hbp"))
        require_range("tol", options["tol"], below=1)
        require_range("atol", options["atol"])
        require_count("max_iter", options["max_iter"])
        Options(**_block_options(options))  # Its constructor checks them.
        if options["curvature"] == "ggn" and _block_options(options) != _BLOCK_DEFAULTS:
            raise InvalidArgument(
                f'{", ".join(_BLOCK_DEFAULTS)} describe blocks. Pass curvature="hbp" with them.'
            )

    def _update(self, step: Step) -> Tensors:
        (gradient,), layout, options = step.evaluate(), step.objective.layout, step.options
        Q, runs = _curvature(step)
        flat = layout.flatten(gradient)

        def solve(shift: Tensor) -> Tensor:
            return conjugate_gradients(
                lambda v: torch.addcmul(Q @ v, shift, v),
                flat,
                tol=options["tol"],
                atol=options["atol"],
                max_steps=options["max_iter"],
                runs=runs,
            ).x

        return damped_update(step, gradient, solve)


def _block_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _BLOCK_DEFAULTS}


def _curvature(step: Step) -> tuple[Operator, list[int] | None]:
    """Q, and the sizes of its blocks if it has any."""
    if step.options["curvature"] == "ggn":
        return GGN(step.curvature), None
    blocks = hbp.curvature(step.curvature, **_block_options(step.options))
    return blocks, blocks.runs
