"""Products with the Hessian."""

from torch import Tensor

from camber.compat.backpack.hessianfree.lop import Tensors, as_list, guarded_vjp
from camber.curvature.guards import differentiating_twice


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
    with differentiating_twice([f], variables):
        if grad_params is None:
            grad_params = guarded_vjp(f, variables, None, False)
        return guarded_vjp(grad_params, variables, v, detach)
