"""What influence computes on one micro-batch, from its factored gradients."""

from typing import Any

import jax
import jax.numpy as jnp

from camber.jax.kronecker.eigenbasis import in_bases
from camber.jax.kronecker.quadratic_form import QuadraticForm
from camber.jax.model import Batch, Model
from camber.jax.per_sample.capture import Capture
from camber.jax.per_sample.factored import Gradients
from camber.jax.trees import Leaves
from camber.linalg.kronecker import KroneckerOperator

_EXPANDED = 8  # How many low-rank directions are multiplied out at a time.


def _gradients(model: Model, params: Leaves, batch: Batch) -> Gradients:
    return Capture(model, params, batch, "losses").gradients()


def products(
    model: Model, params: Leaves, batch: Batch, directions: list[Any], *, by_parameter: bool
) -> jax.Array:
    """The (Q, N) inner products, or (Q, N, parameters).

    Args:
        directions: For each parameter a (Q, …) array, or the pair of factors of a `LowRank`.
    """
    gradients = _gradients(model, params, batch)
    if any(isinstance(part, tuple) for part in directions):
        gradients = gradients.compact()

        def of_query(parts: list[Any]) -> Leaves:
            whole = [(x[0] @ x[1].T if isinstance(x, tuple) else x)[None] for x in parts]
            return [own[0] for own in gradients.along(whole)]

        shares = jax.lax.map(of_query, directions, batch_size=_EXPANDED)
    else:
        shares = gradients.along(directions)
    scores = jnp.stack(shares, -1)[:, 0]
    return scores if by_parameter else scores.sum(-1)


def quadratic_forms(model: Model, params: Leaves, batch: Batch, form: QuadraticForm) -> jax.Array:
    """(1, N)."""
    return form.values(_gradients(model, params, batch))[0]


def features(
    model: Model, params: Leaves, batch: Batch, blocks: KroneckerOperator, sides: list[Any]
) -> jax.Array:
    """(N, D), for the fields of a `Projection`."""
    projected = in_bases(blocks, _gradients(model, params, batch), sides)
    return jnp.hstack([part.matrices().reshape(batch.size, -1) for part in projected])
