"""Finds out by experiment whether the samples of a batch affect each other.

Derivatives along a random direction are compared too, since values alone show nothing behind a
layer that was initialised to zero.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.float32 import in_full_float32
from camber.jax.model import Batch, Model, each_sample
from camber.jax.products import transposed
from camber.jax.trees import Leaves, is_real

_ROUNDING = 16 * float(np.finfo(np.float32).eps)
_KINK = 0.1  # rounding can move a unit across a kink, which changes a derivative by far more


def probe(model: Model, params: Leaves, batch: Batch) -> tuple[Leaves, Leaves]:
    """The losses followed by the outputs, and their derivatives along one fixed direction."""

    def evaluate(point: Leaves) -> Leaves:
        output = model.output(point, batch)
        return [model.output_losses(output, batch), *filter(is_real, jax.tree.leaves(output))]

    # A sine of large steps is generic enough, and compiles much faster than a random generator.
    direction = [
        jnp.sin(12.9898 * jnp.arange(p.size) + i + 1).reshape(p.shape).astype(p.dtype)
        for i, p in enumerate(params)
    ]
    values, pull = jax.vjp(evaluate, params)
    return values, transposed(lambda cotangent: pull(cotangent)[0], values)(direction)


_together = jax.jit(probe, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _alone(model: Model, params: Leaves, batch: Batch) -> tuple[Leaves, Leaves]:
    return each_sample(partial(probe, model, params), batch)


@in_full_float32
def find_coupling(model: Model, params: Leaves, batch: Batch) -> str | None:
    """Why the samples of this batch cannot be run apart, or `None` if they can."""
    if batch.size == 1:
        return None
    together = _together(model, params, batch)
    # The same program on the same shapes rounds in the same way, so this finds weak effects too.
    rows = np.arange(batch.size)
    replaced = _together(model, params, batch.take(rows - rows % 2))
    for before, after in zip(together, replaced, strict=True):
        if _differ(np.asarray(before[0])[::2], np.asarray(after[0])[::2], _ROUNDING):
            return (
                "a sample's loss changes when other samples are replaced (batch normalisation in "
                "training mode, or a loss that compares samples)"
            )
    try:
        alone = _alone(model, params, batch)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        return f"the model cannot be run on a single sample ({type(error).__name__}: {error})"
    precision = max(float(jnp.finfo(x.dtype).eps) for x in [*params, *together[0]]) ** 0.5
    tolerances = (precision, max(precision, _KINK))
    for whole, apart, tolerance in zip(together, alone, tolerances, strict=True):
        # A loss near zero is mostly the rounding of the outputs.
        floor = precision * max(map(_magnitude, whole))
        pairs = [(x, y) for x, y in zip(whole, apart, strict=True) if _is_stacked(x, y)]
        if any(_differ(x, y, tolerance, floor) for x, y in pairs):
            return (
                "a sample alone gives another value than in its batch (dropout with one key for "
                "the batch, a division by the batch size, or statistics of the batch)"
            )
    return None


def _is_stacked(whole: jax.Array, apart: jax.Array) -> bool:
    """Whether an array has the samples on axis 0, seen from how it shrinks for one sample."""
    return apart.shape == (*whole.shape[:1], 1, *whole.shape[1:])


def _magnitude(array: Any) -> float:
    values = np.abs(np.asarray(array, np.float64))
    return float(values.max(initial=0, where=np.isfinite(values)))


def _differ(first: Any, second: Any, tolerance: float, floor: float = 0) -> bool:
    x, y = (np.asarray(array, np.float64).ravel() for array in (first, second))
    return not np.allclose(x, y, rtol=0, atol=tolerance * _magnitude(x) + floor, equal_nan=True)
