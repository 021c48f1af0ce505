"""Diagonals of the Hessian and the GGN, a few columns at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from camber.jax.footprint import footprint
from camber.jax.model import Batch, Model, each_sample
from camber.jax.products import Linear, gauss_newton
from camber.jax.trees import Leaves, widen

WORKSPACE = 2**25  # bytes for the columns in flight; more falls out of the cache and is no faster
_LARGEST_ROOT = 1024  # outputs of one sample up to which the loss Hessian is decomposed
_LONGEST_UNROLLED = 16  # XLA's CPU convolutions are several times slower inside a loop


def _matrix_diagonal(linear: Linear, like: jax.Array, workspace: int) -> jax.Array:
    """The diagonal of a linear map from arrays like `like` to such arrays."""
    size = like.size
    if not size:
        return like

    def entry(index: jax.Array) -> jax.Array:
        unit = (jnp.arange(size) == index).astype(like.dtype)
        return linear(unit.reshape(like.shape)).ravel()[index]

    fitting = max(1, workspace // footprint(jax.make_jaxpr(entry)(0).jaxpr))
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

    Each leaf is differentiated on its own, so a column costs nothing in the layers before it and
    forms no derivative by another leaf.
    """

    def of_leaf(index: int, leaf: jax.Array) -> jax.Array:
        _, pull = jax.vjp(jax.grad(lambda x: function(_replace(params, index, x))), leaf)
        return _matrix_diagonal(lambda unit: pull(unit)[0], leaf, workspace)

    return [of_leaf(index, leaf) for index, leaf in enumerate(params)]


def diag_hessian(model: Model, params: Leaves, batch: Batch, *, workspace: int) -> Leaves:
    return widen(hessian_diagonal(lambda point: model.total(point, batch), params, workspace))


def sample_diag_hessians(model: Model, params: Leaves, batch: Batch, *, workspace: int) -> Leaves:
    share = workspace // batch.size
    return each_sample(partial(diag_hessian, model, params, workspace=share), batch)


def coupled_diag_ggn(model: Model, params: Leaves, batch: Batch, *, workspace: int) -> Leaves:
    """The exact diagonal from one product per entry, which needs no independent samples."""
    linear = gauss_newton(model, params, batch)
    zeros = [jnp.zeros_like(leaf) for leaf in params]

    def block(index: int, vector: jax.Array) -> jax.Array:
        return linear(_replace(zeros, index, vector))[index]

    return widen([_matrix_diagonal(partial(block, i), p, workspace) for i, p in enumerate(params)])


def diag_ggn(
    model: Model,
    params: Leaves,
    batch: Batch,
    key: jax.Array,
    *,
    samples: int | None,
    per_sample: bool,
) -> Leaves:
    """The diagonal for each sample, (N, …), or the sum of these."""

    def of_sample(sample: Batch) -> Leaves:
        own_key = jax.random.fold_in(key, sample.positions[0])
        term, count = _ggn_terms(model, params, sample, own_key, samples)

        def add(index: jax.Array, total: Leaves) -> Leaves:
            value = term(index) if per_sample else jax.lax.psum(term(index), "samples")
            return jax.tree.map(jnp.add, total, value)

        zeros = widen([jnp.zeros_like(leaf) for leaf in params])
        total = jax.lax.fori_loop(0, count, add, zeros, unroll=count <= _LONGEST_UNROLLED)
        return [leaf / (samples or 1) for leaf in total]

    rows = each_sample(of_sample, batch)
    return rows if per_sample else [leaf[0] for leaf in rows]


def _ggn_terms(
    model: Model, params: Leaves, sample: Batch, key: jax.Array, samples: int | None
) -> tuple[Callable[[jax.Array], Leaves], int]:
    """Terms (Jᵀu) ⊙ (Jᵀw) and their number, for pairs with Σ uwᵀ, or E uwᵀ, the loss Hessian H.

    The pairs are (Rz, RSz) for H = RSRᵀ with signs S, so that a convex loss gives squares. Where H
    is too large to decompose they are (z, Hz). The z are unit vectors, or random signs.
    """
    output, pull, curve = model.split(params, sample)
    flat, unflatten = ravel_pytree(output)
    size, dtype = flat.size, widen(flat).dtype

    def back(cotangent: jax.Array) -> Leaves:
        return widen(pull(unflatten(cotangent.astype(flat.dtype))))

    def hessian(vector: jax.Array) -> jax.Array:
        return widen(ravel_pytree(curve(unflatten(vector.astype(flat.dtype))))[0])

    def probe(index: jax.Array) -> jax.Array:
        if samples is None:
            return (jnp.arange(size) == index).astype(dtype)
        return jax.random.rademacher(jax.random.fold_in(key, index), (size,), dtype)

    def pair(left: jax.Array, right: jax.Array) -> Leaves:
        return jax.tree.map(jnp.multiply, back(left), back(right))

    if size > _LARGEST_ROOT:
        return lambda index: pair(probe(index), hessian(probe(index))), samples or size

    values, vectors = jnp.linalg.eigh(jax.vmap(hessian)(jnp.eye(size, dtype=dtype)))
    rounding = 4 * jnp.finfo(flat.dtype).eps * jnp.abs(values).max()
    values = jnp.where((values < 0) & (values > -rounding), 0, values)
    root, signs = vectors * jnp.sqrt(jnp.abs(values)), jnp.sign(values)
    if samples is None:
        return lambda index: [signs[index] * leaf**2 for leaf in back(root[:, index])], size
    return lambda index: pair(root @ probe(index), root @ (signs * probe(index))), samples
