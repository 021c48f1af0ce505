"""Reading an autograd graph: its nodes, their outputs, and what they saved."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge

Node = Any
Graph = dict[Node, tuple[tuple[Node, int], ...]]
"""Maps each node to its inputs, as pairs of the node that made the input and its output index."""
Consumers = dict[Node, list[tuple[Node, int, int]]]
"""Maps each node to those that take an output of it: (consumer, operand position, output index)."""

RESHAPES = frozenset({"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"})
COPIES = frozenset({"Alias", "Clone", "ToCopy"})
REARRANGEMENTS = RESHAPES | COPIES | {"T", "Transpose", "Permute", "Slice", "Select"}
BATCH_NORMS = frozenset({"NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"})

_CPP_FUNCTION = "torch::autograd::CppNode<"


def kind(node: Node) -> str:
    """The operation of a node: `"Addmm"` for an `AddmmBackward0`.

    The kind of any `torch.autograd.Function` ends in " (custom)", whatever the function is called,
    so it never equals that of a built-in node.
    """
    return _kind_of_class(node.__class__) or _kind_of_name(node.name())


@cache
def _kind_of_class(cls: Any) -> str | None:
    if function := getattr(cls, "_forward_cls", None):
        return f"{function.__name__} (custom)"
    # Nodes that have no Python class of their own share this one.
    return None if cls.__name__ == "CppFunction" else operation_named(cls.__name__)


def _kind_of_name(name: str) -> str:
    if name.startswith(_CPP_FUNCTION):
        return f"{name.removeprefix(_CPP_FUNCTION).removesuffix('>')} (custom)"
    return operation_named(name.rpartition("::")[2])


def operation_named(name: str) -> str:
    """The kind for a built-in node's name."""
    return name.rstrip("0123456789").removesuffix("Backward")


def python_function(node: Node) -> type | None:
    """The `torch.autograd.Function` class that made the node, if one did."""
    return getattr(node, "_forward_cls", None)


def is_custom(node: Node) -> bool:
    """Whether the node's backward is the user's code, in Python or in C++."""
    if (function := python_function(node)) is None:
        return kind(node).endswith("(custom)")
    # Module hooks hang on a function of PyTorch's that passes its cotangents through.
    return not function.__module__.startswith(("camber.", "torch.nn.modules._functions"))


def outputs(node: Node) -> tuple[Any, ...]:
    """The `shape`, `dtype` and `device` of each output of the node's forward operation."""
    return node._input_metadata


def zeros_for(output: Any) -> Tensor:
    """Zeros like one of the `outputs` of a node."""
    return torch.zeros(output.shape, dtype=output.dtype, device=output.device)


def output_shape(node: Node, index: int = 0) -> tuple[int, ...]:
    return tuple(outputs(node)[index].shape)


def is_complex(node: Node) -> bool:
    return any(output.dtype.is_complex for output in outputs(node))


def creation_order(node: Node) -> int:
    return node._sequence_nr()


def next_creation_order() -> int:
    """That of the next node that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


def saved(node: Node, name: str, *default: Any) -> Any:
    """A tensor or a setting that a built-in node saved, by its name in PyTorch's derivatives."""
    value = getattr(node, f"_saved_{name}", *default)
    if isinstance(value, tuple):
        return tuple(map(_signed, value))
    return _signed(value)


def _signed(value: Any) -> Any:
    """Nodes report a negative integer as its unsigned 64-bit twin."""
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def own_saved(node: Node) -> Iterator[tuple[Any, Tensor]]:
    """Each tensor that the node holds itself, and the handle with which to `register_hooks`."""
    for field in _saved_tensor_fields(node.__class__):
        try:
            handles = getattr(node, f"_raw{field}")
            handles = handles if isinstance(handles, tuple) else (handles,)
            if any(handle.unpack_hook is not None for handle in handles):
                continue
            values = getattr(node, _reader(field))
        except RuntimeError:
            continue  # It was overwritten or freed. A backward pass that needs it raises that too.
        pairs = zip(handles, values if isinstance(values, tuple) else (values,), strict=True)
        yield from ((handle, value) for handle, value in pairs if value is not None)


def copy_saved(graph: Graph, is_affected: Callable[[Tensor], bool]) -> None:
    """Gives the graph its own copy of each saved tensor that `is_affected` selects."""
    for node in graph:
        for handle, value in own_saved(node):
            if is_affected(value):
                handle.register_hooks(lambda x: x.detach().clone(), lambda x: x)
        for name, value in list(vars(node).items()) if python_function(node) else ():
            if isinstance(value, Tensor) and is_affected(value):
                setattr(node, name, value.clone())


def unpacks_by_hook(node: Node) -> bool:
    """Whether reading a tensor that the node saved runs Python code, as under a checkpoint."""
    found = (getattr(node, f"_raw{field}") for field in _saved_tensor_fields(node.__class__))
    handles = (x for own in found for x in (own if isinstance(own, tuple) else (own,)))
    return any(handle.unpack_hook is not None for handle in handles)


