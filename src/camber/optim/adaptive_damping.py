"""The Levenberg-Marquardt rule, which raises the damping until a step lowers the loss.

The damping is each group's own plus one adaptive term μ. That is updated from the ratio of the
actual to the predicted reduction (Nielsen 1999).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from camber.optim.momentum import heavy_ball
from camber.optim.step import Step, Tensors, inner, require_finite

Solver = Callable[[Tensor], Tensor]
"""Gives x = (Q + diag(shift))⁻¹g for a (P,) shift, or NaN where that matrix is singular."""

_MOST_TRIALS = 10
_FIRST = 1e-3
_LEAST = 1e-15  # From below this, the trials could not raise μ enough for a singular Q.


def damped_update(step: Step, gradient: Tensors, solve: Solver, scale: float = 0.0) -> Tensors:
    """What to subtract from the parameters.

    Args:
        scale: Q's largest diagonal entry, which sets the first μ and the least. Without it, both
            are zero.
    """
    layout, slots, is_adaptive = step.objective.layout, step.slots, step.options["adaptive"]
    floors = {n: s.options["damping"] + s.options["weight_decay"] for n, s in slots.items()}
    floor = layout.flatten({n: torch.full_like(gradient[n], x) for n, x in floors.items()})
    if is_adaptive:
        direction = _accepted(step, gradient, solve, floor, scale)
    else:
        direction = layout.unflatten(solve(floor))
    if direction is None:
        return {name: torch.zeros_like(x) for name, x in gradient.items()}
    return {n: s.options["lr"] * heavy_ball(s, direction[n]) for n, s in slots.items()}


def _accepted(
    step: Step, gradient: Tensors, solve: Solver, floor: Tensor, scale: float
) -> Tensors | None:
    """The first direction whose step lowers the loss, if there is one."""
    layout, growth = step.objective.layout, 2.0
    extra = max(step.shared.get("damping", _FIRST * scale), _LEAST * scale)
    before, flat = float(step.loss) + step.decay_term(), layout.flatten(gradient)
    rounding = 4 * torch.finfo(step.loss.dtype).eps * abs(before)
    require_finite(gradient.items())
    for _ in range(_MOST_TRIALS):
        x = solve(floor + extra)
        direction = layout.unflatten(x)
        change = {n: s.options["lr"] * direction[n] for n, s in step.slots.items()}
        squares, slope = inner(direction, direction), float(flat @ x)
        if not squares or not inner(change, change):
            step.shared["damping"] = extra
            return direction
        if math.isfinite(squares):
            require_finite(change.items())
            # The damped model predicts this for lr · x. It is no more than the undamped one does.
            rate = math.sqrt(inner(change, change) / squares)
            predicted = inner(gradient, change) * max(1 - rate / 2, 0.1)
            actual = before - step.value_at(change, 1.0)
            if actual > 0 or (predicted <= rounding and actual >= -rounding):
                ratio = min(actual / predicted, 1.0) if predicted > rounding else 1.0
                step.shared["damping"] = extra * max(1 / 3, 1 - (2 * ratio - 1) ** 3)
                return direction
            # From zero, μ starts at the curvature along x, which about halves the step.
            extra = max(extra, 0.01 * slope / squares) if extra else slope / squares / growth
        extra, growth = growth * (extra or 1e-3), 2 * growth
    require_finite(direction.items())
    return None
