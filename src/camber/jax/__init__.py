"""Curvature for JAX: any function of a pytree of parameters. PyTorch is not imported."""

from importlib.util import find_spec

if find_spec("jax") is None:
    raise ModuleNotFoundError("camber.jax needs JAX: pip install 'camber[jax]'.", name="jax")

from camber.jax.collection import collect
from camber.jax.kronecker.transformation import kfac, precondition
from camber.jax.objective import Objective
from camber.jax.operators import GGN, EmpiricalFisher, Hessian, Jacobian
from camber.jax.per_sample.explanation import explain
from camber.jax.second_order import fisher_diag, hessian_diag, hvp

__all__ = [
    "GGN",
    "EmpiricalFisher",
    "Hessian",
    "Jacobian",
    "Objective",
    "collect",
    "explain",
    "fisher_diag",
    "hessian_diag",
    "hvp",
    "kfac",
    "precondition",
]
