"""Diagonals of the Hessian and the GGN, and the square root of the GGN."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from camber.jax.model import Batch, Model, each_unit
from camber.jax.per_sample.capture import Capture
from camber.jax.per_sample.columns import Chunk, LossHessian
from camber.jax.products import Linear, gauss_newton
from camber.jax.tracing.graph import footprint
from camber.jax.trees import Leaves, widen

WORKSPACE = 2**25  # bytes for simultaneous products; more leaves the CPU's cache and is no faster


def _matrix_diagonal(linear: Linear, like: jax.Array, workspace: int) -> jax.Array:
    """The diagonal of a linear map from arrays like `like` to such arrays."""
    size = like.size
    if not size:
        return like

    def entry(index: jax.Array) -> jax.Array:
        unit = (jnp.arange(size) == index).astype(like.dtype)
        return linear(unit.reshape(like.shape)).ravel()[index]

    fitting = max(1, workspace // footprint(jax.make_jaxpr(entry)(0)))
    steps = -(-size // fitting)
    width = -(-size // steps)
    indices = (jnp.arange(steps * width) % size).reshape(steps, width)
    return jax.lax.map(jax.vmap(entry), indices).ravel()[:size].reshape(like.shape)


def _replace(leaves: Leaves, index: int, leaf: jax.Array) -> Leaves:
    return [*leaves[:index], leaf, *leaves[index + 1 :]]


def hessian_diagonal(
    function: Callable[[Leaves], jax.Array], params: Leaves, workspace: int = WORKSPACE
) -> Leaves:
    """The exact diagonal of a scalar function's Hessian.

    Each leaf is differentiated on its own, so its products skip the layers before it and compute
    no derivative by another leaf.
    """

    def of_leaf(index: int, leaf: jax.Array) -> jax.Array:
        _, vjp = jax.vjp(jax.grad(lambda x: function(_replace(params, index, x))), leaf)
        return _matrix_diagonal(lambda unit: vjp(unit)[0], leaf, workspace)

    return [of_leaf(index, leaf) for index, leaf in enumerate(params)]


def diag_hessian(model: Model, params: Leaves, batch: Batch, *, workspace: int) -> Leaves:
    return widen(hessian_diagonal(lambda point: model.total(point, batch), params, workspace))


def sample_diag_hessians(model: Model, params: Leaves, batch: Batch, *, workspace: int) -> Leaves:
    share = workspace // batch.size
    return each_unit(partial(diag_hessian, model, params, workspace=share), batch)


def diag_ggn(
    model: Model,
    params: Leaves,
    batch: Batch,
    key: jax.Array | None,
    *,
    samples: int | None,
    per_sample: bool,
    workspace: int,
) -> Leaves:
    """The diagonal for each sample, with leaves (N, …), or the sum of these."""
    together = not per_sample and batch.rows is not None
    if together and samples is None and sum(x.size for x in params) < model.program.output_size:
        return _diag_ggn_by_entry(model, params, batch, workspace)
    capture = Capture(model, params, batch, "output", together=together)

    def term(chunk: Chunk) -> Leaves:
        left = capture.gradients(chunk.left)
        right = None if chunk.right is None else capture.gradients(chunk.right)
        if not per_sample:
            return left.squares(chunk.weights, right)
        pairs = zip(left.formed(), (right or left).formed(), strict=True)
        return [jnp.einsum("kn,kn...->n...", chunk.weights, a * b) for a, b in pairs]

    columns = LossHessian(model, params, batch, capture.output, together).pairs(key, samples)
    return columns.sum(term, model, workspace)


def sqrt_ggn(
    model: Model, params: Leaves, batch: Batch, key: jax.Array | None, *, samples: int | None
) -> Leaves:
    """(columns, N, …) vectors whose outer products sum to the GGN of the summed loss."""
    capture = Capture(model, params, batch, "output")
    columns = LossHessian(model, params, batch, capture.output, False).root(key, samples)
    return capture.gradients(columns.at(jnp.arange(columns.count)).left).formed()


def _diag_ggn_by_entry(model: Model, params: Leaves, batch: Batch, workspace: int) -> Leaves:
    """The exact diagonal from one GGN product for each parameter entry."""
    linear = gauss_newton(model, params, batch)
    zeros = [jnp.zeros_like(leaf) for leaf in params]

    def block(index: int, vector: jax.Array) -> jax.Array:
        return linear(_replace(zeros, index, vector))[index]

    return widen([_matrix_diagonal(partial(block, i), p, workspace) for i, p in enumerate(params)])
