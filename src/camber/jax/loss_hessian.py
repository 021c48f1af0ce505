"""Square roots of the Hessian of the loss in the output, from which GGN quantities are made.

The Hessian H is written as R S Rᵀ, where S is diagonal with entries ±1. For a convex loss S is the
identity, so a diagonal is a sum of squares and cannot be negative.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from camber.jax.model import Batch, Model
from camber.jax.tracing import softmax
from camber.jax.tracing.graph import Op
from camber.jax.trees import Leaves, ravel, widen

_SOFTMAXES = (softmax.logsumexp, softmax.log_softmax)


class Root(NamedTuple):
    """R, of shape (W, `width`) for W outputs.

    Attributes:
        times: Gives Rz and RSz for a vector z.
        exists: Whether the loss has such a root, without which the products are not valid.
        is_convex: Whether S is the identity.
    """

    width: int
    times: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    exists: jax.Array
    is_convex: jax.Array

    @classmethod
    def of(cls, root: jax.Array, signs: jax.Array) -> "Root":
        def times(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            return root @ z, root @ (signs * z)

        return cls(len(signs), times, jnp.array(True), (signs >= 0).all())


def dense_root(
    model: Model, params: Leaves, batch: Batch, output: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """R, (W, W), and the diagonal of S, (W,), at a flattened output.

    Rows and columns are scaled to a unit diagonal first. The rounding of one output's curvature
    then does not swamp that of another, such as a rare class or a second head.
    """
    product = model.loss_hessian(params, batch, output)
    hessian = jax.vmap(product)(jnp.eye(len(output), dtype=output.dtype))
    eps = max(float(jnp.finfo(kind.dtype).eps) for kind in model.program.output_types)
    entries = jnp.abs(hessian)
    row_maxima = entries.max(1)
    # The second term exceeds the diagonal only for an indefinite matrix, where that may be zero.
    implied = (entries * (entries / jnp.where(row_maxima > 0, row_maxima, 1))).max(1)
    scales = jnp.sqrt(jnp.maximum(jnp.diagonal(entries), implied))
    divisors = jnp.where(scales > 0, scales, 1)
    values, vectors = jnp.linalg.eigh(hessian / divisors / divisors[:, None])
    # Rounding decides an eigenvector's sign, and must not decide the Monte-Carlo samples.
    generic = jnp.sin(12.9898 * jnp.arange(1, len(values) + 1)).astype(vectors.dtype)
    vectors = jnp.where(generic @ vectors < 0, -vectors, vectors)
    rounding = 4 * (eps + len(values) ** 0.5 * jnp.finfo(values.dtype).eps) * jnp.abs(values).max()
    values = jnp.where((values < 0) & (values > -rounding), 0, values)
    return scales[:, None] * vectors * jnp.sqrt(jnp.abs(values)), jnp.sign(values)


def closed_form_root(model: Model, params: Leaves, batch: Batch, flat_output: jax.Array) -> Root:
    """A root whose products take time and memory linear in the size of the output.

    Write the loss as F(o, L), where L holds the log-sum-exps of its softmaxes. By the chain rule,
    H is the Hessian of F taken back to the output o, plus ∂F/∂L (diag(p) − ppᵀ) for each softmax
    with probabilities p. The latter has a known root. So has the former if it is diagonal, as it
    is for cross-entropies, elementwise losses, a z-loss and any weighted sum of these.
    """
    program, output = model.program, model.unflatten(flat_output)
    ops = program.graph.needed(program.graph.outputs, program.outputs)
    sites = [op for op in ops if op.function in _SOFTMAXES and _follows(op, model)]

    def run(at: Leaves, change: Callable[[int, Any], Any]) -> tuple[jax.Array, Leaves, Leaves]:
        """The loss with each log-sum-exp L replaced by `change(index, L)`; the logits; the Ls."""
        logits, sums = [], []

        def step(op: Op, *arrays: Any) -> list[Any]:
            if op not in sites:
                return op(*arrays)
            axes, like = op.params["axes"], op.params["like"]
            logits.append(softmax.masked(arrays[0], arrays[2] if arrays[2:] else None))
            kept = jax.eval_shape(lambda x: x.sum(axes, keepdims=True), logits[-1])
            sums.append(softmax.logsumexp(*arrays, axes=axes, like=kept))
            value = change(len(sums) - 1, sums[-1])
            value = value if op.function is softmax.logsumexp else logits[-1] - value
            return [value.reshape(like.shape).astype(like.dtype)]

        return model.total(params, batch, at, step), logits, sums

    (logits, sums), vjp = jax.vjp(lambda at: run(at, lambda _, value: value)[1:], output)
    zeros = [jnp.zeros_like(value) for value in sums]
    weights = jax.grad(lambda shift: run(output, lambda k, value: value + shift[k])[0])(zeros)
    probabilities = [jnp.exp(x - total) for x, total in zip(logits, sums, strict=True)]

    def remainder(point: tuple[Leaves, Leaves]) -> jax.Array:
        """F, plus linear terms for the curvature of whatever lies between o and the logits."""
        total, inner, _ = run(point[0], lambda k, _: point[1][k])
        terms = zip(weights, probabilities, inner, strict=True)
        return total + sum((w * p * jnp.where(p > 0, x, 0)).sum() for w, p, x in terms)

    _, hessian = jax.vjp(jax.grad(remainder), (output, sums))
    flat, unflatten = ravel_pytree((output, sums))

    def product(vector: jax.Array) -> jax.Array:
        return widen(ravel_pytree(hessian(unflatten(vector.astype(flat.dtype)))[0])[0])

    diagonal = product(jnp.ones_like(flat))
    valid = _is_diagonal(product, diagonal)
    is_convex = (ravel_pytree((weights, diagonal))[0] >= 0).all()
    if sites:  # a negative term might be outweighed by a softmax, and must not get a sign then
        valid &= is_convex
    ends = list(accumulate([flat.size, *(p.size for p in probabilities)]))

    def joined(leaves: Leaves) -> jax.Array:
        return ravel(leaves).astype(flat_output.dtype)

    def times(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, *others = jnp.split(z, ends[:-1])
        left = jnp.sqrt(jnp.abs(diagonal)) * first
        direct, by_sums = unflatten(left.astype(flat.dtype))
        if not sites:
            return joined(direct), joined([jnp.sign(diagonal)]) * joined(direct)
        by_logits = [
            jnp.sqrt(jnp.abs(w)) * _softmax_root(p, op.params["axes"], own)
            for w, p, op, own in zip(weights, probabilities, sites, others, strict=True)
        ]
        both = joined(direct) + joined(vjp((by_logits, by_sums))[0])
        return both, both

    return Root(ends[-1], times, valid, is_convex)


def _follows(op: Op, model: Model) -> bool:
    """Whether an operation is differentiable in the output of `apply`."""
    return op.outputs[0] in model.program.graph.differentiable_in(model.program.outputs)


def _softmax_root(p: jax.Array, axes: softmax.Axes, z: jax.Array) -> jax.Array:
    """The product of a flat z with a root of diag(p) − ppᵀ along `axes`."""
    scaled = jnp.sqrt(p) * z.reshape(p.shape).astype(p.dtype)
    top = softmax.largest(p, axes)
    others = jnp.where(top, 0, scaled - p * scaled.sum(axes, keepdims=True))
    # The entries sum to zero, which gives that of the likeliest class without cancellation.
    return jnp.where(top, -others.sum(axes, keepdims=True), others)


def _is_diagonal(product: Callable[[jax.Array], jax.Array], row_sums: jax.Array) -> jax.Array:
    """Whether a matrix with these row sums is diagonal, from a few products that do not round.

    Signs and powers of two pass through floating-point arithmetic exactly. Each vector encodes
    one octal digit of the index in them, so any two entries differ in at least one vector.
    """
    size, factors = row_sums.size, jnp.array([1, 2, 4, 8, -1, -2, -4, -8], row_sums.dtype)
    underflow = jnp.finfo(row_sums.dtype).tiny * 2**24

    def agrees(digit: jax.Array) -> jax.Array:
        vector = factors[(jnp.arange(size) >> (3 * digit)) % 8]
        return (jnp.abs(product(vector) - vector * row_sums) <= underflow).all()

    return jax.lax.map(agrees, jnp.arange(-(-size.bit_length() // 3))).all()
