"""Kernels that look for a cause to warn or to refuse. What they do not find allows nothing."""

import jax
import jax.numpy as jnp

from camber.jax.meshes import automatically
from camber.jax.model import Batch, Model
from camber.jax.products import output_rows, transposed
from camber.jax.trees import Leaves


def generic_like(leaves: Leaves) -> Leaves:
    """Arrays without a pattern. A sine of large steps compiles much faster than a generator."""
    return [
        jnp.sin(12.9898 * jnp.arange(x.size) + i + 1).reshape(x.shape).astype(x.dtype)
        for i, x in enumerate(leaves)
    ]


def is_curved(model: Model, params: Leaves, batch: Batch) -> jax.Array:
    output, _, loss_hessian = model.split(params, batch)
    return loss_hessian(*generic_like([output])).any()


def losses_and_slopes(model: Model, params: Leaves, batch: Batch) -> jax.Array:
    """(2, N): the losses, and their derivatives along one direction in the parameters.

    The derivatives reveal what the losses hide behind a layer that was initialised to zero.
    """
    losses, vjp = jax.vjp(lambda point: model.losses(point, batch), params)
    jvp = transposed(lambda cotangent: vjp(cotangent)[0], losses)
    return jnp.stack([losses, jvp(generic_like(params))])


def outputs_and_slopes(model: Model, params: Leaves, batch: Batch) -> jax.Array:
    """(2, N, C): the same for the output, of which the loss need not show anything."""
    output, vjp = output_rows(model, params, batch)
    return jnp.stack([output, transposed(vjp, output)(generic_like(params))])


probe = jax.jit(automatically, static_argnums=0)
