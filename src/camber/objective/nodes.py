"""Walking and differentiating an autograd graph."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from camber.base.errors import CamberError
from camber.objective.overwriting import refuse_writes, versions

Node = Any
Graph = dict[Node, tuple[tuple[Node, int], ...]]
"""Each node, with the node and the output index that each of its inputs comes from."""

RESHAPES = frozenset({"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"})
COPIES = frozenset({"Alias", "Clone", "ToCopy"})
REARRANGEMENTS = RESHAPES | COPIES | {"T", "Transpose", "Permute", "Slice", "Select"}

_kinds: dict[type, str] = {}


def kind(node: Node) -> str:
    """`Addmm` for an `AddmmBackward0`. A user's function never passes for a built-in one."""
    cls = type(node)
    if cls not in _kinds:
        name = cls.__name__.rstrip("0123456789").removesuffix("Backward")
        _kinds[cls] = f"{name} (custom)" if is_custom(node) else name
    return _kinds[cls]


def is_custom(node: Node) -> bool:
    """Whether the node belongs to a `torch.autograd.Function` that is not camber's own."""
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith("camber.")


def runs_python(node: Node) -> bool:
    return hasattr(node, "_forward_cls")


def run_node(node: Node, cotangent: Tensor) -> tuple[Any, ...]:
    """The gradients at the inputs of a node with one output, not yet summed over broadcasts."""
    results = node.apply(cotangent) if runs_python(node) else node(cotangent)
    return results if isinstance(results, tuple) else (results,)


def is_complex(node: Node) -> bool:
    return any(output.dtype.is_complex for output in node._input_metadata)


def output_shape(node: Node, index: int = 0) -> tuple[int, ...]:
    return tuple(node._input_metadata[index].shape)


def output_bytes(node: Node) -> int:
    """Of the outputs that have a regular shape."""
    regular = (output for output in node._input_metadata if not output.is_nested_tensor)
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in regular)


def walk(*roots: Tensor) -> Graph:
    """Each node behind `roots` with its inputs, in an order that follows from the structure."""
    pending: list[Node] = [get_gradient_edge(root).node for root in roots if root.requires_grad]
    found: Graph = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = inputs = node.next_functions
            pending += [source for source, _ in inputs]
    return found


def reachable(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    pending, found = list(starts), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += following(node)
    return found


def behind(graph: Graph, nodes: Iterable[Node]) -> set[Node]:
    """These nodes, and all that their inputs come from."""
    return reachable(nodes, lambda node: (source for source, _ in graph[node]))


@cache
def _saved_fields(cls: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"_saved_{name}" for name in names if hasattr(cls, f"_saved_{name}"))


def signature(graph: Graph, fields: tuple[str, ...]) -> int:
    """A hash of the node types, of how they are wired, and of some settings that they saved."""
    place = {node: index for index, node in enumerate(graph)}
    wiring = [(place.get(source), index) for inputs in graph.values() for source, index in inputs]
    settings = [getattr(node, f) for node in graph for f in _saved_fields(node.__class__, fields)]
    plain = [value for value in settings if not isinstance(value, Tensor)]
    return hash((tuple(map(type, graph)), tuple(wiring), tuple(plain)))


def depends_on(root: Tensor, leaves: Iterable[Tensor]) -> bool:
    wanted = set(map(id, leaves))
    return any(
        kind(node) == "AccumulateGrad" and id(node.variable) in wanted for node in walk(root)
    )


def pull_back(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor | None] | None = None,
    *,
    create_graph: bool = False,
    batched: bool = False,
) -> list[Tensor | None]:
    """`autograd.grad` that keeps the graph, takes constant outputs and gives dense tensors.

    Outputs and inputs are tensors or `GradientEdge`s.
    """
    live: list[Any] = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents or [None] * len(outputs), strict=True)
        if output is not None and getattr(output, "requires_grad", True)
    ]
    if not live or not inputs:
        return [None] * len(inputs)
    given = [cotangent for _, cotangent in live]
    before = versions(given)
    try:
        found = torch.autograd.grad(
            [output for output, _ in live],
            inputs,
            given,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
            is_grads_batched=batched,
        )
    except RuntimeError as error:
        if "derivative for" not in str(error):
            raise
        raise CamberError(
            f"PyTorch cannot differentiate this model as often as needed: {str(error).rstrip('.')}."
            " Write that operation with elementary ones, or choose `params` that come after it."
        ) from error
    refuse_writes(given, before)
    return [g.to_dense() if g is not None and g.layout != torch.strided else g for g in found]


def gradients(
    outputs: Sequence[Any],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None] | None = None,
    *,
    create_graph: bool = False,
) -> list[Tensor]:
    """`pull_back` to tensors, with zeros for those that are not used."""
    found = pull_back(outputs, inputs, cotangents, create_graph=create_graph)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]
