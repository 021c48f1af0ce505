"""Replays the nodes that only rearrange a parameter on its way to a use."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from camber.objective.nodes import COPIES, RESHAPES, Node, kind, output_shape


def signed(value: int) -> int:
    """Nodes report a negative integer as its unsigned twin."""
    return value - 2**64 if value >= 2**63 else value


def _slice(node: Node, view: Tensor, output: int) -> Tensor:
    start, stop = [
        None if end is None else signed(end) for end in (node._saved_start, node._saved_end)
    ]
    before = (slice(None),) * (signed(node._saved_dim) % view.ndim)
    return view[(*before, slice(start, stop, node._saved_step))]


def _split(sizes: str, node: Node, view: Tensor, output: int) -> Tensor:
    return view.split(getattr(node, sizes), signed(node._saved_dim))[output]


def _transpose(node: Node, view: Tensor, output: int) -> Tensor:
    return view.transpose(signed(node._saved_dim0), signed(node._saved_dim1))


def _reshape(node: Node, view: Tensor, output: int) -> Tensor | None:
    reshaped = view.reshape(output_shape(node))
    shares_memory = reshaped.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()
    return reshaped if shares_memory else None


_VIEWS: dict[str, Callable[[Node, Tensor, int], Tensor | None]] = {
    **dict.fromkeys(COPIES, lambda node, view, output: view),
    **dict.fromkeys(RESHAPES, _reshape),
    "T": lambda node, view, output: view.t(),
    "Transpose": _transpose,
    "Permute": lambda node, view, output: view.permute(*map(signed, node._saved_dims)),
    "Slice": _slice,
    "Select": lambda node, view, _: view.select(signed(node._saved_dim), signed(node._saved_index)),
    "Unbind": lambda node, view, output: view.select(signed(node._saved_dim), output),
    "Split": partial(_split, "_saved_split_size"),
    "SplitWithSizes": partial(_split, "_saved_split_sizes"),
}


def replay(node: Node, view: Tensor, outputs: set[int]) -> dict[int, Tensor]:
    """These outputs of the node as views of its input. Empty if they are no such thing."""
    name = kind(node)
    if name == "Expand" and output_shape(node) == tuple(view.shape):
        return {0: view}
    found = {index: _VIEWS[name](node, view, index) for index in outputs if name in _VIEWS}
    return {index: view for index, view in found.items() if view is not None}
