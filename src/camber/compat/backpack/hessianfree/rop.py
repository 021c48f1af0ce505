"""Products with a Jacobian."""

import torch
from torch import Tensor

from camber.autograd.second_order import second_order_safe
from camber.compat.backpack.hessianfree.lop import L_op, Tensors, as_list


def R_op(
    ys: Tensors, xs: Tensors, vs: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Jv for J = ∂ys/∂xs, as the derivative of Jᵀw in w: one tensor for each of `ys`.

    The graph is always retained. With `detach=False` the result can be differentiated.
    """
    outputs = as_list(ys)
    with second_order_safe(*outputs):
        ws = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        return L_op(L_op(outputs, xs, ws, detach=False), ws, vs, detach=detach)


def jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """`R_op` under another name."""
    return R_op(f, x, v, retain_graph, detach)
