"""Statistics of the per-sample gradients, which are formed one micro-batch at a time."""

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


class _Spread(NamedTuple):
    """The mean of some gradients, `anchor + offset`, and their sum of squares around it.

    The anchor is one of the gradients. Differences from it are exact even if the mean is much
    larger than the spread, where differences from a rounded mean would not be.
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
    for part, results in passes.each(_reduce, mode="sample", quantities=tuple(quantities)):
        seen = int(part.positions[0])
        for quantity, result in zip(quantities, results, strict=True):
            if isinstance(quantity, SampleSquaredNorms):
                totals.setdefault(quantity, []).append(result)
            elif not seen:
                totals[quantity] = result
            elif isinstance(quantity, Variance):
                totals[quantity] = _merge(totals[quantity], result, float(seen), float(part.size))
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
    """The (N, N) inner products. If the gradients do not fit, each band of rows takes a pass."""
    count, itemsize = passes.data.samples, passes.dtype.itemsize
    advice = "Use fewer samples."
    require_fit("SampleGram", 2 * count**2 * itemsize, advice, device=passes.device)
    result = np.zeros((count, count), passes.dtype)
    band = max(1, passes.budget // (2 * passes.layout.size * itemsize))
    for first in range(0, count, band):
        held: list[tuple[Any, jax.Array]] = []
        for part, gradients in passes.each(_flat_gradients, mode="sample"):
            inside = (first <= part.positions) & (part.positions < first + band)
            if inside.any():
                held.append((part.positions[inside], gradients[inside]))
            for positions, rows in held:
                result[np.ix_(positions, part.positions)] = jnp.inner(rows, gradients)
    for row in range(count):
        result[row, :row] = result[:row, row]
    return jnp.asarray(result)
