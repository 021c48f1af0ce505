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
    _, pull = jax.vjp(linear, jax.tree.map(jnp.zeros_like, like))
    return lambda vector: pull(vector)[0]


def hessian(model: Model, params: Leaves, batch: Batch) -> Linear:
    _, pull = jax.vjp(lambda point: jax.grad(model.total)(point, batch), params)
    return lambda vector: pull(vector)[0]


def gauss_newton(model: Model, params: Leaves, batch: Batch) -> Linear:
    output, pull, curve = model.split(params, batch)
    push = transposed(pull, output)
    return lambda vector: pull(curve(push(vector)))


def empirical_fisher(model: Model, params: Leaves, batch: Batch) -> Linear:
    """Σ gₙ⟨gₙ, v⟩ as a product with the Jacobian of the losses, which forms no gₙ."""
    losses, pull = jax.vjp(lambda point: model.losses(point, batch), params)
    push = transposed(lambda cotangent: pull(cotangent)[0], losses)
    return lambda vector: pull(push(vector))[0]


def multiply(
    model: Model, params: Leaves, batch: Batch, vectors: jax.Array, *, curvature: Curvature
) -> jax.Array:
    """The product with (P, k) vectors."""
    linear = curvature(model, params, batch)

    def product(vector: jax.Array) -> jax.Array:
        return ravel(widen(linear(unravel(vector, params))))

    if vectors.shape[1] == 1:
        return product(vectors[:, 0])[:, None]
    return jax.vmap(product)(vectors.T).T
