"""Proves from the autograd graph alone that each sample keeps its own rows, along axis 0.

The engine otherwise finds the sample of each row with about log₂ N + 2 backward passes. The proof
runs from the output backwards: if a node's output is N equal runs of rows, one for each sample,
and the node is of a kind listed here, then so is its input. Any other graph is left to the engine.
"""

from collections.abc import Collection

import torch

from camber.autograd.graph import (
    BATCH_NORMS,
    COPIES,
    RESHAPES,
    Graph,
    Node,
    downstream,
    find_consumers,
    kind,
    output_shape,
    saved,
)
from camber.objective.losses.base import BatchLoss, folded_owner
from camber.tracing.labels import Axis, Label

_ELEMENTWISE = frozenset(
    """
    Abs Add Celu Div Elu Exp Gelu Hardswish Hardtanh LeakyRelu LogSigmoid Mish Mul NativeDropout
    Neg Pow Relu Sigmoid Silu Softplus Sub Tanh Threshold
    """.split()
)
# These treat each index along axis 0 of their first operand on its own.
_BATCHED = frozenset(
    """
    AdaptiveAvgPool2D AdaptiveAvgPool3D AvgPool2D AvgPool3D Convolution MaxPool2DWithIndices
    MaxPool3DWithIndices Mm NativeGroupNorm
    """.split()
)


def row_labels(loss: BatchLoss, graph: Graph, leaves: Collection[Node]) -> dict[Node, Label] | None:
    """Where the samples lie in each node between `leaves` and the output, if that is proved."""
    samples, in_order = loss.samples, folded_owner(loss.output, loss.samples)
    if in_order is None or loss.owner is None or not torch.equal(loss.owner, in_order):
        return None
    chosen = set(leaves)
    nodes = {
        node
        for node in downstream(find_consumers(graph), chosen)
        if kind(node) != "T" or graph[node][0][0] not in chosen  # nn.Linear transposes its weight.
    }
    if loss.output.grad_fn not in nodes or loss.output.output_nr:
        return None
    labels: dict[Node, Label] = {}
    for node in nodes:
        rows = (*output_shape(node), 0)[0]
        if not rows or rows % samples:
            return None
        for position, (source, index) in enumerate(graph[node]):
            if source in nodes and (index or not _keeps_rows(node, position, output_shape(source))):
                return None
        labels[node] = Axis(0, rows // samples)
    return labels


def _keeps_rows(node: Node, position: int, shape: tuple[int, ...]) -> bool:
    """Whether each sample's rows of the output depend on its rows of this operand alone."""
    name = kind(node)
    if name in RESHAPES | COPIES:
        return True
    if name in _ELEMENTWISE:
        return shape == output_shape(node)
    if position != int(name == "Addmm") or shape[:1] != output_shape(node)[:1]:
        return False
    if name in BATCH_NORMS:
        return not saved(node, "training")
    if name == "NativeLayerNorm":
        return len(saved(node, "normalized_shape")) < len(shape)
    if name in ("Softmax", "LogSoftmax"):
        return saved(node, "dim") % len(shape) != 0
    if name in ("Mean", "Sum"):
        return all(axis % len(shape) for axis in saved(node, "dim", None) or [0])
    return name == "Addmm" or name in _BATCHED
