"""Products with a Jacobian."""

import torch
from torch import Tensor

from camber.compat.backpack.hessianfree.lop import Tensors, as_list, guarded_vjp
from camber.curvature.guards import differentiating_twice


def R_op(
    ys: Tensors, xs: Tensors, vs: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Jv for J = ∂ys/∂xs, as the derivative of Jᵀw in w: one tensor for each of `ys`.

    The graph is always retained. With `detach=False` the result can be differentiated.
    """
    outputs, inputs = as_list(ys), as_list(xs)
    with differentiating_twice(outputs, inputs, only_in_cotangent=detach):
        ws = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        return guarded_vjp(guarded_vjp(outputs, inputs, ws, False), ws, vs, detach)


def jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """`R_op` under another name."""
    return R_op(f, x, v, retain_graph, detach)
