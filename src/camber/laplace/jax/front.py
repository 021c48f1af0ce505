"""The `Front` of a JAX model."""

from collections.abc import Callable
from contextlib import nullcontext as running
from typing import Any

import jax

from camber.base.errors import InvalidArgument
from camber.base.frameworks import is_jax_objective as is_objective
from camber.base.quantities import Quantity
from camber.jax.collection import collect
from camber.jax.meshes import replicated
from camber.jax.objective import Objective, on_inputs as template, passes_of
from camber.jax.operators import GGN
from camber.jax.passes import Passes
from camber.laplace.jax import reading
from camber.laplace.jax.predictor import JaxPredictor as predictor
from camber.laplace.likelihood import Fit, Likelihood
from camber.laplace.structures import Structure, eigenpairs
from camber.linalg.layout import Layout

__all__ = ["is_objective", "predictor", "running", "template"]


def _passes(objective: Objective) -> Passes:
    passes = passes_of(objective, reads_loss=False)
    passes.require_values("Laplace")
    return passes


def values_of(train: Objective) -> dict[str, jax.Array]:
    passes = _passes(train)
    pairs = zip(passes.layout.shapes, passes.params, strict=True)
    values = {name: leaf.astype(passes.dtype).copy() for name, leaf in pairs}
    return replicated(values, passes.device)


def read(train: Objective) -> tuple[Likelihood, reading.Reading]:
    found = reading.read(train)
    return found.likelihood, found


def fit(train: Objective, found: reading.Reading, curvature: Any) -> tuple[Any, Fit]:
    passes = _passes(train)
    if isinstance(curvature, Quantity):
        result = replicated(collect(train, curvature), passes.device)
    else:
        result = replicated([*eigenpairs(GGN(train), curvature, passes.budget)], passes.device)
    scale = found.factor * passes.scale / passes.divisor
    return result, Fit(float(found.loss), float(found.terms), float(scale))


def signature(objective: Objective) -> int:
    return _passes(objective).checksum


def settings(objective: Objective) -> dict[str, int]:
    return {}


def beside(objective: Objective, structure: Structure, held: Any) -> Any:
    """JAX moves the arrays of a loaded posterior by itself."""
    return held


def restricted(objective: Objective, layout: Layout) -> Objective:
    if _passes(objective).layout != layout:
        raise InvalidArgument("The objective's `params` must be those of the posterior, by name.")
    return objective


def of_model(model: Any, layout: Layout) -> Objective:
    if not is_objective(model):
        raise InvalidArgument(
            "A JAX posterior is attached to an objective, such as "
            "camber.jax.Objective(apply, None, params, inputs)."
        )
    return model


def on_input(template: Callable[..., Objective], likelihood: Likelihood, x: Any) -> Objective:
    return template((x, x))
