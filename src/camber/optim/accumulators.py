"""How each step's diagonal d updates the stored diagonal v. The damping is no part of v."""

from collections.abc import Callable

import torch
from torch import Tensor

from camber.optim.step import Slot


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
