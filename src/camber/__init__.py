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
    from camber.base.errors import (
        CamberError as CamberError,
        CamberWarning as CamberWarning,
        ConvergenceWarning as ConvergenceWarning,
    )
    from camber.base.quantities import (
        EKFAC as EKFAC,
        KFAC as KFAC,
        KFLR as KFLR,
        KFRA as KFRA,
        ClippedGradient as ClippedGradient,
        DiagGGN as DiagGGN,
        DiagHessian as DiagHessian,
        Gradient as Gradient,
        GradientNoiseScale as GradientNoiseScale,
        Loss as Loss,
        SampleGradients as SampleGradients,
        SampleGram as SampleGram,
        SampleLosses as SampleLosses,
        SampleSquaredNorms as SampleSquaredNorms,
        SecondMoment as SecondMoment,
        SqrtGGN as SqrtGGN,
        Variance as Variance,
    )
    from camber.capture.rules import register_rule as register_rule
    from camber.curvature.computed_loss import (
        exact_hessian as exact_hessian,
        hessian_vector_product as hessian_vector_product,
        hessians as hessians,
    )
    from camber.curvature.gauss_newton import GGN as GGN, EmpiricalFisher as EmpiricalFisher
    from camber.curvature.hessian import Hessian as Hessian
    from camber.curvature.jacobian import Jacobian as Jacobian
    from camber.influence.datamodeling import lds as lds
    from camber.influence.index import load_index as load_index
    from camber.influence.influence import Influence as Influence
    from camber.kernels.tangent import ntk as ntk
    from camber.laplace.laplace import Laplace as Laplace
    from camber.linalg.algorithms.eigen import eigh as eigh
    from camber.linalg.algorithms.estimators import diagonal as diagonal, trace as trace
    from camber.linalg.algorithms.quadrature import density as density, logdet as logdet
    from camber.linalg.algorithms.solvers import solve as solve
    from camber.linalg.function_operator import as_operator as as_operator
    from camber.linalg.saving import load as load, save as save
    from camber.monitor.monitor import Monitor as Monitor
    from camber.monitor.preconditioning import preconditioned as preconditioned
    from camber.objective.losses.causal import CausalLMLoss as CausalLMLoss
    from camber.objective.losses.fisher import FisherLoss as FisherLoss
    from camber.objective.objective import Objective as Objective
    from camber.quantities.collection import collect as collect
    from camber.quantities.explanation import explain as explain

__version__ = "0.1.0"

_HOMES = {
    "base.errors": ["CamberError", "CamberWarning", "ConvergenceWarning"],
    "base.quantities": [
        "Loss", "SampleLosses", "Gradient", "SampleGradients", "SampleSquaredNorms", "SampleGram",
        "ClippedGradient", "SecondMoment", "Variance", "DiagGGN", "SqrtGGN", "DiagHessian",
        "KFAC", "KFLR", "KFRA", "EKFAC", "GradientNoiseScale",
    ],
    "linalg.saving": ["save", "load"],
    "linalg.function_operator": ["as_operator"],
    "linalg.algorithms.eigen": ["eigh"],
    "linalg.algorithms.estimators": ["trace", "diagonal"],
    "linalg.algorithms.quadrature": ["density", "logdet"],
    "linalg.algorithms.solvers": ["solve"],
    "objective.objective": ["Objective"],
    "objective.losses.causal": ["CausalLMLoss"],
    "objective.losses.fisher": ["FisherLoss"],
    "capture.rules": ["register_rule"],
    "curvature.hessian": ["Hessian"],
    "curvature.gauss_newton": ["GGN", "EmpiricalFisher"],
    "curvature.jacobian": ["Jacobian"],
    "curvature.computed_loss": ["hessian_vector_product", "hessians", "exact_hessian"],
    "quantities.collection": ["collect"],
    "quantities.explanation": ["explain"],
    "influence.influence": ["Influence"],
    "influence.index": ["load_index"],
    "influence.datamodeling": ["lds"],
    "laplace.laplace": ["Laplace"],
    "monitor.monitor": ["Monitor"],
    "monitor.preconditioning": ["preconditioned"],
    "kernels.tangent": ["ntk"],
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
