"""Products with the curvature of one batch's summed loss.

All use reverse mode only, so that functions with a `custom_vjp` work.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from camber.jax.model import Batch, Model
from camber.jax.trees import Leaves, PyTree, ravel, unravel, widen

Linear = Callable[[PyTree], PyTree]
Curvature = Callable[[Model, Leaves, Batch], Linear]


def transposed(linear: Linear, like: PyTree) -> Linear:
    """The transpose of a linear function whose argument is shaped as `like`."""
    _, vjp = jax.vjp(linear, jax.tree.map(jnp.zeros_like, like))
    return lambda vector: vjp(vector)[0]


def hessian(model: Model, params: Leaves, batch: Batch) -> Linear:
    _, vjp = jax.vjp(lambda point: jax.grad(model.total)(point, batch), params)
    return lambda vector: vjp(vector)[0]


def gauss_newton(model: Model, params: Leaves, batch: Batch) -> Linear:
    output, vjp, loss_hessian = model.split(params, batch)
    jvp = transposed(vjp, output)
    return lambda vector: vjp(loss_hessian(jvp(vector)))


def empirical_fisher(model: Model, params: Leaves, batch: Batch) -> Linear:
    """Σ gₙ⟨gₙ, v⟩ as a jvp and a vjp of the losses, so that no gradient gₙ is formed."""
    losses, vjp = jax.vjp(lambda point: model.losses(point, batch), params)
    jvp = transposed(lambda cotangent: vjp(cotangent)[0], losses)
    return lambda vector: vjp(jvp(vector))[0]


def multiply(
    model: Model, params: Leaves, batch: Batch, vectors: jax.Array, *, curvature: Curvature
) -> jax.Array:
    """The (P, k) product with (P, k) vectors."""
    linear = curvature(model, params, batch)

    def product(vector: jax.Array) -> jax.Array:
        return ravel(widen(linear(unravel(vector, params))))

    if vectors.shape[1] == 1:
        return product(vectors[:, 0])[:, None]
    return jax.vmap(product)(vectors.T).T
