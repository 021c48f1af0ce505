"""Diagonals of the Hessian and the GGN, from a few products at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from camber.jax.loss_hessian import closed_form_root, dense_root
from camber.jax.model import Batch, Model, each_sample
from camber.jax.products import Linear, gauss_newton
from camber.jax.tracing.graph import footprint
from camber.jax.trees import Leaves, widen

WORKSPACE = 2**25  # bytes for simultaneous products; more leaves the CPU's cache and is no faster
LARGEST_DENSE = 1024  # outputs up to which the loss Hessian is formed and decomposed
_LONGEST_UNROLLED = 16  # XLA's CPU convolutions are several times slower inside a loop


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
    return each_sample(partial(diag_hessian, model, params, workspace=share), batch)


def diag_ggn(
    model: Model,
    params: Leaves,
    batch: Batch,
    key: jax.Array,
    *,
    samples: int | None,
    per_sample: bool,
    workspace: int,
) -> Leaves:
    """The diagonal for each sample, with leaves (N, …), or the sum of these."""

    def summed(part: Batch, reduce: Callable[[Leaves], Leaves] = list) -> Leaves:
        own_key = jax.random.fold_in(key, part.positions[0])
        term, count = _ggn_terms(model, params, part, own_key, samples)

        def add(index: jax.Array, total: Leaves) -> Leaves:
            return jax.tree.map(jnp.add, total, reduce(term(index)))

        zeros = widen([jnp.zeros_like(leaf) for leaf in params])
        total = jax.lax.fori_loop(0, count, add, zeros, unroll=count <= _LONGEST_UNROLLED)
        return [leaf / (samples or 1) for leaf in total]

    if per_sample:
        return each_sample(summed, batch)
    if batch.rows is None:
        over_samples = partial(jax.lax.psum, axis_name="samples")
        return [leaf[0] for leaf in each_sample(partial(summed, reduce=over_samples), batch)]
    # The batch cannot be split, so it counts as one sample with many outputs.
    if samples is None and sum(leaf.size for leaf in params) < _outputs(model):
        return _diag_ggn_by_entry(model, params, batch, workspace)
    return summed(batch)


def has_root(model: Model, params: Leaves, batch: Batch, *, per_sample: bool) -> jax.Array:
    """Whether `diag_ggn` can draw Monte-Carlo samples for this batch."""

    def valid(part: Batch) -> jax.Array:
        return closed_form_root(model, params, part, model.output(params, part))[1]

    if _outputs(model) <= LARGEST_DENSE:
        return jnp.array(True)
    return each_sample(valid, batch).all() if per_sample or batch.rows is None else valid(batch)


def _outputs(model: Model) -> int:
    return sum(model.program.graph.types[i].size for i in model.program.outputs)


def _diag_ggn_by_entry(model: Model, params: Leaves, batch: Batch, workspace: int) -> Leaves:
    """The exact diagonal from one GGN product for each parameter entry."""
    linear = gauss_newton(model, params, batch)
    zeros = [jnp.zeros_like(leaf) for leaf in params]

    def block(index: int, vector: jax.Array) -> jax.Array:
        return linear(_replace(zeros, index, vector))[index]

    return widen([_matrix_diagonal(partial(block, i), p, workspace) for i, p in enumerate(params)])


def _ggn_terms(
    model: Model, params: Leaves, batch: Batch, key: jax.Array, samples: int | None
) -> tuple[Callable[[jax.Array], Leaves], int]:
    """A function from an index to a term (Jᵀu) ⊙ (Jᵀw) of the diagonal, and the number of terms.

    The cotangents u and w are such that the sum of uwᵀ over the terms, or its expectation, is the
    loss Hessian H = RSRᵀ. They are Rz and RSz, for unit vectors or random signs z. The exact
    diagonal of a large output takes z and Hz, and so needs no R.
    """
    output, vjp, loss_hessian = model.split(params, batch)
    flat, unflatten = ravel_pytree(output)
    size, dtype = flat.size, widen(flat).dtype

    def shaped(vector: jax.Array) -> Leaves:
        return unflatten(vector.astype(flat.dtype))

    def term(left: Leaves, right: Leaves) -> Leaves:
        first = widen(vjp(left))
        return jax.tree.map(jnp.multiply, first, first if right is left else widen(vjp(right)))

    def unit(index: jax.Array) -> Leaves:
        return shaped(jnp.arange(size) == index)

    if size > LARGEST_DENSE and samples is None:
        return lambda index: term(unit(index), loss_hessian(unit(index))), size
    if size > LARGEST_DENSE and samples is not None:
        draw, _ = closed_form_root(model, params, batch, output)
        return lambda index: term(*draw(jax.random.fold_in(key, index))), samples

    hessian = jax.vmap(lambda index: ravel_pytree(loss_hessian(unit(index)))[0])(jnp.arange(size))
    root, signs = dense_root(widen(hessian), max(float(jnp.finfo(x.dtype).eps) for x in output))

    def exact(index: jax.Array) -> Leaves:
        cotangent = shaped(root[:, index])
        return [signs[index] * leaf for leaf in term(cotangent, cotangent)]

    def sampled(index: jax.Array) -> Leaves:
        z = jax.random.rademacher(jax.random.fold_in(key, index), (size,), dtype)
        return term(shaped(root @ z), shaped(root @ (signs * z)))

    return (exact, size) if samples is None else (sampled, samples)
