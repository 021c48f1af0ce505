"""Checks that a user's `torch.autograd.Function` can be differentiated twice.

Autograd takes whatever such a backward computes without a graph for a constant, and so gives a
wrong second derivative with no error. Each backward is therefore compared with finite differences,
on its own, so that kinks elsewhere in the model do not matter and the culprit has a name.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.objective.isolation import replaced_values
from camber.objective.nodes import Graph, Node, gradients, is_custom, kind, walk
from camber.objective.precision import coarsest, noise_like, widened

_PASS_THROUGH = "BackwardHookFunction"
_CHANGING = "it cannot be checked, as the graph changes with the parameters"
_INTERMEDIATE = "it saves an intermediate result, which autograd cannot follow"
_LARGEST_UNSEEN = 0.05  # of a second derivative


def _custom_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph if is_custom(node) and _PASS_THROUGH not in kind(node)]


def _refusal(node: Node, fault: str) -> CamberError:
    return CamberError(
        f"The autograd.Function {kind(node).removesuffix(' (custom)')} has no usable second "
        f"derivative: {fault}. Write its backward with differentiable operations on its saved "
        "inputs or outputs, without once_differentiable, or replace it by plain PyTorch code."
    )


def refuse_hidden_graphs(graph: Graph) -> None:
    """Other libraries' reentrant checkpoints make the parameters inside them look unused."""
    for node in _custom_nodes(graph):
        if "checkpoint" in kind(node).lower():
            raise CamberError(f"{kind(node)} hides part of the graph. Turn this checkpointing off.")


def _backward(node: Node, cotangents: Sequence[Tensor]) -> Tensor:
    """The node's input gradients as one differentiable vector."""
    results = node.apply(*cotangents)
    results = results if isinstance(results, tuple) else (results,)
    wanted = zip(results, node.needs_input_grad, strict=False)
    parts = [widened(g).flatten() for g, needed in wanted if needed and g is not None]
    if any(kind(inner) == "Error" for inner in walk(*parts)):
        raise _refusal(node, "it is marked once_differentiable")
    return torch.cat(parts) if parts else torch.zeros(0, device=cotangents[0].device)


def _cotangents(node: Node, like: Tensor, generator: torch.Generator) -> list[Tensor]:
    shells = (like.new_empty(m.shape, dtype=m.dtype) for m in node._input_metadata)
    return [noise_like(s, generator).requires_grad_(s.is_floating_point()) for s in shells]


def check_custom_functions(
    graph: Graph, rerun: Callable[[], Tensor] | None, leaves: Sequence[Tensor]
) -> None:
    """Refuses a custom function in `graph` whose backward autograd cannot follow.

    Args:
        rerun: Builds the graph again from the current values of `leaves`. With `None`, only the
            dependence on the cotangent is checked, which is all that a Jacobian product needs.
    """
    nodes = _custom_nodes(graph)
    if not nodes:
        return
    generator = torch.Generator().manual_seed(0)
    cotangents = [_cotangents(node, leaves[0], generator) for node in nodes]
    results = [_backward(node, given) for node, given in zip(nodes, cotangents, strict=True)]
    eps = torch.finfo(coarsest(graph)).eps
    tolerance = min(10 * eps ** (1 / 3), 0.25)
    for node, given, result in zip(nodes, cotangents, results, strict=True):
        # A backward is linear in its cotangent, so its derivative along it is itself.
        live = [cotangent for cotangent in given if cotangent.requires_grad]
        slopes = gradients([result], live, [result.detach()])
        along = sum(
            float((widened(s) * c.detach()).sum()) for s, c in zip(slopes, live, strict=True)
        )
        size = float(result.detach().square().sum())
        if abs(along - size) > tolerance * size:
            raise _refusal(node, "autograd cannot follow the cotangent through its backward")
    if rerun is None:
        return

    steps = [noise_like(x, generator) * _typical(x) * eps ** (1 / 3) / 4 for x in leaves]
    ups, downs = (_moved(rerun, leaves, steps, sign, nodes, cotangents) for sign in (1, -1))
    for node, result, up, down in zip(nodes, results, ups, downs, strict=True):
        value = result.detach()
        change = _smooth_change(up.whole, value, down.whole)
        slopes = gradients([result], leaves, [change])
        predicted = sum(float((widened(s) * d).sum()) for s, d in zip(slopes, steps, strict=True))
        size = float(change.square().sum())
        floor = float((4 * eps * value * change).abs().sum())
        if abs(predicted - size) > tolerance * size + floor:
            raise _refusal(
                node, "autograd's derivative of its backward differs from finite differences"
            )
        # In half precision the differences are too coarse to show this, the commonest fault.
        unseen = _smooth_change(up.by_constants, value, down.by_constants)
        if float(unseen.square().sum()) > _LARGEST_UNSEEN**2 * size > 0:
            raise _refusal(node, _INTERMEDIATE)


class _Moved(NamedTuple):
    """A node's backward at other parameters, and with only its saved constants taken from there."""

    whole: Tensor
    by_constants: Tensor


def _moved(
    rerun: Callable[[], Tensor],
    leaves: Sequence[Tensor],
    steps: list[Tensor],
    sign: int,
    nodes: list[Node],
    cotangents: list[list[Tensor]],
) -> list[_Moved]:
    def form(node: Node) -> list[Any]:
        return [type(node), *(output.shape for output in node._input_metadata)]

    with replaced_values((x, x.detach() + sign * d) for x, d in zip(leaves, steps, strict=True)):
        root = rerun()
        others = _custom_nodes(walk(root))
        for node, other in zip_longest(nodes, others):
            if node is None or other is None or form(node) != form(other):
                raise _refusal(node or other, _CHANGING)
        wholes = [_backward(*pair).detach() for pair in zip(others, cotangents, strict=True)]
    found = []
    for node, other, given, whole in zip(nodes, others, cotangents, wholes, strict=True):
        pairs = zip(_constants(node), _constants(other), strict=False)
        with replaced_values((old, new) for old, new in pairs if old.shape == new.shape):
            by_constants = _backward(node, given).detach()
        if whole.shape != by_constants.shape:
            raise _refusal(node, _CHANGING)
        found.append(_Moved(whole, by_constants))
    return found


def _smooth_change(above: Tensor, value: Tensor, below: Tensor) -> Tensor:
    """The central difference, or zero at a kink of the function."""
    up, down = above - value, value - below
    return torch.where((up - down).abs() < 0.5 * (up + down).abs(), (up + down) / 2, 0)


def _constants(node: Node) -> list[Tensor]:
    """What the node has saved, and autograd does not follow."""
    held = [*node.saved_tensors, *vars(node).values()]
    tensors = (x for x in held if isinstance(x, Tensor))
    return [x for x in tensors if x.is_floating_point() and not x.requires_grad]


def check_existing_functions(graph: Graph, like: Tensor) -> None:
    """What can be checked when the graph cannot be built again."""
    check_custom_functions(graph, None, [like])
    for node in _custom_nodes(graph):
        if len(_constants(node)) > sum(source is None for source, _ in node.next_functions):
            raise _refusal(node, _INTERMEDIATE)


def _typical(tensor: Tensor) -> float:
    return float(widened(tensor.detach()).square().mean().sqrt()) or 0.1
