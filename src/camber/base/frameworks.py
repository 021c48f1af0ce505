"""Tells whose an objective is, without importing a framework that the user has not."""

import sys
from typing import Any

from camber.base.errors import InvalidArgument


def is_jax_objective(value: Any) -> bool:
    module = sys.modules.get("camber.jax.objective")
    return module is not None and isinstance(value, module.Objective)


def is_for_jax(label: str, *objectives: Any) -> bool:
    """Whether these are JAX objectives. Otherwise PyTorch is loaded, and its front checks them."""
    found = set(map(is_jax_objective, objectives))
    if len(found) > 1:
        other = type(next(own for own in objectives if not is_jax_objective(own)))
        raise InvalidArgument(
            f"{label} needs objectives of one framework, not a camber.jax.Objective and a "
            f"{other.__module__}.{other.__name__}."
        )
    if True not in found and not sys.modules.get("torch"):
        raise InvalidArgument(
            f"{label} takes a camber.Objective or a camber.jax.Objective, not a "
            f"{type(objectives[0]).__name__}."
        )
    return found.pop()
