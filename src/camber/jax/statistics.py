"""Statistics of the per-sample gradients, which are formed a piece at a time and reduced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.memory import require_fit
from camber.base.quantities import (
    ClippedGradient,
    Quantity,
    SampleSquaredNorms,
    SecondMoment,
    Variance,
)
from camber.jax.model import Batch, Model
from camber.jax.passes import Passes, add, divide
from camber.jax.trees import Leaves

STATISTICS = (SampleSquaredNorms, ClippedGradient, SecondMoment, Variance)
PIECE = 16  # samples whose gradients exist at once; more falls out of the cache


class _Spread(NamedTuple):
    """A mean, as one of the samples plus an offset, and the sum of squares around it.

    Differences from a sample are exact where the mean dwarfs the spread.
    """

    anchor: jax.Array
    offset: jax.Array
    squares: jax.Array

    @classmethod
    def of(cls, gradients: jax.Array) -> "_Spread":
        shifted = gradients - gradients[0]
        offset = shifted.mean(0)
        return cls(gradients[0], offset, ((shifted - offset) ** 2).sum(0))


@jax.jit
def _merge(old: list[_Spread], new: list[_Spread], seen: float, size: float) -> list[_Spread]:
    """The pairwise update of Chan, Golub and LeVeque (1979), which only ever adds squares."""
    share = size / (seen + size)

    def merge(a: _Spread, b: _Spread) -> _Spread:
        gap = (b.anchor - a.anchor) + (b.offset - a.offset)
        squares = a.squares + b.squares + seen * share * gap**2
        return _Spread(a.anchor, a.offset + share * gap, squares)

    return list(map(merge, old, new))


def _reduce(
    model: Model, params: Leaves, batch: Batch, *, quantities: tuple[Quantity, ...]
) -> list[Any]:
    gradients = model.sample_gradients(params, batch)
    squared_norms = [(g**2).sum(tuple(range(1, g.ndim))) for g in gradients]

    def reduce(quantity: Quantity) -> list[Any]:
        match quantity:
            case SampleSquaredNorms():
                return squared_norms
            case ClippedGradient(max_norm):
                factors = jnp.minimum(1, max_norm / jnp.sqrt(sum(squared_norms)))
                return [jnp.tensordot(factors, g, 1) for g in gradients]
            case SecondMoment():
                return [(g**2).sum(0) for g in gradients]
        return [_Spread.of(g) for g in gradients]

    return [reduce(quantity) for quantity in quantities]


def statistics(passes: Passes, quantities: Sequence[Quantity]) -> dict[Quantity, Leaves]:
    """Any of `STATISTICS`, from one pass."""
    totals: dict[Quantity, Any] = {}
    for piece, results in passes.each(_reduce, rows=PIECE, quantities=tuple(quantities)):
        seen = int(piece.positions[0])
        for quantity, result in zip(quantities, results, strict=True):
            if isinstance(quantity, SampleSquaredNorms):
                totals.setdefault(quantity, []).append(result)
            elif not seen:
                totals[quantity] = result
            elif isinstance(quantity, Variance):
                totals[quantity] = _merge(totals[quantity], result, float(seen), float(piece.size))
            else:
                totals[quantity] = add(totals[quantity], result)

    def finish(quantity: Quantity, total: Any) -> Leaves:
        match quantity:
            case SampleSquaredNorms():
                return [jnp.asarray(np.concatenate(parts)) for parts in zip(*total, strict=True)]
            case ClippedGradient():
                return divide(total, passes.divisor)
            case SecondMoment():
                return divide(total, passes.data.samples)
        return divide([spread.squares for spread in total], passes.data.samples)

    return {quantity: finish(quantity, total) for quantity, total in totals.items()}


def _flat_gradients(model: Model, params: Leaves, batch: Batch) -> jax.Array:
    return jnp.hstack([g.reshape(batch.size, -1) for g in model.sample_gradients(params, batch)])


def gram(passes: Passes) -> jax.Array:
    """The (N, N) inner products. Gradients that do not fit are computed again, band by band."""
    count, itemsize = passes.data.samples, passes.dtype.itemsize
    advice = "Use fewer samples."
    require_fit("SampleGram", 2 * count**2 * itemsize, advice, device=passes.device)
    result = np.zeros((count, count), passes.dtype)
    band = max(1, passes.budget // (2 * passes.layout.size * itemsize))
    for first in range(0, count, band):
        held: list[tuple[Any, jax.Array]] = []
        for piece, gradients in passes.each(_flat_gradients, rows=PIECE):
            inside = (first <= piece.positions) & (piece.positions < first + band)
            if inside.any():
                held.append((piece.positions[inside], gradients[inside]))
            for positions, rows in held:
                result[np.ix_(positions, piece.positions)] = jnp.inner(rows, gradients)
    for row in range(count):
        result[row, :row] = result[:row, row]
    return jnp.asarray(result)
