"""Hessian backpropagation and its options, at BackPACK's import path."""

from camber.compat.backpack.extensions.curvature import Curvature
from camber.compat.backpack.extensions.secondorder.hbp.hbp_options import (
    BackpropStrategy,
    ExpectationApproximation,
    LossHessianStrategy,
)
from camber.compat.backpack.extensions.secondorder.hbp.kronecker import HBP, KFAC, KFLR, KFRA

__all__ = [
    "HBP", "KFAC", "KFLR", "KFRA", "BackpropStrategy", "Curvature", "ExpectationApproximation",
    "LossHessianStrategy",
]  # fmt: skip
