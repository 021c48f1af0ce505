"""Checks that a user's `torch.autograd.Function` can be differentiated twice.

Autograd takes whatever such a backward computes without a graph for a constant, and so gives a
wrong second derivative with no error. Each backward is therefore compared with finite differences,
on its own, so that kinks elsewhere in the model do not matter and the culprit has a name.

Finite differences in the parameters show every such fault, but half precision is too coarse for
them. So the backward is also replayed in float64, which shows the two common faults: a saved
tensor that is used without a graph, and a saved intermediate result.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from camber.autograd.graph import (
    Graph,
    Node,
    coarsest_dtype,
    is_custom,
    kind,
    outputs,
    python_function,
    run_node,
    upstream,
    walk,
    zeros_for,
)
from camber.autograd.hooks import copies
from camber.autograd.tensors import inner_product, noise_like, replaced_values, widened
from camber.autograd.vjp import gradients
from camber.base.autocast import callers_autocast, without_autocast
from camber.base.errors import CamberError

_CHANGING = "it cannot be checked, as the graph changes with the parameters"
_INTERMEDIATE = "it saves an intermediate result, which autograd cannot follow"
_LARGEST_UNSEEN = 0.05  # The share of a second derivative that autograd may miss in a replay.


def _run_backward(node: Node, cotangents: Sequence[Tensor], context: Any = None) -> Tensor:
    """The node's input gradients as one differentiable vector."""
    if python_function(node):
        results = type(node).apply(context or node, *copies(cotangents))
        results = results if isinstance(results, tuple) else (results,)
        needs = node.needs_input_grad
    else:
        results = run_node(node, *copies(cotangents))
        needs = [source is not None for source, _ in node.next_functions]
    wanted = zip(results, needs, strict=False)
    parts = [widened(g).flatten() for g, needed in wanted if needed and g is not None]
    device = cotangents[0].device
    return torch.cat([part.to(device) for part in parts] or [torch.zeros(0, device=device)])


def _held_tensors(node: Node) -> dict[int | str, Tensor]:
    """The real tensors among its `saved_tensors`, by position, and its attributes, by name."""
    if not python_function(node):  # What C++ saves cannot be read.
        return {}
    held: dict[Any, Any] = {**dict(enumerate(node.saved_tensors)), **vars(node)}
    return {key: x for key, x in held.items() if isinstance(x, Tensor) and x.is_floating_point()}


class _Context:
    """A node's `ctx`, with some of its `_held_tensors` replaced."""

    _fwd_used_autocast = False  # Otherwise `torch.amp.custom_bwd` would narrow the types again.

    def __init__(self, node: Node, values: Mapping[int | str, Tensor]) -> None:
        self._camber_node = node
        self.saved_tensors = tuple(values.get(i, x) for i, x in enumerate(node.saved_tensors))
        vars(self).update({key: x for key, x in values.items() if isinstance(key, str)})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._camber_node, name)


class _Replay:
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
        self._held = {key: leaf(x) for key, x in _held_tensors(self._node).items()}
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
        return _run_backward(self._node, self._cotangents, context)


def _custom_nodes(graph: Graph) -> list[Node]:
    return list(filter(is_custom, graph))


def _refusal(node: Node, fault: str) -> CamberError:
    return CamberError(
        f"The autograd.Function {kind(node).removesuffix(' (custom)')} has no usable second "
        f"derivative: {fault}. Write its backward with differentiable operations on its saved "
        "inputs or outputs, without once_differentiable, or replace it by plain PyTorch code."
    )


def autocast_for_backward(graph: Graph) -> AbstractContextManager[None]:
    """Turns autocast off, unless a custom function in half precision may rely on the caller's."""
    is_half = coarsest_dtype(_custom_nodes(graph)).itemsize < 4
    return callers_autocast() if is_half else without_autocast()


def _cotangents(node: Node) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    shells = map(zeros_for, outputs(node))
    return [noise_like(s, generator).requires_grad_(s.is_floating_point()) for s in shells]


def _tolerance(eps: float) -> float:
    return min(10 * eps ** (1 / 3), 0.25)


def check_custom_functions(
    graph: Graph, rerun: Callable[[], Tensor] | None, leaves: Sequence[Tensor]
) -> None:
    """Refuses a custom function in `graph` whose backward autograd cannot follow.

    Args:
        rerun: Builds the graph again from the current values of `leaves`. With `None`, only the
            dependence on the cotangent is checked, which is all that a Jacobian product needs.
    """
    nodes = _custom_nodes(graph)
    for node in nodes:
        _check_cotangent(node)
    if rerun is None or not nodes:
        return
    eps = torch.finfo(coarsest_dtype(upstream(graph, nodes))).eps
    generator = torch.Generator().manual_seed(1)
    steps = [noise_like(x, generator) * _typical(x) * eps ** (1 / 3) / 4 for x in leaves]
    ups, downs = (_moved(rerun, leaves, steps, sign, nodes) for sign in (1, -1))
    for node, (above, held_above), (below, held_below) in zip(nodes, ups, downs, strict=True):
        cotangents = _cotangents(node)
        result = _run_backward(node, cotangents)
        if not above.shape == result.shape == below.shape:
            raise _refusal(node, _CHANGING)
        change = _smooth_change(above, result, below)
        _compare(node, result, change, leaves, steps, eps)
        if not python_function(node):  # C++ cannot be replayed.
            continue
        replay = _Replay(node, cotangents)
        _check_saved_variables(node, replay)
        unseen = _smooth_change(replay.at(held_above), replay.result, replay.at(held_below))
        noise = 4 * replay.eps * float(replay.result.detach().norm())
        if float(unseen.norm()) > _LARGEST_UNSEEN * float(change.norm()) + noise:
            raise _refusal(node, _INTERMEDIATE)


