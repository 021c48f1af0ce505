"""The preconditioned stochastic line search."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.optim.optimizer import ParamsT

from camber.base.errors import CamberError, InvalidArgument, require_choice
from camber.optim import diagonals, step_rules
from camber.optim.diagonals import CURVATURES, GRADIENT_SCALINGS, divided
from camber.optim.momentum import average, heavy_ball, nesterov
from camber.optim.optimizer import Optimizer, require_positive
from camber.optim.step import SHARED, Step, Tensors, inner, require_finite
from camber.optim.step_rules import Line, Rule

_MOMENTUM_ON_STEPS = {"heavy_ball": heavy_ball, "nesterov": nesterov}


class LineSearch(Optimizer):
    """θ ← θ − lr · ηPg, with P diagonal and η chosen on each batch (Vaswani et al. 2020).

    Args:
        params: Parameters or groups of them.
        lr: A factor on the step once η is chosen, so that the search cannot undo a schedule.
        preconditioner: `"adagrad"`, `"rmsprop"`, `"adam"` or `"amsgrad"` give P = 1/(√v̂ + damping),
            with that method's v̂. `"ggn_mc"`, `"ggn"` or `"hessian"` give the P of `DiagNewton`.
        rule: `Armijo(...)`, `Polyak(...)` or `Fixed(...)`, or its name in lower case.
        damping: Default: 1e-8 for a preconditioner from gradients, 1e-3 for one from curvature.
        accumulate: As in `DiagNewton`, for a preconditioner from curvature.
        beta: The decay of moving averages in P.
        window: As in `DiagNewton`.
        momentum: It enters the step, and never a trial. Default: 0.8 with `Armijo`, else 0.
        momentum_type: `"heavy_ball"` and `"nesterov"` act on the steps ηPg. `"average"` replaces
            g by its moving average, as Adam does.
        max_grad_norm: Scale the gradient down to this norm before any other use.
        weight_decay: λ adds λ/2 · ‖θ‖² to the loss that the rule sees, and its derivatives to the
            gradient and the curvature.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        preconditioner: Literal[
            "adagrad", "rmsprop", "adam", "amsgrad", "ggn_mc", "ggn", "hessian"
        ] = "amsgrad",
        rule: Rule | Literal["armijo", "polyak", "fixed"] = "armijo",
        damping: float | None = None,
        accumulate: Literal["none", "max", "sum", "ams", "ams_no_max", "mean"] = "none",
        beta: float = 0.99,
        window: int = 10,
        momentum: float | None = None,
        momentum_type: Literal["heavy_ball", "nesterov", "average"] = "nesterov",
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        if damping is None:
            damping = 1e-8 if preconditioner in GRADIENT_SCALINGS else 1e-3
        plain_rule = step_rules.to_plain(rule)
        if momentum is None:
            momentum = 0.8 if plain_rule["name"] == "armijo" else 0.0
        defaults = {
            "lr": lr, "preconditioner": preconditioner, "rule": plain_rule,
            "damping": damping, "accumulate": accumulate, "beta": beta, "window": window,
            "momentum": momentum, "momentum_type": momentum_type, "max_grad_norm": max_grad_norm,
            "weight_decay": weight_decay,
        }  # fmt: skip
        super().__init__(params, defaults)

    @property
    def step_size(self) -> float | None:
        """The η that was last taken; `None` before there is one."""
        return self._reported("step_size", None)

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last gradient, before clipping; `None` before the first step."""
        return self._reported("grad_norm", None)

    @property
    def forwards(self) -> int:
        """The evaluations of the loss so far: one for each step and one for each trial."""
        return self.backwards + self._reported("trials", 0)

    @property
    def backwards(self) -> int:
        """The evaluations of the gradient so far. A curvature diagonal counts as part of one."""
        return self._reported("step", 0)

    def _reported(self, name: str, default: Any) -> Any:
        return self.state.get(SHARED, {}).get(name, default)  # type: ignore[call-overload]

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        kind = options["preconditioner"]
        require_choice("preconditioner", kind, (*GRADIENT_SCALINGS, *CURVATURES))
        require_choice("momentum_type", options["momentum_type"], ("average", *_MOMENTUM_ON_STEPS))
        require_positive("max_grad_norm", options["max_grad_norm"], optional=True)
        diagonals.check_accumulation(options)
        if kind in GRADIENT_SCALINGS and options["accumulate"] != "none":
            raise InvalidArgument(
                f"{kind!r} accumulates in its own way. `accumulate` is for the preconditioners "
                f"{list(CURVATURES)}."
            )

    def _update(self, step: Step) -> Tensors:
        gradient, divisors = _gradient_and_divisors(step)
        direction = {n: divided(slot, gradient[n], divisors[n]) for n, slot in step.slots.items()}
        size = _step_size(step, gradient, direction)
        kind, update = step.options["momentum_type"], {}
        for name, slot in step.slots.items():
            if size is None:
                change = torch.zeros_like(direction[name])
            elif kind == "average":
                change = size * divided(slot, average(slot, gradient[name]), divisors[name])
            else:
                change = _MOMENTUM_ON_STEPS[kind](slot, size * direction[name])
            update[name] = slot.options["lr"] * change
        return update


def _gradient_and_divisors(step: Step) -> tuple[Tensors, Tensors]:
    """The clipped gradient, and the diagonal of P⁻¹."""
    kind, limit = step.options["preconditioner"], step.options["max_grad_norm"]
    gradient, *curvature = step.evaluate(*([CURVATURES[kind]] if kind in CURVATURES else []))
    norm = step.shared["grad_norm"] = math.sqrt(inner(gradient, gradient))
    if not math.isfinite(norm):
        raise CamberError("The gradient's norm overflows, so no step was taken. Scale the loss.")
    if limit is not None and norm > limit:
        gradient = {name: tensor * (limit / norm) for name, tensor in gradient.items()}
    return gradient, {
        name: diagonals.curvature_divisor(slot, curvature[0][name])
        if curvature
        else diagonals.gradient_divisor(slot, kind, gradient[name])
        for name, slot in step.slots.items()
    }


def _step_size(step: Step, gradient: Tensors, direction: Tensors) -> float | None:
    require_finite(direction.items())
    rule = step.options["rule"]
    ray = gradient if rule.get("norm") == "lipschitz" else direction

    def value_at(size: float) -> float:
        step.shared["trials"] = step.shared.get("trials", 0) + 1
        return step.value_at(ray, size)

    value = float(step.loss) + step.decay_term()
    rounding = 4 * torch.finfo(step.loss.dtype).eps * abs(value)
    previous = step.shared.get("step_size")
    line = Line(value, inner(gradient, ray), value_at, rounding, previous, step.index)
    size = step_rules.from_plain(rule).choose(line)
    if size is not None:
        step.shared["step_size"] = size
    return size
