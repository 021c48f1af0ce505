"""Hooks on tensors that change their gradients, as in gradient reversal. Each must act once.

A graph does not show them. `autograd.grad` gives the cotangent at an input after its hooks if the
pass ends there, and before them if it goes on. A pass that starts at a tensor applies them too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.objective.nodes import pull_back
from camber.objective.substitutes import OPTIONAL_HOOKS


def is_altered(edge: GradientEdge) -> bool:
    """Whether a hook there replaces or overwrites the cotangent of a trial. Most only watch."""
    form = edge.node._input_metadata[edge.output_nr]
    if form.is_nested_tensor:
        return False
    # Zeros leave a retained gradient as it is.
    probe = torch.zeros((), dtype=form.dtype, device=form.device).expand(form.shape)
    try:
        (found,) = torch.autograd.grad([edge], [edge], [probe], retain_graph=True)
    except RuntimeError:  # it wrote to the probe; a true failure recurs in the next pass
        return True
    return found is not probe or probe._version > 0


def before_hooks(
    root: Tensor,
    edges: Sequence[GradientEdge],
    cotangent: Tensor | None = None,
    *,
    create_graph: bool = False,
) -> list[Tensor | None]:
    """`pull_back` to where another pass will start, which is the one to apply the hooks there."""
    behind = []
    for edge in filter(is_altered, edges):
        sources = (GradientEdge(node, i) for node, i in edge.node.next_functions if node)
        behind += [next(sources, edge)]
    found = pull_back([root], [*edges, *behind], [cotangent], create_graph=create_graph)
    return found[: len(edges)]


def without_new_hooks(tensors: Sequence[Tensor]) -> dict[Any, Callable[..., Any]]:
    """Substitutes for a loss that runs again. Its first run has hooked the true outputs."""

    def register(tensor: Tensor, hook: Callable[..., Any]) -> Any:
        is_spared = any(tensor is spared for spared in tensors)
        return OPTIONAL_HOOKS[Tensor.register_hook](tensor.detach() if is_spared else tensor, hook)

    return {Tensor.register_hook: register}
