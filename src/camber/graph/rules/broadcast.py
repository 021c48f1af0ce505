"""Scales and shifts that are broadcast over rows: biases, norm layers, position tables."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from camber.graph.forms import Explicit, Form, Shift
from camber.graph.maxima import Maxima
from camber.graph.ownership import rows_first
from camber.graph.place import Place
from camber.graph.pooled import PooledShift
from camber.graph.rank_one import RowShift, SampleRows
from camber.graph.rules.base import RULES, Grouping, Use
from camber.objective.nodes import Node, output_shape
from camber.objective.precision import widened

Factor = Callable[[Node], Tensor | float]
"""Reads the derivative of the node's output in the operand, broadcastable to that output."""


class Broadcast(Use):
    """An operand whose gradient is the cotangent times a factor, summed over the rows.

    Args:
        operand: The operand, with axes of size one wherever it is broadcast.
    """

    is_structural = True

    def __init__(
        self, label: str, node: Node, operand: Tensor, factor: Factor | None = None
    ) -> None:
        self.label, self.node, self.factor = label, node, factor
        self.shape, self.keeps_cotangent = output_shape(node), label == "shift"
        sizes = (1,) * (len(self.shape) - operand.ndim) + tuple(operand.shape)
        self.row_axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
        self.place = Place.of(operand.squeeze())

    def form(self, cotangent: Tensor, group: Grouping) -> Form:
        factor = 1 if self.factor is None else self.factor(self.node)
        if isinstance(factor, Tensor):
            by_row = rows_first(factor.to(cotangent.device).expand(self.shape), self.row_axes)
            grouped = group(by_row, len(self.row_axes))
            fresh = self.label.endswith("norm")  # a normalised input is computed here, not saved
            return Explicit(
                self.place, (grouped.mul_(cotangent) if fresh else grouped * cotangent).sum(1)
            )
        if factor == 1 and self.label == "shift" and cotangent.ndim <= 3:
            return Shift(self.place, cotangent.reshape(*cotangent.shape[:2], -1), self.anchor)
        return Explicit(self.place, cotangent.sum(1) if factor == 1 else cotangent.sum(1) * factor)

    def form_by_row(self, cotangents: SampleRows, group: Grouping) -> RowShift | None:
        is_bias = self.label == "shift" and (self.factor is None or self.factor(self.node) == 1)
        return RowShift(self.place, cotangents, self.anchor) if is_bias else None

    def form_at_maxima(self, maxima: Maxima, group: Grouping) -> PooledShift | None:
        if not maxima.pooling.is_direct:  # to gather them takes as long as to add all
            return None
        return PooledShift(self.place, maxima, math.prod(self.shape[2:]), self.anchor)


def _shift(node: Node, operand: Tensor, factor: Factor | None = None) -> Use | None:
    shape = output_shape(node)
    # A repeat is a broadcast only along axes of size one.
    fits = all(a in (1, b) for a, b in zip(operand.shape[::-1], shape[::-1], strict=False))
    return Broadcast("shift", node, operand, factor) if fits else None


def _scale(factor: Factor, node: Node, operand: Tensor) -> Use:
    return Broadcast("scale", node, operand, factor)


def _by_channel(label: str, factor: Factor | None, node: Node, operand: Tensor) -> Use:
    return Broadcast(label, node, _on_channels(operand, len(output_shape(node))), factor)


def _on_channels(tensor: Tensor, ndim: int) -> Tensor:
    return tensor[(..., *[None] * (ndim - 2))]


def _layer_normalised(node: Node) -> Tensor:
    return (widened(node._saved_input) - node._saved_result1).mul_(node._saved_result2)


def _group_normalised(node: Node) -> Tensor:
    images, mean = widened(node._saved_input), node._saved_result1
    mean, scale = (
        _on_channels(x.repeat_interleave(images.shape[1] // mean.shape[1], 1), images.ndim)
        for x in (mean, node._saved_result2)
    )
    return (images - mean).mul_(scale)


def _batch_normalised(node: Node) -> Tensor:
    images = widened(node._saved_input)
    if not node._saved_training:
        eps = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
        mean, variance = node._saved_running_mean.to(images), node._saved_running_var.to(images)
        return F.batch_norm(images, mean, variance, eps=eps)
    mean, scale = (_on_channels(x, images.ndim) for x in (node._saved_result1, node._saved_result2))
    return (images - mean).mul_(scale)


def _quotient(factor: Factor, node: Node, operand: Tensor) -> Use | None:
    if getattr(node, "_saved_rounding_mode", None) is not None:
        return None
    use = Broadcast("scale", node, operand, factor)
    use.is_linear = False  # as a divisor it is not
    return use


RULES.update(
    {
        **dict.fromkeys([("Add", 0), ("Sub", 0), ("Expand", 0), ("Repeat", 0)], _shift),
        ("Add", 1): partial(_shift, factor=lambda node: node._saved_alpha),
        ("Sub", 1): partial(_shift, factor=lambda node: -node._saved_alpha),
        ("Addmm", 0): partial(_shift, factor=lambda node: node._saved_beta),
        ("Addmv", 0): partial(_shift, factor=lambda node: node._saved_beta),
        ("Convolution", 2): partial(_by_channel, "shift", None),
        ("Mul", 0): partial(_scale, lambda node: node._saved_other),
        ("Mul", 1): partial(_scale, lambda node: node._saved_self),
        ("Div", 0): partial(_quotient, lambda node: 1 / node._saved_other),
        ("Div", 1): partial(_quotient, lambda node: -node._saved_self / node._saved_other**2),
        ("Where", 0): partial(_scale, lambda node: node._saved_condition),
        ("Where", 1): partial(_scale, lambda node: ~node._saved_condition),
        ("PreluKernel", 1): partial(_scale, lambda node: node._saved_self.clamp(max=0)),
        ("NativeLayerNorm", 1): lambda node, x: Broadcast("layer norm", node, x, _layer_normalised),
        ("NativeLayerNorm", 2): lambda node, x: Broadcast("layer norm", node, x),
        ("FusedRmsNorm", 1): partial(_scale, lambda node: node._saved_input * node._saved_result1),
        ("NativeGroupNorm", 1): partial(_by_channel, "group norm", _group_normalised),
        ("NativeGroupNorm", 2): partial(_by_channel, "group norm", None),
    }
)
for _kind in ("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"):
    RULES[_kind, 1] = partial(_by_channel, "batch norm", _batch_normalised)
    RULES[_kind, 2] = partial(_by_channel, "batch norm", None)
