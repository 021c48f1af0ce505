"""Finds what a loss reads beside its arguments: parameters, or tensors that the model stored."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import creation_order, depends_on, leaf_nodes, walk
from camber.autograd.replacements.overrides import Overriding
from camber.objective import batches


class DetachedReads(Overriding):
    """Within this, each earlier tensor that depends on the parameters is replaced by a new leaf.

    The loss is then a function of those leaves, with partial derivatives of its own.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__({})
        self._parameters = parameters
        self._start = creation_order(
            torch.empty(0, requires_grad=True, device="cpu").clone().grad_fn
        )
        self._reads: dict[int, tuple[Tensor, Tensor]] = {}

    def __enter__(self) -> "DetachedReads":
        super().__enter__()
        return self

    def used_by(self, value: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that `value` has read, with the leaf that it got in its place."""
        in_graph = leaf_nodes(walk(value))
        return [(tensor, leaf) for tensor, leaf in self._reads.values() if id(leaf) in in_graph]

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = batches.map_leaves(self._replace, (args, kwargs))
        return function(*args, **kwargs)

    def _replace(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        if id(value) not in self._reads:
            is_earlier = value.grad_fn is None or creation_order(value.grad_fn) < self._start
            if not (is_earlier and depends_on(value, self._parameters)):
                return value
            self._reads[id(value)] = value, value.detach().requires_grad_()
        return self._reads[id(value)][1]
