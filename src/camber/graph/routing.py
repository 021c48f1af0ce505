"""Where the data may decide which sample a row serves. There, ownership is found on every batch."""

from collections.abc import Iterator

from camber.objective.nodes import Graph, Node, kind, output_shape

_SELECTING = (
    "Index", "Gather", "Scatter", "Sort", "Topk", "MaskedSelect", "Take", "Put", "Pack",
    "Embedding", "Sparse", "RepeatInterleave", "Cdist", "(custom)",
)  # fmt: skip
_BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Where", "MaskedFill", "Maximum", "Minimum", "Expand", "Repeat",
)  # fmt: skip


def routed_inputs(graph: Graph, node: Node, samples: int) -> Iterator[Node]:
    """The inputs of a node whose rows it selects, or offers to all samples for a later choice."""
    name, inputs = kind(node), graph[node]
    if any(word in name for word in _SELECTING) and "Pool" not in name:
        yield from (source for source, _ in inputs)
    elif name in ("Mm", "Addmm", "Bmm"):
        (left, _), (right, _) = inputs[-2:]
        shape = output_shape(node)
        if name != "Bmm" or shape[0] == 1 or left is None:  # rows of the right one are mixed
            yield right
        if (name == "Bmm" and right is None) or shape[-1] == samples != shape[-2]:
            yield left
    elif name in _BROADCASTING:
        shape = output_shape(node)
        for source, index in inputs:
            own = () if source is None else output_shape(source, index)
            sizes = zip((1,) * (len(shape) - len(own)) + own, shape, strict=True)
            if any(a < b and (axis == 0 or b == samples) for axis, (a, b) in enumerate(sizes)):
                yield source
