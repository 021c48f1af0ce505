"""Finds the hooks that change gradients where a rule would pass them by.

A rule reads the cotangent after the hooks of its node's output. It misses the node's own hooks,
from `grad_fn` or `Module.register_backward_hook`, and all hooks between the node and the parameter.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.objective.nodes import Node, pull_back
from camber.objective.overwriting import copies, versions
from camber.objective.precision import noise_like
from camber.objective.tensor_hooks import is_altered


def altered_by_tensor_hooks(nodes: Iterable[Node]) -> set[Node]:
    return {
        node
        for node in nodes
        if any(is_altered(GradientEdge(node, i)) for i in range(len(node._input_metadata)))
    }


def altered_by_node_hooks(nodes: Iterable[Node], output: Tensor, leaves: list[Tensor]) -> set[Node]:
    """Those with a hook that returns or writes something, in one backward pass. Most only watch."""
    altered = set[Node]()

    def watched(node: Node, hook: Callable[..., Any], *gradients: Any) -> Any:
        before, result = versions(gradients[0]), hook(*gradients)
        if hook is not copies and (result is not None or versions(gradients[0]) != before):
            altered.add(node)
        return result

    if hooked := [(node, hooks) for node in nodes for hooks in _hooks_of(node) if hooks]:
        with ExitStack() as stack:
            for node, hooks in hooked:
                stack.callback(hooks.update, dict(hooks))
                hooks.update({key: partial(watched, node, hook) for key, hook in hooks.items()})
            pull_back([output], leaves, [noise_like(output, torch.Generator().manual_seed(0))])
    return altered


def _hooks_of(node: Node) -> list[dict[int, Callable[..., Any]]]:
    """Its hooks before and after it runs, which only a handle shows."""
    found = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(lambda *gradients: None)
        found.append(handle.hooks_dict_ref())
        handle.remove()
    return found
