"""Diagonal preconditioners: from curvature, or from past gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import require_choice, require_count
from camber.base.quantities import DiagGGN, DiagHessian
from camber.optim.accumulators import ACCUMULATIONS, accumulated_curvature, accumulated_squares
from camber.optim.checks import require_range
from camber.optim.step import Slot

CURVATURES = {"ggn_mc": DiagGGN(samples=1), "ggn": DiagGGN(), "hessian": DiagHessian()}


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
