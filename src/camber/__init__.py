"""The curvature of neural networks.

Shapes in docstrings use these letters:

    N  samples                        P  entries of all chosen parameters
    T  positions that share a weight  C  outputs of one sample, or classes
    I  inputs of a linear map         O  its outputs
    G  its groups                     k  vectors that are handled together
    R  rows of a tensor, over all samples

The names that need PyTorch are imported on first use, so that JAX programs do not load it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from camber.base.errors import CamberError, CamberWarning, ConvergenceWarning
from camber.base.quantities import (
    EKFAC,
    KFAC,
    KFLR,
    KFRA,
    ClippedGradient,
    DiagGGN,
    DiagHessian,
    Gradient,
    GradientNoiseScale,
    Loss,
    SampleGradients,
    SampleGram,
    SampleLosses,
    SampleSquaredNorms,
    SecondMoment,
    SqrtGGN,
    Variance,
)
from camber.influence.datamodeling import lds
from camber.influence.index import load_index
from camber.influence.influence import Influence
from camber.kernels.tangent import ntk
from camber.laplace.laplace import Laplace
from camber.linalg.algorithms.eigen import eigh
from camber.linalg.algorithms.estimators import diagonal, trace
from camber.linalg.algorithms.quadrature import density, logdet
from camber.linalg.algorithms.solvers import solve
from camber.linalg.function_operator import as_operator
from camber.linalg.saving import load, save

if TYPE_CHECKING:
    from camber.pytorch import (
        GGN,
        CausalLMLoss,
        EmpiricalFisher,
        FisherLoss,
        Hessian,
        Jacobian,
        Monitor,
        Objective,
        collect,
        exact_hessian,
        explain,
        hessian_vector_product,
        hessians,
        preconditioned,
        register_rule,
    )

__version__ = "0.2.0"

__all__ = [
    "EKFAC", "GGN", "KFAC", "KFLR", "KFRA", "CamberError", "CamberWarning", "CausalLMLoss",
    "ClippedGradient", "ConvergenceWarning", "DiagGGN", "DiagHessian", "EmpiricalFisher",
    "FisherLoss", "Gradient", "GradientNoiseScale", "Hessian", "Influence", "Jacobian", "Laplace",
    "Loss", "Monitor", "Objective", "SampleGradients", "SampleGram", "SampleLosses",
    "SampleSquaredNorms", "SecondMoment", "SqrtGGN", "Variance", "as_operator", "collect",
    "density", "diagonal", "eigh", "exact_hessian", "explain", "hessian_vector_product", "hessians",
    "lds", "load", "load_index", "logdet", "ntk", "preconditioned", "register_rule", "save",
    "solve", "trace",
]  # fmt: skip
_SUBPACKAGES = ("compat", "hbp", "jax", "optim")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"camber.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'camber' has no attribute {name!r}")
    return getattr(import_module("camber.pytorch"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])
