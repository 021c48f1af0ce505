"""The three functions of `optax.second_order`, with the same arguments and results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from camber.base.errors import InvalidArgument
from camber.base.float32 import in_full_float32
from camber.jax.diagonals import hessian_diagonal
from camber.jax.trees import PyTree, ravel, unravel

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
    gradient = jax.grad(lambda point: loss(jax.tree.unflatten(structure, point), inputs, targets))
    return jax.tree.unflatten(
        structure, jax.jvp(gradient, [leaves], [unravel(ravel(parts), leaves)])[1]
    )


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
    return ravel(
        hessian_diagonal(
            lambda point: loss(jax.tree.unflatten(structure, point), inputs, targets), leaves
        )
    )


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
    gradient = jax.grad(negative_log_likelihood)(params, inputs, targets)
    return ravel(jax.tree.leaves(gradient)) ** 2
