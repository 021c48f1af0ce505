"""Rules that users write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import Node, kind, operation_named, outputs, run_node
from camber.autograd.tensors import uniform
from camber.base.errors import CamberError, InvalidArgument
from camber.capture.rules.base import RULES, Sorter, Use
from camber.per_sample.factored import Dense, Factored
from camber.per_sample.views import StridedView

RowGradients = Callable[[Any, Tensor], Tensor]


class CustomUse(Use):
    row_axes, is_custom, is_linear = (0,), True, False

    def __init__(self, function: RowGradients, node: Node, operand: Tensor) -> None:
        self.function, self.node = function, node
        self.view, self.label = StridedView.of(operand), getattr(function, "__name__", "custom")
        self._checked = False

    def factor(self, cotangent: Tensor, sort: Sorter) -> Factored:
        rows = self.function(self.node, cotangent)
        expected = (len(cotangent), *self.view.size)
        if not isinstance(rows, Tensor) or rows.shape != expected:
            raise CamberError(f"The rule {self.label} must return a tensor of shape {expected}.")
        if not self._checked:
            self._compare(rows, cotangent)
            self._checked = True
        return Dense(self.view, sort.workspace, sort.widened(rows).sum(1))

    def _compare(self, rows: Tensor, cotangent: Tensor) -> None:
        """With random weights on the rows, so that each must be right and not just their sum."""
        weights = uniform((len(rows),), rows, torch.Generator().manual_seed(0))
        weighted = (cotangent.movedim(0, -1) * weights).movedim(-1, 0).to(cotangent)
        given = [g for g in run_node(self.node, weighted) if g is not None]
        ours = torch.tensordot(weights, rows, 1)
        size = torch.tensordot(weights, rows.abs(), 1).norm()
        tolerance = torch.finfo(cotangent.dtype).eps ** 0.5 * size
        if not any(_distance(g, ours) <= tolerance for g in given):
            raise CamberError(
                f"The rule {self.label} disagrees with the backward of {kind(self.node)}."
            )


def _distance(gradient: Tensor, ours: Tensor) -> Tensor | float:
    tail = zip(gradient.shape[::-1], ours.shape[::-1], strict=False)
    if gradient.ndim < ours.ndim or any(mine not in (1, theirs) for theirs, mine in tail):
        return float("inf")
    return (gradient.sum_to_size(ours.shape) - ours).norm()


def register_rule(
    operation: type[torch.autograd.Function] | str, position: int
) -> Callable[[RowGradients], RowGradients]:
    """Gives a parameter of an operation a fast rule. Without one it takes the slow path.

    The decorated function takes the graph's node (for an `autograd.Function`, its `ctx`) and the
    cotangent of its one output, of shape (R, …). It returns the parameter's gradient for each of
    those R rows, of shape (R, …). camber finds the sample of each row, and checks the rule
    against the operation's own backward.

    Args:
        operation: A `torch.autograd.Function`, or the name of a built-in node, as
            `output.grad_fn.name()` gives it.
        position: Where the parameter stands among the operation's tensor arguments.
    """
    if isinstance(operation, str):
        key: str | type = operation_named(operation)
    elif isinstance(operation, type) and issubclass(operation, torch.autograd.Function):
        key = operation
    else:
        raise InvalidArgument("operation must be an autograd.Function class or a node's name.")

    def register(function: RowGradients) -> RowGradients:
        def build(node: Node, operand: Tensor) -> Use | None:
            has_rows = len(outputs(node)) == 1 and outputs(node)[0].shape
            return CustomUse(function, node, operand) if has_rows else None

        RULES[key, position] = build
        return function

    return register
