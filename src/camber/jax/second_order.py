"""The three functions of `optax.second_order`, with the same arguments and results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from camber.base.errors import InvalidArgument
from camber.base.float32 import in_full_float32
from camber.jax.diagonals import hessian_diagonal
from camber.jax.tracing.graph import trace
from camber.jax.tracing.softmax import stabilised
from camber.jax.trees import Leaves, PyTree, ravel, unravel

ScalarLoss = Callable[[PyTree, Any, Any], jax.Array]


@in_full_float32
def hvp(loss: ScalarLoss, v: PyTree, params: PyTree, inputs: Any, targets: Any) -> PyTree:
    """The product of the Hessian with a vector (Pearlmutter 1994).

    Args:
        loss: `(params, inputs, targets) -> scalar`.
        v: A (P,) vector in the order of `ravel_pytree`, or a pytree like `params`.
        params: Where the Hessian is taken.
        inputs: Passed to `loss`.
        targets: Passed to `loss`.

    Returns:
        A pytree like `params`.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, params))
    parts, given = jax.tree.flatten(v)
    shapes = [jnp.shape(part) for part in parts]
    size = sum(leaf.size for leaf in leaves)
    if shapes != [(size,)] and (given, shapes) != (structure, [leaf.shape for leaf in leaves]):
        raise InvalidArgument(
            f"v must have shape ({size},) or be a pytree like params; its shapes are {shapes}."
        )
    function = _accurate(loss, structure, leaves, inputs, targets)
    _, vjp = jax.vjp(jax.grad(function), leaves)  # a custom_vjp has no forward mode
    return jax.tree.unflatten(structure, vjp(unravel(ravel(parts), leaves))[0])


@in_full_float32
def hessian_diag(loss: ScalarLoss, params: PyTree, inputs: Any, targets: Any) -> jax.Array:
    """The exact diagonal of the Hessian, in memory linear in P.

    Args:
        loss: `(params, inputs, targets) -> scalar`.
        params: Where the Hessian is taken.
        inputs: Passed to `loss`.
        targets: Passed to `loss`.

    Returns:
        A (P,) vector in the order of `ravel_pytree`.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, params))
    return ravel(hessian_diagonal(_accurate(loss, structure, leaves, inputs, targets), leaves))


@in_full_float32
def fisher_diag(
    negative_log_likelihood: ScalarLoss, params: PyTree, inputs: Any, targets: Any
) -> jax.Array:
    """The square of the gradient of the whole batch, as optax defines it.

    For more than one sample this is not the diagonal of a Fisher matrix. That of the empirical
    Fisher is `camber.SecondMoment`, and that of the Fisher is `camber.DiagGGN`.

    Args:
        negative_log_likelihood: `(params, inputs, targets) -> scalar`.
        params: Where the gradient is taken.
        inputs: Passed to the function.
        targets: Passed to the function.

    Returns:
        A (P,) vector in the order of `ravel_pytree`.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, params))
    function = _accurate(negative_log_likelihood, structure, leaves, inputs, targets)
    return ravel(jax.grad(function)(leaves)) ** 2


def _accurate(
    loss: ScalarLoss, structure: Any, leaves: Leaves, inputs: Any, targets: Any
) -> Callable[[Leaves], jax.Array]:
    """The loss as a function of the leaves, with its softmaxes in their accurate form."""

    def function(point: Leaves) -> jax.Array:
        return loss(jax.tree.unflatten(structure, point), inputs, targets)

    try:
        graph = stabilised(trace(function, leaves))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return function  # it needs concrete values, so it can only be differentiated as it runs
    return lambda point: graph(*point)[0]
