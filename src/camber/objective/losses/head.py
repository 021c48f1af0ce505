"""A last linear map joined with its cross-entropy, so that products need no further logits.

A language model's logits are its largest tensor. A product with the Hessian or the GGN would make
three more of that size. Here they are made for a chunk of tokens at a time.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.graph import COPIES, RESHAPES, Node, kind
from camber.autograd.replacements.overrides import Overrides, is_transformed
from camber.autograd.tensors import is_plain, versions, widened
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.softmax import CrossEntropy, GradientOf


class LinearCall(NamedTuple):
    """One call of `F.linear`. Its `operands` are the input, the weight and perhaps a bias."""

    operands: list[Tensor]
    versions: list[int]
    node: Node
    dtype: torch.dtype


def noting_linear_calls(calls: list[LinearCall], least_bytes: int) -> Overrides:
    """Keeps in `calls` the last one whose result has at least so many bytes."""

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = F.linear(input, weight, bias)
        if is_plain(result) and result.nbytes >= least_bytes and not is_transformed():
            operands = [input, weight, *([] if bias is None else [bias])]
            calls[:] = [LinearCall(operands, versions(operands), result.grad_fn, result.dtype)]
        return result

    return {F.linear: linear}


def find_head(loss: BatchLoss, call: LinearCall) -> "LinearHead | None":
    """The head, if the call's result is the logits, and if working by chunks saves memory."""
    if type(loss) is not CrossEntropy or call.node is None:
        return None
    node: Node = loss.output.grad_fn
    while node is not call.node and node is not None and kind(node) in RESHAPES | COPIES:
        node = node.next_functions[0][0]
    weight, *bias = call.operands[1:]
    is_head = (
        node is call.node
        and weight.ndim == 2
        and all(x.shape == weight.shape[:1] == loss.output.shape[1:] for x in [weight[:, 0], *bias])
        and all(is_plain(x) and x.device == loss.output.device for x in call.operands)
        and versions(call.operands) == call.versions
    )
    variables = sum(x.numel() for x in call.operands if x.requires_grad)
    return LinearHead(loss, call) if is_head and 2 * variables < loss.output.numel() else None


class LinearHead:
    """The loss as a function of (R, I) features h, a (C, I) weight W and a (C,) bias b.

    It offers what a `BatchLoss` does for products. The output is one vector, of those among h, W
    and b that have a graph.
    """

    def __init__(self, loss: CrossEntropy, call: LinearCall) -> None:
        input, *others = call.operands
        operands = [input.reshape(len(loss.output), -1), *others]
        self._loss, self._dtype = loss, call.dtype
        self._shapes = {i: x.shape for i, x in enumerate(operands) if x.requires_grad}
        self._features, self._weight = (x.detach() for x in operands[:2])
        self.output = torch.cat([operands[i].flatten() for i in self._shapes])

    def start(self, *, differentiable: bool) -> tuple[Tensor, Tensor]:
        return self.output, GradientOf.apply(self.output, self)

    def joint_hessian(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return self.output, lambda tangent: self.hessian_times(tangent, is_linearised=True)

    def _split(self, vector: Tensor) -> list[Any]:
        """Its parts for h, W and b, with `None` for one that has no graph."""
        parts = vector.split([shape.numel() for shape in self._shapes.values()])
        found = {
            i: x.view(shape) for (i, shape), x in zip(self._shapes.items(), parts, strict=True)
        }
        return [found.get(i) for i in range(3)]

    def _chunks(self) -> Iterator[tuple[slice, CrossEntropy, Tensor, Tensor]]:
        """Some rows, their loss and their features, and the weight, in the type of the product."""
        weight = self._weight.to(self._dtype)
        for rows, part in self._loss.chunks():
            yield rows, part, self._features[rows].to(self._dtype), weight

    def _add_vjp(
        self, totals: list[Any], rows: slice, cotangent: Tensor, features: Any, weight: Any
    ) -> None:
        """Adds the gradients in h and W for a cotangent of these rows' logits."""
        cotangent = cotangent.to(self._dtype)
        if totals[0] is not None and weight is not None:
            totals[0][rows] += cotangent @ weight
        if totals[1] is not None and features is not None:
            if totals[1].dtype == self._dtype:
                totals[1].addmm_(cotangent.T, features)
            else:
                totals[1] += cotangent.T @ features

    def gradient(self) -> Tensor:
        total = widened(torch.zeros_like(self.output))
        totals = self._split(total)
        for rows, part, features, weight in self._chunks():
            self._add_vjp(totals, rows, gradient := part.gradient(), features, weight)
            if totals[2] is not None:
                totals[2] += gradient.sum(0)
        return total

    def hessian_times(self, tangent: Tensor, *, is_linearised: bool = False) -> Tensor:
        """With `is_linearised`, the logits count as linear in (h, W, b), as they do in the GGN."""
        total = widened(torch.zeros_like(self.output))
        totals, (dh, dW, db) = self._split(total), self._split(tangent.to(self._dtype))
        for rows, part, features, weight in self._chunks():
            change = F.linear(features, dW) if dh is None and dW is not None else None
            if dh is not None:
                change = F.linear(dh[rows], weight)
                change = change if dW is None else change.addmm_(features, dW.T)
            if db is not None:
                change = db.expand_as(part.output) if change is None else change.add_(db)
            assert change is not None
            self._add_vjp(totals, rows, product := part.hessian_times(change), features, weight)
            if totals[2] is not None:
                totals[2] += product.sum(0)
            if not (is_linearised or dh is None or dW is None):
                self._add_vjp(totals, rows, part.gradient(), dh[rows], dW)
        return total
