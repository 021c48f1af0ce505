"""Newton steps on a diagonal of the curvature."""

from collections.abc import Mapping
from typing import Any, Literal

from torch.optim.optimizer import ParamsT

from camber.base.errors import require_choice
from camber.optim.diagonals import CURVATURES, check_accumulation, curvature_divisor, divided
from camber.optim.momentum import heavy_ball
from camber.optim.optimizer import Optimizer
from camber.optim.step import Step, Tensors


class DiagNewton(Optimizer):
    """θ ← θ − lr · g / (|d| + damping), with d a curvature diagonal (Becker and LeCun 1988).

    Args:
        params: Parameters or groups of them.
        lr: The learning rate.
        damping: Added to the diagonal.
        curvature: The diagonal: `"ggn_mc"` (the GGN's, from one Monte-Carlo sample), `"ggn"`
            (exact) or `"hessian"` (exact).
        accumulate: What stands in for d. With v the last such value: `"none"` is d, `"max"` is
            max(v, d), `"sum"` is v + d, `"ams_no_max"` is βv + (1 − β)d, `"ams"` is the larger of
            that and v, and `"mean"` is the mean of the last `window` diagonals.
        beta: The β of `accumulate`.
        window: The steps in the sliding mean. It keeps that many diagonals.
        momentum: As in `torch.optim.SGD`, on the preconditioned gradient.
        weight_decay: λ adds λθ to the gradient and λ to the curvature.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        damping: float = 0.1,
        *,
        curvature: Literal["ggn_mc", "ggn", "hessian"] = "ggn_mc",
        accumulate: Literal["none", "max", "sum", "ams", "ams_no_max", "mean"] = "none",
        beta: float = 0.99,
        window: int = 10,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr, "damping": damping, "curvature": curvature, "accumulate": accumulate,
            "beta": beta, "window": window, "momentum": momentum, "weight_decay": weight_decay,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        require_choice("curvature", options["curvature"], CURVATURES)
        check_accumulation(options)

    def _update(self, step: Step) -> Tensors:
        gradient, diagonal = step.evaluate(CURVATURES[step.options["curvature"]])
        update = {}
        for name, slot in step.slots.items():
            direction = divided(slot, gradient[name], curvature_divisor(slot, diagonal[name]))
            update[name] = slot.options["lr"] * heavy_ball(slot, direction)
        return update