@cache
def _saved_tensor_fields(cls: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(cls) if name.startswith("_raw_saved_")]


def _reader(field: str) -> str:
    return "saved_tensors" if field == "_saved_tensors" else field


def _call(node: Node, cotangents: Sequence[Tensor | None]) -> Any:
    """Calls a node that is written in C++, for all its gradients.

    Within `autograd.grad`, as when a product is differentiated, such a node leaves out what that
    pass does not need. So it is then called from a pass of its own, which asks for everything.
    """
    if torch._C._current_graph_task_id() < 0:
        return node(*cotangents)
    results, is_recording = [], torch.is_grad_enabled()

    def run(_: Tensor) -> None:
        with torch.set_grad_enabled(is_recording):
            results.append(node(*cotangents))

    leaf = torch.empty(0, device="cpu", requires_grad=True)
    leaf.register_hook(run)
    # `backward()` refuses to run under `torch.vmap`.
    Variable._execution_engine.run_backward(
        (leaf,), (leaf.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
    return results[0]


def run_node(node: Node, *cotangents: Tensor | None) -> tuple[Any, ...]:
    """The gradients at the node's inputs, not yet summed over the axes that were broadcast."""
    results = node.apply(*cotangents) if python_function(node) else _call(node, cotangents)
    results = results if isinstance(results, tuple) else (results,)
    if python_function(node):
        return results
    # A built-in node may give None for zeros, as the 0-norm does.
    return tuple(
        zeros_for(outputs(source)[index]) if found is None and source is not None else found
        for found, (source, index) in zip(results, node.next_functions, strict=True)
    )


def step_back(
    node: Node, cotangents: Sequence[Tensor | None]
) -> Iterator[tuple[tuple[Node, int], Tensor]]:
    """Each input's edge with its gradient, as autograd's engine hands it on. It runs no hooks."""
    edges = node.next_functions
    if python_function(node):
        # PyTorch hides whether a function wants zeros, and shows an output of `None` as a scalar.
        forms = zip(cotangents, outputs(node), strict=True)
        filled = (zeros_for(form) if x is None else x for x, form in forms)
        results = run_node(node, *(cotangents if hasattr(node, "takes_none") else filled))
        results = tuple(
            x for x, needs in zip(results, node.needs_input_grad, strict=False) if needs
        )
        edges = [edge for edge in edges if edge[0] is not None]
    else:
        results = _call(node, cotangents)
        results = results if isinstance(results, tuple) else (results,)
    for (source, index), gradient in zip(edges, results, strict=True):
        if source is not None and gradient is not None:
            form = outputs(source)[index]
            yield (source, index), gradient.sum_to_size(form.shape).to(form.device, form.dtype)


def walk(*roots: Tensor) -> Graph:
    """Each node behind `roots`, in an order that depends only on the graph's structure."""
    pending: list[Node] = [get_gradient_edge(root).node for root in roots if root.requires_grad]
    found: Graph = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = inputs = node.next_functions
            pending += [source for source, _ in inputs]
    return found


def find_consumers(graph: Graph) -> Consumers:
    found = defaultdict(list)
    for node, inputs in graph.items():
        for position, (source, output) in enumerate(inputs):
            if source is not None:
                found[source].append((node, position, output))
    return dict(found)


def reachable(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    pending, found = list(starts), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += following(node)
    return found


def upstream(graph: Graph, nodes: Iterable[Node]) -> set[Node]:
    """These nodes, and all that their inputs come from."""
    return reachable(nodes, lambda node: (source for source, _ in graph[node]))


def downstream(consumers: Consumers, nodes: Iterable[Node]) -> set[Node]:
    """The nodes that depend on one of `nodes`."""

    def takers(node: Node) -> Iterable[Node]:
        return (taker for taker, _, _ in consumers.get(node, ()))

    return reachable((taker for node in nodes for taker in takers(node)), takers)


def leaf_nodes(graph: Graph) -> dict[int, Node]:
    """The node of each leaf tensor in the graph, by the tensor's `id`."""
    ends = (node for node, inputs in graph.items() if not inputs)
    return {id(node.variable): node for node in ends if kind(node) == "AccumulateGrad"}


def depends_on(root: Tensor, leaves: Iterable[Tensor]) -> bool:
    return root.requires_grad and not leaf_nodes(walk(root)).keys().isdisjoint(map(id, leaves))


def coarsest_dtype(nodes: Iterable[Node]) -> torch.dtype:
    """The least precise type that the nodes give. A model may cast on its own, as autocast does."""
    dtypes = {output.dtype for node in nodes for output in outputs(node)}
    real = (dtype for dtype in dtypes if dtype.is_floating_point)
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
