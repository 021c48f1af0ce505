"""Cotangents of the output whose outer products sum to the Hessian of the loss, and sums over them.

That Hessian is R S Rᵀ, as in `loss_hessian`. Exact columns are those of R. A Monte-Carlo sample is
R times random signs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from camber.jax.loss_hessian import Root, closed_form_root, dense_root
from camber.jax.model import Batch, Model, each_unit
from camber.jax.tracing.graph import footprint
from camber.jax.trees import Leaves, PyTree

LARGEST_DENSE = 1024  # outputs up to which the loss Hessian may be formed and decomposed
_ALWAYS_DENSE = 64  # above this, decomposing it would cost more than a sample's backward pass
_LONGEST_UNROLLED = 16  # XLA's CPU convolutions are several times slower inside a loop


class Chunk(NamedTuple):
    """K columns for N units. The sum of w u vᵀ over all columns is the Hessian, or estimates it.

    Attributes:
        left: (K, N, W) u.
        right: v likewise, or `None` if it is u.
        weights: (K, N) w.
    """

    left: jax.Array
    right: jax.Array | None
    weights: jax.Array


class Columns(NamedTuple):
    """`at` gives the chunk for (K,) numbers below `count`."""

    count: int  # type: ignore[assignment]
    at: Callable[[jax.Array], Chunk]

    def sum(self, term: Callable[[Chunk], PyTree], model: Model, workspace: int) -> PyTree:
        """The sum of a function that adds over columns, on as many at a time as fit."""

        def of_numbers(numbers: jax.Array) -> PyTree:
            left, right, weights = self.at(numbers % self.count)
            is_real = (numbers < self.count)[:, None, None]  # The last chunk is filled with zeros.
            return term(Chunk(left * is_real, right, weights))

        if self.count == 1:
            return term(self.at(jnp.arange(1)))
        traced, shapes = jax.make_jaxpr(of_numbers, return_shape=True)(jnp.arange(2))
        each = footprint(traced) // 2
        if each * self.count > workspace:
            # Arrays like the parameters are made once for a chunk, whatever its size.
            each = footprint(jax.make_jaxpr(of_numbers)(jnp.arange(3))) - footprint(traced)
        steps = -(-self.count // max(1, workspace // max(1, each)))
        if steps == 1:
            return term(self.at(jnp.arange(self.count)))

        def add(total: PyTree, numbers: jax.Array) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, of_numbers(numbers)), None

        convolves = any(op.name == "conv_general_dilated" for op in model.program.graph.ops)
        numbers = jnp.arange(steps * -(-self.count // steps)).reshape(steps, -1)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return jax.lax.scan(add, zeros, numbers, unroll=convolves and steps <= _LONGEST_UNROLLED)[0]


def unit_columns(output: jax.Array) -> Columns:
    """The unit vectors, for an (N, W) output."""

    def at(numbers: jax.Array) -> Chunk:
        units = jax.nn.one_hot(numbers, output.shape[1], dtype=output.dtype)
        left = jnp.broadcast_to(units[:, None], (len(numbers), *output.shape))
        return Chunk(left, None, jnp.ones(left.shape[:2], output.dtype))

    return Columns(output.shape[1], at)


def verdicts(
    model: Model, params: Leaves, batch: Batch, *, summed: bool
) -> tuple[jax.Array, jax.Array]:
    """A kernel for `LossHessian.verdicts`. If `summed`, a batch that stays whole is one unit."""
    together = summed and batch.rows is not None
    output = each_unit(lambda unit: model.split(params, unit)[0], batch, together=together)
    return LossHessian(model, params, batch, output, together).verdicts()


class LossHessian:
    """That of each unit, at its (N, W) `output`. Units are as in `Capture`."""

    def __init__(
        self, model: Model, params: Leaves, batch: Batch, output: jax.Array, together: bool
    ) -> None:
        self._model, self._params, self._output = model, params, output
        self._batch, self._together, self._size = batch, together, output.shape[1]

    def _each(self, function: Callable[..., PyTree], *arrays: Any) -> PyTree:
        """`function(model, params, unit, its output, *its arrays)` for each unit."""
        own = partial(function, self._model, self._params)
        return each_unit(own, self._batch, self._output, *arrays, together=self._together)

    def verdicts(self) -> tuple[jax.Array, jax.Array]:
        """Whether it has a root that can be computed, and whether it is positive semi-definite."""
        if self._size <= LARGEST_DENSE:
            return jnp.array(True), (self._each(dense_root)[1] >= 0).all()
        exists, is_convex = self._each(lambda *given: closed_form_root(*given)[2:])
        return exists.all(), is_convex.all()

    def pairs(self, key: Any, samples: int | None) -> Columns:
        """Columns for any loss. Monte-Carlo samples are NaN if there is no root."""
        if samples is not None:
            return Columns(samples, partial(self._draws, key, samples))
        if self._size > LARGEST_DENSE:
            return Columns(self._size, self._units_and_products)
        root, signs = self._each(dense_root)
        return Columns(
            self._size, lambda k: Chunk(root[..., k].transpose(2, 0, 1), None, signs[:, k].T)
        )

    def root(self, key: Any, samples: int | None) -> Columns:
        """Columns u with weights 1 and v = u. They are NaN if there are none such."""
        if samples is None and self._size > LARGEST_DENSE:
            pairs = self._closed_form_columns()
        else:
            pairs = self.pairs(key, samples)

        def at(numbers: jax.Array) -> Chunk:
            left, _, weights = pairs.at(numbers) if samples is None else drawn(numbers)
            return Chunk(left * jnp.sqrt(weights)[..., None], None, jnp.ones_like(weights))

        drawn = partial(self._draws, key, samples or 1, needs_convex=True)
        return Columns(pairs.count, at)

    def _units_and_products(self, numbers: jax.Array) -> Chunk:
        def products(model: Model, params: Leaves, unit: Batch, at: jax.Array, z: Any) -> Any:
            return jax.vmap(model.loss_hessian(params, unit, at))(z)

        left, _, weights = unit_columns(self._output).at(numbers)
        return Chunk(left, self._each(products, left.swapaxes(0, 1)).swapaxes(0, 1), weights)

    def _closed_form_columns(self) -> Columns:
        def columns(numbers: jax.Array, *given: Any) -> tuple[jax.Array, jax.Array]:
            root = closed_form_root(*given)
            widths.append(root.width)
            left, _ = jax.vmap(root.times)(jax.nn.one_hot(numbers, root.width))
            return left, jnp.where(root.exists & root.is_convex, jnp.ones(len(numbers)), jnp.nan)

        def at(numbers: jax.Array) -> Chunk:
            left, weights = self._each(partial(columns, numbers))
            return Chunk(left.swapaxes(0, 1), None, weights.T.astype(left.dtype))

        widths: list[int] = []
        jax.eval_shape(at, jnp.arange(1))
        return Columns(widths[0], at)

    def _draws(
        self, key: jax.Array, samples: int, numbers: jax.Array, needs_convex: bool = False
    ) -> Chunk:
        """A unit's draws follow from its position in the data, whatever the micro-batches."""

        def draw(make: Callable[..., Root], *given: Any) -> Any:
            root, own = make(*given), jax.random.fold_in(key, given[2].positions[0])
            keys = jax.vmap(partial(jax.random.fold_in, own))(numbers)
            signs = jax.vmap(lambda k: jax.random.rademacher(k, (root.width,), dtype))(keys)
            is_valid = root.exists & (root.is_convex | (not needs_convex))
            return *jax.vmap(root.times)(signs), is_valid

        def dense() -> Any:
            return self._each(partial(draw, lambda *given: Root.of(*dense_root(*given))))

        dtype = self._output.dtype
        found = (
            dense() if self._size <= _ALWAYS_DENSE else self._each(partial(draw, closed_form_root))
        )
        if _ALWAYS_DENSE < self._size <= LARGEST_DENSE:
            found = jax.lax.cond(found[2].all(), partial(tuple, found), dense)
        left, right, is_valid = found
        weights = jnp.where(is_valid, jnp.full((len(numbers), 1), 1 / samples, dtype), jnp.nan)
        return Chunk(left.swapaxes(0, 1), right.swapaxes(0, 1), weights)
