"""Statistics of the per-sample gradients, which stay factored wherever that is faster."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from camber.base.memory import require_fit
from camber.base.quantities import (
    ClippedGradient,
    Quantity,
    SampleSquaredNorms,
    SecondMoment,
    Variance,
)
from camber.jax.model import Batch, Model
from camber.jax.passes import Passes, add, divide, joined
from camber.jax.per_sample.capture import Capture
from camber.jax.per_sample.factored import Gradients, Spread
from camber.jax.per_sample.pairs import pairwise
from camber.jax.trees import Leaves

STATISTICS = (SampleSquaredNorms, ClippedGradient, SecondMoment, Variance)


@jax.jit
def _merge(old: list[Spread], new: list[Spread], seen: float, size: float) -> list[Spread]:
    """The pairwise update of Chan, Golub and LeVeque (1979), which only ever adds squares."""
    share = size / (seen + size)

    def merge(a: Spread, b: Spread) -> Spread:
        gap = (b.anchor - a.anchor) + (b.offset - a.offset)
        squares = a.squares + b.squares + seen * share * gap**2
        return Spread(a.anchor, a.offset + share * gap, squares)

    return list(map(merge, old, new))


def _reduce(
    model: Model, params: Leaves, batch: Batch, *, quantities: tuple[Quantity, ...]
) -> list[Any]:
    gradients = Capture(model, params, batch, "losses").gradients()
    squared_norms = [own[0] for own in gradients.sum_by_leaf(lambda part: part.norms())]

    def reduce(quantity: Quantity) -> list[Any]:
        match quantity:
            case SampleSquaredNorms():
                return squared_norms
            case ClippedGradient(max_norm):
                factors = jnp.minimum(1, max_norm / jnp.sqrt(sum(squared_norms)))
                return gradients.by_leaf(lambda part: part.sum(factors[None]))
            case SecondMoment():
                return gradients.squares(jnp.ones(gradients.lead, gradients.dtype))
        spreads = [(part.site, part.spread()) for part in gradients.parts().values()]
        fields = [gradients.assembled([(site, x[k]) for site, x in spreads]) for k in range(3)]
        return list(map(Spread, *fields))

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
                return joined(total)
            case ClippedGradient():
                return divide(total, passes.divisor)
            case SecondMoment():
                return divide(total, passes.data.samples)
        return divide([spread.squares for spread in total], passes.data.samples)

    return {quantity: finish(quantity, total) for quantity, total in totals.items()}


def sample_gradients(model: Model, params: Leaves, batch: Batch) -> Leaves:
    """(N, …) for each parameter."""
    return [own[0] for own in Capture(model, params, batch, "losses").gradients().formed()]


def _compact(model: Model, params: Leaves, batch: Batch) -> Gradients:
    return Capture(model, params, batch, "losses").gradients().compact()


def gram(passes: Passes) -> jax.Array:
    """The (N, N) inner products."""
    size = 2 * passes.data.samples**2 * passes.dtype.itemsize
    require_fit("SampleGram", size, "Use fewer samples.", device=passes.device)
    return pairwise(_compact, passes, None, "trace")
