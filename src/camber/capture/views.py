"""Replays the nodes that only rearrange a parameter on its way to a use."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from camber.autograd.graph import COPIES, RESHAPES, Node, kind, output_shape, saved


def _slice(node: Node, view: Tensor, output: int) -> Tensor:
    before = (slice(None),) * (saved(node, "dim") % view.ndim)
    return view[(*before, slice(saved(node, "start"), saved(node, "end"), saved(node, "step")))]


def _split(sizes: str, node: Node, view: Tensor, output: int) -> Tensor:
    return view.split(saved(node, sizes), saved(node, "dim"))[output]


def _transpose(node: Node, view: Tensor, output: int) -> Tensor:
    return view.transpose(saved(node, "dim0"), saved(node, "dim1"))


def _reshape(node: Node, view: Tensor, output: int) -> Tensor | None:
    reshaped = view.reshape(output_shape(node))
    shares_memory = reshaped.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()
    return reshaped if shares_memory else None


_VIEWS: dict[str, Callable[[Node, Tensor, int], Tensor | None]] = {
    **dict.fromkeys(COPIES, lambda node, view, output: view),
    **dict.fromkeys(RESHAPES, _reshape),
    "T": lambda node, view, output: view.t(),
    "Transpose": _transpose,
    "Permute": lambda node, view, output: view.permute(saved(node, "dims")),
    "Slice": _slice,
    "Select": lambda node, view, _: view.select(saved(node, "dim"), saved(node, "index")),
    "Unbind": lambda node, view, output: view.select(saved(node, "dim"), output),
    "Split": partial(_split, "split_size"),
    "SplitWithSizes": partial(_split, "split_sizes"),
}


def replay(node: Node, view: Tensor, outputs: set[int]) -> dict[int, Tensor]:
    """These outputs of the node as views of its input. Empty if they are no such thing."""
    name = kind(node)
    if name == "Expand" and output_shape(node) == tuple(view.shape):
        return {0: view}
    found = {index: _VIEWS[name](node, view, index) for index in outputs if name in _VIEWS}
    return {index: view for index, view in found.items() if view is not None}
