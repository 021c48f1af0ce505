"""Finds the convolutions that max pooling follows. Their cotangent is zero but at its maxima.

P counts the maxima of a channel, among its T positions.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from camber.objective.kernels import per_axis
from camber.objective.nodes import Graph, Node, kind, output_shape, run_node

POOLS = {
    "MaxPool2DWithIndices": 2, "MaxPool3DWithIndices": 3,
    "AdaptiveMaxPool2D": 2, "AdaptiveMaxPool3D": 3,
}  # fmt: skip
"""The kinds of node, each with the number of axes that it pools."""

_ENTRY_BY_ENTRY = frozenset(
    {"Relu", "Threshold", "LeakyRelu", "Hardtanh", "Elu", "Gelu", "Silu", "Sigmoid", "Tanh"}
)

Consumers = dict[Node, list[tuple[Node, int, int]]]


class Pooling:
    """The pooling `node` after a `convolution`.

    Attributes:
        start: The node whose cotangent is read. Where pooling takes the convolution's output as
            it is, that is pooling's own, so the backward pass need not spread it.
    """

    def __init__(self, convolution: Node, node: Node, is_direct: bool) -> None:
        self.convolution, self.node, self.is_direct = convolution, node, is_direct
        self.start = node if is_direct else convolution

    def is_like(self, like: Tensor) -> bool:
        """Whether its cotangents have that tensor's type and device."""
        output = self.start._input_metadata[0]
        return (output.dtype, output.device) == (like.dtype, like.device)

    @cached_property
    def positions(self) -> Tensor:
        """(N, O, P) where the maxima are."""
        return self.node._saved_result1.flatten(2)


class Maxima:
    """One pass's cotangent of a convolution's output, from that at `pooling.start`."""

    def __init__(self, pooling: Pooling, reached: Tensor) -> None:
        self.pooling, self._reached = pooling, reached

    @cached_property
    def values(self) -> Tensor:
        """(N, O, P). Those at one position add up."""
        found = self._reached.flatten(2)
        return found if self.pooling.is_direct else found.gather(2, self.pooling.positions)

    @cached_property
    def spread(self) -> Tensor:
        """(N, O, …) with zeros at the other positions."""
        if not self.pooling.is_direct:
            return self._reached
        with torch.no_grad():
            return run_node(self.pooling.node, self._reached)[0]


def pooling_at(graph: Graph, consumers: Consumers, node: Node) -> Pooling | None:
    """For a node of `POOLS`, if it alone takes a convolution's output, channel by channel."""
    source = pooled = graph[node][0][0]
    while source is not None and len(consumers[source]) == 1 and _keeps_zeros(source):
        source = graph[source][0][0]
    if source is None or kind(source) != "Convolution" or len(consumers[source]) != 1:
        return None
    shape = output_shape(pooled)
    by_channel = len(shape) == 2 + POOLS[kind(node)] and shape[:2] == output_shape(source)[:2]
    # A dilated window may hold nothing but padding, and then names no position.
    if not by_channel or math.prod(getattr(node, "_saved_dilation", ())) > 1:
        return None
    # No position may be read twice. In 3-D, PyTorch can name another window's for one of all -inf.
    if source is not pooled and (POOLS[kind(node)] == 3 or _overlaps(node, shape)):
        return None
    return Pooling(source, node, source is pooled)


def _keeps_zeros(node: Node) -> bool:
    """Whether a cotangent's zeros stay where they are, on its way to the first operand."""
    if kind(node) == "NativeBatchNorm":
        return not node._saved_training
    return kind(node) in _ENTRY_BY_ENTRY or kind(node) == "Unsqueeze"


def _overlaps(node: Node, shape: tuple[int, ...]) -> bool:
    if kind(node).startswith("Adaptive"):
        return any(size % count for size, count in zip(shape, output_shape(node), strict=True))
    kernel = per_axis(node._saved_kernel_size, len(shape) - 2)
    stride = per_axis(node._saved_stride or kernel, len(shape) - 2)
    return any(step < size for step, size in zip(stride, kernel, strict=True))