def check_existing_functions(graph: Graph, variables: Sequence[Tensor]) -> None:
    """What can be checked when the graph cannot be built again.

    Args:
        variables: The tensors in which second derivatives are taken.
    """
    for node in _custom_nodes(graph):
        _check_cotangent(node)
        if len(_constants(node)) > sum(source is None for source, _ in node.next_functions):
            raise _refusal(node, _INTERMEDIATE)
        earlier = upstream(graph, [source for source, _ in node.next_functions])
        if any(get_gradient_edge(x).node in earlier for x in variables if x.requires_grad):
            if not python_function(node):
                raise _refusal(node, "C++ can be checked only through camber.Objective")
            _check_saved_variables(node, _Replay(node, _cotangents(node)))


def _check_cotangent(node: Node) -> None:
    """A backward b(u) is linear in the cotangent u, so autograd must find that b′(u) u = b(u)."""
    given = _cotangents(node)
    result, live = _run_backward(node, given), [x for x in given if x.requires_grad]
    if any(kind(inner) == "Error" for inner in walk(result)):
        raise _refusal(node, "it is marked once_differentiable")
    inputs = [source for source, _ in node.next_functions if source is not None]
    along, size = inner_product(gradients([result], live, [result.detach()]), live), _size(result)
    if abs(along - size) > _tolerance(torch.finfo(coarsest_dtype([node, *inputs])).eps) * size:
        raise _refusal(node, "autograd cannot follow the cotangent through its backward")


def _check_saved_variables(node: Node, replay: _Replay) -> None:
    # Relative steps leave each entry in its domain.
    generator, variables = torch.Generator().manual_seed(1), replay.variables
    dense = {key: x for key, x in variables.items() if x.layout == torch.strided}
    size = replay.eps ** (1 / 3) / 4
    steps = {key: size * x.detach() * noise_like(x, generator) for key, x in dense.items()}
    above, below = (
        replay.at({key: x + sign * steps[key] for key, x in dense.items()}) for sign in (1, -1)
    )
    change = _smooth_change(above, replay.result, below)
    _compare(node, replay.result, change, list(dense.values()), list(steps.values()), replay.eps)


def _compare(
    node: Node,
    result: Tensor,
    change: Tensor,
    leaves: Sequence[Tensor],
    steps: Sequence[Tensor],
    eps: float,
) -> None:
    """Whether autograd foretells the `change` of a backward's `result` over these `steps`."""
    predicted, size = inner_product(gradients([result], leaves, [change]), steps), _size(change)
    floor = float((4 * eps * result.detach() * change).abs().sum())
    if abs(predicted - size) > _tolerance(eps) * size + floor:
        raise _refusal(
            node, "autograd's derivative of its backward differs from finite differences"
        )


def _moved(
    rerun: Callable[[], Tensor],
    leaves: Sequence[Tensor],
    steps: list[Tensor],
    sign: int,
    nodes: list[Node],
) -> list[tuple[Tensor, dict[int | str, Tensor]]]:
    """Each node's backward and its saved constants, at other parameters."""

    def form(node: Node) -> list[Any]:
        return [kind(node), *(output.shape for output in outputs(node))]

    found = []
    with replaced_values((x, x.detach() + sign * d) for x, d in zip(leaves, steps, strict=True)):
        root = rerun()
        for node, other in zip_longest(nodes, _custom_nodes(walk(root))):
            if node is None or other is None or form(node) != form(other):
                raise _refusal(node or other, _CHANGING)
            found.append((_run_backward(other, _cotangents(other)).detach(), _constants(other)))
    return found


def _smooth_change(above: Tensor, value: Tensor, below: Tensor) -> Tensor:
    """The central difference, or zero at a kink of the function."""
    up, down = (above - value).detach(), (value - below).detach()
    return torch.where((up - down).abs() < 0.5 * (up + down).abs(), (up + down) / 2, 0)


def _constants(node: Node) -> dict[int | str, Tensor]:
    """What the node has saved, and autograd does not follow."""
    return {key: x for key, x in _held_tensors(node).items() if not x.requires_grad}


def _size(vector: Tensor) -> float:
    return float(vector.detach().square().sum())


def _typical(tensor: Tensor) -> float:
    return float(widened(tensor.detach()).square().mean().sqrt()) or 0.1
