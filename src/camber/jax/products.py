"""Products with the curvature of one batch's summed loss.

All use reverse mode only, so that functions with a `custom_vjp` work.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from camber.jax.model import Batch, Model, each_unit
from camber.jax.per_sample.columns import LossHessian
from camber.jax.trees import Leaves, PyTree, ravel, unravel, widen

Linear = Callable[[PyTree], PyTree]
Curvature = Callable[..., Linear]  # of a model, the parameters, a batch, and its own options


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


def sampled_gauss_newton(
    model: Model, params: Leaves, batch: Batch, key: jax.Array, *, samples: int
) -> Linear:
    """The same with Σ uuᵀ over Monte-Carlo samples u in place of the loss Hessian."""
    together = batch.rows is not None

    def outputs(point: Leaves) -> jax.Array:
        return each_unit(lambda unit: model.split(point, unit)[0], batch, together=together)

    output, vjp = jax.vjp(outputs, params)
    jvp = transposed(lambda cotangent: vjp(cotangent)[0], output)
    columns = LossHessian(model, params, batch, output, together).root(key, samples)
    u = columns.at(jnp.arange(samples)).left
    return lambda vector: vjp(((u * jvp(vector)).sum(2, keepdims=True) * u).sum(0))[0]


def empirical_fisher(model: Model, params: Leaves, batch: Batch) -> Linear:
    """Σ gₙ⟨gₙ, v⟩ as a jvp and a vjp of the losses, so that no gradient gₙ is formed."""
    losses, vjp = jax.vjp(lambda point: model.losses(point, batch), params)
    jvp = transposed(lambda cotangent: vjp(cotangent)[0], losses)
    return lambda vector: vjp(jvp(vector))[0]


def multiply(
    model: Model,
    params: Leaves,
    batch: Batch,
    vectors: jax.Array,
    *arrays: Any,
    curvature: Curvature,
    **options: Any,
) -> jax.Array:
    """The (P, k) product with (P, k) vectors."""
    linear = curvature(model, params, batch, *arrays, **options)
    return _by_column(lambda vector: ravel(widen(linear(unravel(vector, params)))), vectors)


def _by_column(function: Linear, vectors: jax.Array) -> jax.Array:
    if vectors.shape[1] == 1:
        return function(vectors[:, 0])[:, None]
    return jax.vmap(function)(vectors.T).T


def output_rows(model: Model, params: Leaves, batch: Batch) -> tuple[jax.Array, Linear]:
    """The (N, C) output, with each sample's entries of all its arrays side by side, and its vjp."""

    def rows(point: Leaves) -> jax.Array:
        return jnp.hstack([x.reshape(batch.size, -1) for x in widen(model.output(point, batch))])

    output, vjp = jax.vjp(rows, params)
    return output, lambda cotangent: vjp(cotangent.astype(output.dtype))[0]


def jacobian(model: Model, params: Leaves, batch: Batch, vectors: jax.Array) -> jax.Array:
    """The (N · C, k) product with (P, k) vectors."""
    output, vjp = output_rows(model, params, batch)
    jvp = transposed(vjp, output)
    return _by_column(lambda vector: jvp(unravel(vector, params)).ravel(), vectors)


def transposed_jacobian(
    model: Model, params: Leaves, batch: Batch, vectors: jax.Array, starts: jax.Array
) -> jax.Array:
    """The (P, k) product with this batch's rows of `vectors`. Each sample's begin at `starts`."""
    output, vjp = output_rows(model, params, batch)
    own = jax.lax.dynamic_slice_in_dim(vectors, starts[batch.positions[0]], output.size)
    return _by_column(lambda vector: ravel(widen(vjp(vector.reshape(output.shape)))), own)
