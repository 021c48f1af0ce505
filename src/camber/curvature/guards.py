"""Guards for a graph that the user built, in which camber could replace no operation."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import Graph, Node, coarsest_dtype, kind, outputs, saved, walk
from camber.autograd.hooks import OwnHook, hooked_nodes, secure
from camber.autograd.second_order import second_order_safe
from camber.autograd.tensors import inner_product, noise_like
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError

_AVOIDS_ONEDNN = "camber.avoids_onednn"
_FEW_CHANNELS = 16


def guard(graph: Graph) -> None:
    """Makes all later backward passes through the graph safe, or refuses it."""
    secure(graph)
    for node in graph:
        if _trips_onednn(node) and _AVOIDS_ONEDNN not in node.metadata:
            node.metadata[_AVOIDS_ONEDNN] = True
            _run_without_onednn(node)


def _trips_onednn(node: Node) -> bool:
    """oneDNN's weight gradient is wrong, or crashes, for a strided 1 × 1 kernel on few channels."""
    if kind(node) != "Convolution" or max(saved(node, "stride")) == 1:
        return False
    source, index = node.next_functions[1]
    weight = saved(node, "weight") if source is None else outputs(source)[index]
    is_pointwise = all(size == 1 for size in weight.shape[2:])
    return weight.device.type == "cpu" and is_pointwise and weight.shape[1] < _FEW_CHANNELS


def _run_without_onednn(node: Node) -> None:
    """PyTorch chooses the backward kernel when the node runs, so the switch is off just then."""
    backend: Any = torch.backends.mkldnn
    before: list[bool] = []

    def turn_off(*gradients: Any) -> None:
        before.append(backend.enabled)
        backend.enabled = False

    def restore(*gradients: Any) -> None:
        backend.enabled = before.pop()

    node.register_prehook(OwnHook(turn_off))
    node.register_hook(OwnHook(restore))


@contextmanager
def differentiating_twice(
    roots: Sequence[Tensor], inputs: Sequence[Tensor], *, only_in_cotangent: bool = False
) -> Iterator[None]:
    """Within this, the vjp of `roots` in `inputs` has a right derivative, or is refused.

    Args:
        only_in_cotangent: Whether the vjp is differentiated in its cotangent alone, as for a
            product with the Jacobian. That needs no second derivative of the model.
    """
    with second_order_safe(*roots, variables=() if only_in_cotangent else inputs):
        graph = walk(*roots)
        guard(graph)
        if hooked := list(hooked_nodes(graph)):
            _require_differentiable_hooks(roots, inputs, hooked, coarsest_dtype(graph))
        yield


def _require_differentiable_hooks(
    roots: Sequence[Tensor], inputs: Sequence[Tensor], hooked: list[Node], dtype: torch.dtype
) -> None:
    """Refuses a hook that works on `gradient.data`, which autograd takes for a constant.

    A cotangent w that requires grad is sent back. Each nonzero gradient on the way must then
    require grad too. And as the vjp g is linear in w, its derivative along w must be g itself.
    """
    detached: list[bool] = []

    def note(found: Sequence[Tensor | None], *others: Any) -> None:
        detached.extend(bool(g.any()) for g in found if g is not None and not g.requires_grad)

    probes = [noise_like(root).requires_grad_() for root in roots]
    with ExitStack() as stack:
        for node in hooked:
            stack.callback(node.register_prehook(OwnHook(note)).remove)
            stack.callback(node.register_hook(OwnHook(note)).remove)
        found = gradients(roots, inputs, probes, create_graph=True)
    note(found)
    values = [gradient.detach() for gradient in found]
    size = inner_product(values, values)
    along = inner_product(gradients(found, probes, values), probes)
    if any(detached) or abs(along - size) > 4 * torch.finfo(dtype).eps ** 0.5 * size:
        raise CamberError(
            "A backward hook changes a gradient in a way that autograd cannot differentiate, as "
            "by returning or writing its `.data`. Have it work on the gradient itself."
        )
