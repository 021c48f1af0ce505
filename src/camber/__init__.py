"""The curvature of neural networks.

Shapes in docstrings use these letters:

    N  samples                        P  entries of all chosen parameters
    T  positions that share a weight  C  outputs of one sample, or classes
    I  inputs of a linear map         O  its outputs
    G  its groups                     k  vectors that are handled together
    R  rows of a tensor, over all samples

Names are imported on first use, so that `camber.jax` and `camber --help` do not load PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    pass

__version__ = "0.1.0"

_HOMES = {
    "base.errors": ["CamberError", "CamberWarning", "ConvergenceWarning"],
    "base.quantities": [
        "Loss", "SampleLosses", "Gradient", "SampleGradients", "SampleSquaredNorms", "SampleGram",
        "ClippedGradient", "SecondMoment", "Variance", "DiagGGN", "SqrtGGN", "DiagHessian",
        "KFAC", "KFLR", "KFRA", "EKFAC",
    ],
    "linalg.saving": ["save", "load"],
    "linalg.function_operator": ["as_operator"],
    "linalg.eigen": ["eigh"],
    "linalg.estimators": ["trace", "diagonal"],
    "linalg.quadrature": ["density", "logdet"],
    "linalg.solvers": ["solve"],
    "objective.objective": ["Objective"],
    "objective.losses.causal": ["CausalLMLoss"],
    "graph.rules": ["register_rule"],
    "curvature.hessian": ["Hessian"],
    "curvature.gauss_newton": ["GGN", "EmpiricalFisher"],
    "curvature.jacobian": ["Jacobian"],
    "curvature.computed_loss": ["hessian_vector_product", "hessians", "exact_hessian"],
    "quantities.collection": ["collect"],
    "quantities.explanation": ["explain"],
}  # fmt: skip
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_SUBPACKAGES = ("compat", "hbp", "jax", "optim")

__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"camber.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'camber' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"camber.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])
