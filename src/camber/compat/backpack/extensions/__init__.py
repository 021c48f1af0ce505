"""What `backpack` can compute. Each extension names the attribute that it leaves on a parameter."""

from camber.compat.backpack.extensions.backprop_extension import BackpropExtension
from camber.compat.backpack.extensions.block_products import GGNMP, HMP, PCHMP
from camber.compat.backpack.extensions.diagonals import (
    BatchDiagGGNExact,
    BatchDiagGGNMC,
    BatchDiagHessian,
    DiagGGNExact,
    DiagGGNMC,
    DiagHessian,
)
from camber.compat.backpack.extensions.first_order import (
    BatchGrad,
    BatchL2Grad,
    SumGradSquared,
    Variance,
)
from camber.compat.backpack.extensions.secondorder.hbp import HBP, KFAC, KFLR, KFRA
from camber.compat.backpack.extensions.square_roots import SqrtGGNExact, SqrtGGNMC

__all__ = [
    "GGNMP", "HBP", "HMP", "KFAC", "KFLR", "KFRA", "PCHMP", "BackpropExtension",
    "BatchDiagGGNExact", "BatchDiagGGNMC", "BatchDiagHessian", "BatchGrad", "BatchL2Grad",
    "DiagGGNExact", "DiagGGNMC", "DiagHessian", "SqrtGGNExact", "SqrtGGNMC", "SumGradSquared",
    "Variance",
]  # fmt: skip
