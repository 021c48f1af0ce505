"""Products with the Hessian."""

from torch import Tensor

from camber.autograd.second_order import second_order_safe
from camber.compat.backpack.hessianfree.lop import L_op, Tensors, as_list


def hessian_vector_product(
    f: Tensor, params: Tensors, v: Tensors, grad_params: Tensors | None = None, detach: bool = True
) -> tuple[Tensor, ...]:
    """The Hessian of the scalar `f` in `params` times `v`, the terms between parameters included.

    Args:
        f: A scalar with a graph.
        params: Tensors of that graph.
        v: One tensor shaped like each of them.
        grad_params: The gradient from `create_graph=True`, if it is at hand.
        detach: Whether the result comes without a graph.
    """
    variables = as_list(params)
    with second_order_safe(f, variables=variables):
        slopes = L_op(f, variables, None, detach=False) if grad_params is None else grad_params
        return L_op(slopes, variables, v, detach=detach)
