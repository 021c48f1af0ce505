"""Runs the backward of a user's `torch.autograd.Function` again, on other values than it saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import Node, coarsest_dtype, python_function, run_node, walk
from camber.autograd.hooks import copies
from camber.autograd.tensors import widened


def run_backward(node: Node, cotangents: Sequence[Tensor], context: Any = None) -> Tensor:
    """The node's input gradients as one differentiable vector."""
    if python_function(node):
        results = type(node).apply(context or node, *copies(cotangents))
        results, needs = (
            results if isinstance(results, tuple) else (results,),
            node.needs_input_grad,
        )
    else:
        results = run_node(node, *copies(cotangents))
        needs = [source is not None for source, _ in node.next_functions]
    wanted = zip(results, needs, strict=False)
    parts = [widened(g).flatten() for g, needed in wanted if needed and g is not None]
    device = cotangents[0].device
    return torch.cat([part.to(device) for part in parts] or [torch.zeros(0, device=device)])


def held_tensors(node: Node) -> dict[int | str, Tensor]:
    """The real tensors among its `saved_tensors`, by position, and its attributes, by name."""
    if not python_function(node):  # What C++ saves cannot be read.
        return {}
    held: dict[Any, Any] = {**dict(enumerate(node.saved_tensors)), **vars(node)}
    return {key: x for key, x in held.items() if isinstance(x, Tensor) and x.is_floating_point()}


class _Context:
    """A node's `ctx`, with some of its `held_tensors` replaced."""

    _fwd_used_autocast = False  # Otherwise `torch.amp.custom_bwd` would narrow the types again.

    def __init__(self, node: Node, values: Mapping[int | str, Tensor]) -> None:
        self._camber_node = node
        self.saved_tensors = tuple(values.get(i, x) for i, x in enumerate(node.saved_tensors))
        vars(self).update({key: x for key, x in values.items() if isinstance(key, str)})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._camber_node, name)


class Replay:
    """A custom backward as a function of the tensors that it saved.

    It runs in float64, unless it raises there, as a kernel for certain types does.

    Attributes:
        variables: Those of the held tensors that autograd follows, as new leaves.
        result: The backward there, with a graph.
        eps: The precision of that result.
    """

    def __init__(self, node: Node, cotangents: Sequence[Tensor]) -> None:
        self._node = node
        try:
            self._start(cotangents, torch.float64)
        except (AssertionError, RuntimeError, TypeError):
            self._start(cotangents, None)

    def _start(self, cotangents: Sequence[Tensor], dtype: torch.dtype | None) -> None:
        def leaf(x: Tensor) -> Tensor:
            cast = x.detach().to(dtype=dtype if x.is_floating_point() else None)
            return cast.requires_grad_(x.requires_grad)

        self._keeps_types, self._cotangents = dtype is None, [leaf(x) for x in cotangents]
        self._held = {key: leaf(x) for key, x in held_tensors(self._node).items()}
        self.variables = {key: x for key, x in self._held.items() if x.requires_grad}
        self.result = self.at({})
        self.eps = torch.finfo(coarsest_dtype(walk(self.result))).eps

    def at(self, values: Mapping[int | str, Tensor]) -> Tensor:
        """The backward with these in place of the held tensors of the same key and shape."""
        held = {
            key: values[key].to(x) if key in values and values[key].shape == x.shape else x
            for key, x in self._held.items()
        }
        context = _Context(self._node, held)
        if self._keeps_types:
            context._fwd_used_autocast = getattr(self._node, "_fwd_used_autocast", False)
        return run_backward(self._node, self._cotangents, context)
