"""Finds the nodes whose own hooks change gradients, which a rule would pass by.

A tensor's hook acts before a node's cotangent is read. A node's hooks, from `grad_fn` or from
`Module.register_backward_hook`, act after that.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.objective.batched import Hooks
from camber.objective.evaluation import Piece
from camber.objective.nodes import Node, is_custom, pull_back
from camber.objective.precision import noise_like


def _hooks_of(node: Node) -> list[dict[int, Callable[..., Any]]]:
    """Its hooks before and after it runs, which only a handle shows."""
    found = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(lambda *gradients: None)
        found.append(handle.hooks_dict_ref())
        handle.remove()
    return found


def altered_nodes(piece: Piece, leaves: Iterable[Tensor]) -> set[Node]:
    """Those with a hook that returns something, in one backward pass. Most hooks only watch."""
    altered, output = set[Node](), piece.loss.output
    if piece.hooks is not Hooks.SEEN:
        return altered

    def watched(node: Node, hook: Callable[..., Any], *gradients: Any) -> Any:
        if (result := hook(*gradients)) is not None:
            altered.add(node)
        return result

    nodes = (node for node, inputs in piece.graph.items() if inputs and not is_custom(node))
    hooked = [(node, hooks) for node in nodes for hooks in _hooks_of(node) if hooks]
    if hooked:
        with ExitStack() as stack:
            for node, hooks in hooked:
                stack.callback(hooks.update, dict(hooks))
                hooks.update({key: partial(watched, node, hook) for key, hook in hooks.items()})
            probe = noise_like(output, torch.Generator().manual_seed(0))
            pull_back([output], list(leaves), [probe])
    return altered
