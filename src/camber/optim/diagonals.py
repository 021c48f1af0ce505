"""Diagonal preconditioners: from curvature, or from past gradients.

Each step's diagonal d updates a stored diagonal v. The damping is no part of v.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import require_choice, require_count
from camber.base.quantities import DiagGGN, DiagHessian
from camber.optim.optimizer import require_range
from camber.optim.step import Slot

CURVATURES = {"ggn_mc": DiagGGN(samples=1), "ggn": DiagGGN(), "hessian": DiagHessian()}


def _moving(v: Tensor, d: Tensor, beta: float) -> Tensor:
    return torch.lerp(v, d, 1 - beta)


_RECURSIONS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "max": lambda v, d, beta: torch.maximum(v, d),
    "sum": lambda v, d, beta: v + d,
    "ams": lambda v, d, beta: torch.maximum(v, _moving(v, d, beta)),
    "ams_no_max": _moving,
}

ACCUMULATIONS = ("none", *_RECURSIONS, "mean")
GRADIENT_SCALINGS = ("adagrad", "rmsprop", "adam", "amsgrad")


def accumulated_curvature(slot: Slot, diagonal: Tensor) -> Tensor:
    """v after this step's curvature diagonal. It starts as the first one."""
    kind, state = slot.options["accumulate"], slot.state
    if kind == "none":
        return diagonal
    if kind == "mean":
        # It is summed anew, as a running sum would keep the rounding errors of dropped entries.
        recent = state["recent"] = [*state.get("recent", ()), diagonal][-slot.options["window"] :]
        return sum(recent[1:], recent[0]) / len(recent)
    if "diagonal" in state:
        diagonal = _RECURSIONS[kind](state["diagonal"], diagonal, slot.options["beta"])
    state["diagonal"] = diagonal
    return diagonal


def accumulated_squares(slot: Slot, kind: str, gradient: Tensor) -> Tensor:
    """The v̂ of AdaGrad, RMSProp, Adam or AMSGrad after this gradient. It starts from zero."""
    state, beta, square = slot.state, slot.options["beta"], gradient.square()
    before = state["squares"] if "squares" in state else torch.zeros_like(square)
    v = state["squares"] = before + square if kind == "adagrad" else _moving(before, square, beta)
    if kind in ("adagrad", "rmsprop"):
        return v
    if kind == "amsgrad":
        v = state["largest_squares"] = torch.maximum(v, state.get("largest_squares", v))
    state["step"] = state.get("step", 0) + 1
    return v / (1 - beta ** state["step"])


def check_accumulation(options: Mapping[str, Any]) -> None:
    require_choice("accumulate", options["accumulate"], ACCUMULATIONS)
    require_range("beta", options["beta"], below=1)
    require_count("window", options["window"])


def curvature_divisor(slot: Slot, diagonal: Tensor) -> Tensor:
    """v + weight decay + damping. v accumulates absolute values, so no step points uphill."""
    shift = slot.options["weight_decay"] + slot.options["damping"]
    return accumulated_curvature(slot, diagonal.abs()) + shift


def gradient_divisor(slot: Slot, kind: str, gradient: Tensor) -> Tensor:
    """√v̂ + damping."""
    return accumulated_squares(slot, kind, gradient).sqrt().add_(slot.options["damping"])


def divided(slot: Slot, gradient: Tensor, divisor: Tensor) -> Tensor:
    """The quotient. Without damping, an entry that has no gradient and no curvature stays."""
    quotient = gradient / divisor
    return quotient if slot.options["damping"] else torch.where(gradient == 0, 0, quotient)
