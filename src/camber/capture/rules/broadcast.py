"""Scales and shifts that are broadcast over rows: biases, norm layers, position tables."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.graph import BATCH_NORMS, Node, kind, output_shape, outputs, saved
from camber.autograd.tensors import widened
from camber.capture.ownership import rows_first
from camber.capture.rules.base import RULES, Sorter, Use
from camber.capture.rules.lookup import TableRows
from camber.per_sample.factored import Bias, Dense, Factored
from camber.per_sample.views import StridedView

Derivative = Callable[[Node], Tensor | float]
"""Reads the derivative of the node's output in the operand, broadcastable to that output."""


class Broadcast(Use):
    """An operand whose gradient is the cotangent times a derivative, summed over the rows.

    Args:
        operand: The operand, with axes of size one wherever it is broadcast.
        derivative: Default: one.
    """

    def __init__(
        self, label: str, node: Node, operand: Tensor, derivative: Derivative | None = None
    ) -> None:
        self.label, self._node, self._derivative = label, node, derivative
        self._shape, self._view = output_shape(node), StridedView.of(operand.squeeze())
        sizes = (1,) * (len(self._shape) - operand.ndim) + tuple(operand.shape)
        self.row_axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
        self.keeps_factors = label == "shift"

    def factor(self, cotangent: Tensor, sort: Sorter) -> Factored:
        derivative = 1 if self._derivative is None else self._derivative(self._node)
        if isinstance(derivative, Tensor):
            rows = rows_first(derivative.to(cotangent.device).expand(self._shape), self.row_axes)
            by_sample = sort.widened(rows, len(self.row_axes))
            # A normalised input has been computed just now, and may be overwritten.
            is_fresh = self.label.endswith("norm") and not torch.is_grad_enabled()
            terms = by_sample.mul_(cotangent) if is_fresh else by_sample * cotangent
            return Dense(self._view, sort.workspace, terms.sum(1))
        if derivative == 1 and self.label == "shift" and cotangent.ndim <= 3:
            rows = cotangent.reshape(*cotangent.shape[:2], -1)
            return Bias(self._view, sort.workspace, rows, sort.anchor)
        total = cotangent.sum(1)
        return Dense(self._view, sort.workspace, total if derivative == 1 else total * derivative)


def _shift(node: Node, operand: Tensor, derivative: Derivative | None = None) -> Use:
    return Broadcast("shift", node, operand, derivative)


def _repeat(node: Node, operand: Tensor) -> Use | None:
    """A broadcast along axes of size one, or else a lookup of each row in turn."""
    shape = output_shape(node)
    if all(own in (1, size) for own, size in zip(operand.shape[::-1], shape[::-1], strict=False)):
        return _shift(node, operand)
    if operand.shape[1:] != shape[1:] or not operand.numel():
        return None
    use = TableRows(operand, torch.arange(shape[0], device=outputs(node)[0].device))
    use.label = "repeat"
    return use


def _scale(derivative: Derivative, node: Node, operand: Tensor) -> Use:
    return Broadcast("scale", node, operand, derivative)


def _by_channel(label: str, derivative: Derivative | None, node: Node, operand: Tensor) -> Use:
    return Broadcast(label, node, _on_channels(operand, len(output_shape(node))), derivative)


def _on_channels(tensor: Tensor, ndim: int) -> Tensor:
    return tensor[(..., *[None] * (ndim - 2))]


def _wide(node: Node, name: str) -> Tensor:
    """A saved tensor or number, in float32 at least, as arithmetic on it could overflow."""
    value = saved(node, name)
    return widened(value) if isinstance(value, Tensor) else value


def _normalised(input: Tensor, mean: Tensor | None, scale: Tensor) -> Tensor:
    """(input − mean) · scale, for the statistics that a norm has saved. RMSNorm has no mean."""
    if not torch.is_grad_enabled():
        return input * scale if mean is None else (input - mean).mul_(scale)
    # Autograd takes saved statistics for constants, so they are computed again. `scale` gives eps.
    count = input.numel() // scale.numel()
    centred = input if mean is None else input - input.sum_to_size(scale.shape) / count
    variance = centred.square().sum_to_size(scale.shape) / count
    return centred * (variance - variance.detach() + scale**-2).rsqrt()


def _layer_normalised(node: Node) -> Tensor:
    return _normalised(_wide(node, "input"), saved(node, "result1"), saved(node, "result2"))


def _rms_normalised(node: Node) -> Tensor:
    return _normalised(_wide(node, "input"), None, saved(node, "result1"))


def _group_normalised(node: Node) -> Tensor:
    groups = _wide(node, "input").unflatten(1, (saved(node, "result1").shape[1], -1))
    mean, scale = (_on_channels(saved(node, name), groups.ndim) for name in ("result1", "result2"))
    return _normalised(groups, mean, scale).flatten(1, 2)


def _batch_normalised(node: Node) -> Tensor:
    images = _wide(node, "input")
    if not saved(node, "training"):
        eps = saved(node, "eps" if kind(node) == "NativeBatchNorm" else "epsilon")
        mean, variance = (saved(node, name).to(images) for name in ("running_mean", "running_var"))
        return F.batch_norm(images, mean, variance, eps=eps)
    mean, scale = (_on_channels(saved(node, name), images.ndim) for name in ("result1", "result2"))
    return _normalised(images, mean, scale)


def _in_divisor(node: Node) -> Tensor:
    return -_wide(node, "self") / _wide(node, "other") / _wide(node, "other")


def _quotient(derivative: Derivative, node: Node, operand: Tensor) -> Use | None:
    if saved(node, "rounding_mode", None) is not None:
        return None
    use = Broadcast("scale", node, operand, derivative)
    use.is_linear = derivative is not _in_divisor
    return use


RULES.update(
    {
        **dict.fromkeys([("Add", 0), ("Sub", 0), ("Expand", 0)], _shift),
        ("Repeat", 0): _repeat,
        ("Add", 1): partial(_shift, derivative=lambda node: saved(node, "alpha")),
        ("Sub", 1): partial(_shift, derivative=lambda node: -saved(node, "alpha")),
        ("Addmm", 0): partial(_shift, derivative=lambda node: saved(node, "beta")),
        ("Addmv", 0): partial(_shift, derivative=lambda node: saved(node, "beta")),
        ("Convolution", 2): partial(_by_channel, "shift", None),
        ("Mul", 0): partial(_scale, lambda node: saved(node, "other")),
        ("Mul", 1): partial(_scale, lambda node: saved(node, "self")),
        ("Div", 0): partial(_quotient, lambda node: 1 / _wide(node, "other")),
        ("Div", 1): partial(_quotient, _in_divisor),
        ("Where", 0): partial(_scale, lambda node: saved(node, "condition")),
        ("Where", 1): partial(_scale, lambda node: ~saved(node, "condition")),
        ("PreluKernel", 1): partial(_scale, lambda node: saved(node, "self").clamp(max=0)),
        ("NativeLayerNorm", 1): lambda node, x: Broadcast("layer norm", node, x, _layer_normalised),
        ("NativeLayerNorm", 2): lambda node, x: Broadcast("layer norm", node, x),
        ("FusedRmsNorm", 1): partial(_scale, _rms_normalised),
        ("NativeGroupNorm", 1): partial(_by_channel, "group norm", _group_normalised),
        ("NativeGroupNorm", 2): partial(_by_channel, "group norm", None),
        **{
            (name, 1): partial(_by_channel, "batch norm", _batch_normalised) for name in BATCH_NORMS
        },
        **{(name, 2): partial(_by_channel, "batch norm", None) for name in BATCH_NORMS},
    }
)
