"""Products with a transposed Jacobian."""

from collections.abc import Iterable
from contextlib import nullcontext

from torch import Tensor

from camber.autograd.custom_functions import autocast_for_backward
from camber.autograd.graph import walk
from camber.autograd.vjp import gradients
from camber.base.float32 import in_full_float32
from camber.curvature.guards import differentiating_twice, guard

Tensors = Tensor | Iterable[Tensor]


def as_list(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@in_full_float32
def guarded_vjp(ys: Tensors, xs: Tensors, ws: Tensors | None, detach: bool) -> tuple[Tensor, ...]:
    """`L_op`, for a caller that has made sure of the second derivative."""
    outputs, cotangents = as_list(ys), None if ws is None else as_list(ws)
    graph = walk(*outputs)
    guard(graph)
    with autocast_for_backward(graph):
        products = gradients(outputs, as_list(xs), cotangents, create_graph=not detach)
    return tuple(product.detach() if detach else product for product in products)


def L_op(
    ys: Tensors, xs: Tensors, ws: Tensors | None, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Jᵀw for J = ∂ys/∂xs: one tensor for each of `xs`, with zeros for an unused one.

    The graph is always retained. With `detach=False` the result can be differentiated.
    """
    outputs, inputs = as_list(ys), as_list(xs)
    with nullcontext() if detach else differentiating_twice(outputs, inputs):
        return guarded_vjp(outputs, inputs, ws, detach)


def transposed_jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """`L_op` under another name."""
    return L_op(f, x, v, retain_graph, detach)
