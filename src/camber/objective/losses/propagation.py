"""Draws from a loss's Hessian without forming it: curvature propagation (Martens et al. 2012).

The Hessian is the sum over the graph's nodes of Jᵀ M J. J is the Jacobian of the node's input, and
M is the node's own Hessian, weighted by its cotangent. If no M has a negative eigenvalue, then a
draw from each M's root, sent back to the output, is a draw from the whole Hessian's root. That
takes time linear in the number of classes, where a decomposition takes cubic time.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from camber.autograd.graph import (
    REARRANGEMENTS,
    Node,
    downstream,
    find_consumers,
    kind,
    run_node,
    saved,
    walk,
)
from camber.autograd.tensors import widened
from camber.autograd.vjp import gradients, vjp

_LINEAR = REARRANGEMENTS.union(
    """
    Add Cat Expand Gather Index IndexSelect MaskedFill Mean Neg NllLoss NllLoss2D Rsub Split
    SplitWithSizes Stack Sub Sum Unbind Where
    """.split()
)
_PRODUCTS = frozenset({"Bmm", "Dot", "Mm", "Mul", "Mv"})
_SOFTMAXES = frozenset({"LogSoftmax", "Logsumexp"})
_ELEMENTWISE = frozenset(
    "Abs BinaryCrossEntropyWithLogits Exp HuberLoss MseLoss Pow SmoothL1Loss Softplus".split()
)


class _Local(NamedTuple):
    """M = diag(root²), less root² pᵀ along `axes` if there are probabilities p."""

    input: GradientEdge
    root: Tensor
    probabilities: Tensor | None = None
    axes: tuple[int, ...] = ()

    def draw(self, generator: torch.Generator) -> Tensor:
        bits = torch.randint(2, self.root.shape, generator=generator, device="cpu")
        column = self.root * (2 * bits - 1).to(self.root)
        if self.probabilities is None:
            return column
        return column - self.probabilities * column.sum(self.axes, keepdim=True)


class Propagation:
    def __init__(self, leaf: Tensor, parts: list[_Local]) -> None:
        self._leaf, self._parts = leaf, parts

    @classmethod
    def of(cls, total: Tensor, leaf: Tensor) -> "Propagation | None":
        """For the Hessian of `total` in `leaf`. `None` unless every node is known and convex."""
        graph, start = walk(total), get_gradient_edge(leaf).node
        varying, curved = downstream(find_consumers(graph), [start]) | {start}, {}
        for node, inputs in graph.items():
            positions = [i for i, (source, _) in enumerate(inputs) if source in varying]
            name, is_first = kind(node), positions == [0]
            is_scaling = len(positions) == 1 if name in _PRODUCTS else name == "Div" and is_first
            if not positions or name in _LINEAR or is_scaling:
                continue
            if name not in _SOFTMAXES | _ELEMENTWISE or not is_first:
                return None
            curved[node] = GradientEdge(*inputs[0])
        parts, cotangents = [], vjp([total], [GradientEdge(node, 0) for node in curved])
        for (node, input), cotangent in zip(curved.items(), cotangents, strict=True):
            if cotangent is not None:
                parts += _local(node, input, cotangent)
        # The root of a negative number is NaN.
        return cls(leaf, parts) if all(bool(x.root.isfinite().all()) for x in parts) else None

    def draw(self, generator: torch.Generator) -> Tensor:
        """A tensor like the leaf, whose outer product is the Hessian in expectation."""
        draws = [part.draw(generator) for part in self._parts]
        return widened(gradients([part.input for part in self._parts], [self._leaf], draws)[0])


def _local(node: Node, input: GradientEdge, cotangent: Tensor) -> list[_Local]:
    if kind(node) in _ELEMENTWISE:
        with torch.enable_grad():
            slope = run_node(node, cotangent)[0]
        (diagonal,) = vjp([slope], [input], [torch.ones_like(slope)])
        return [] if diagonal is None else [_Local(input, widened(diagonal).sqrt())]
    if kind(node) == "LogSoftmax":
        axes, p = (saved(node, "dim"),), widened(saved(node, "result").detach()).exp()
        scale = -widened(cotangent).sum(axes, keepdim=True)
    else:
        axes, logits = saved(node, "dim"), widened(saved(node, "self").detach())
        normaliser = logits.logsumexp(axes, keepdim=True)
        p, scale = (logits - normaliser).exp(), cotangent.reshape(normaliser.shape)
    return [_Local(input, (scale * p).sqrt(), p, axes)]
