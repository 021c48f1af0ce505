"""Optimizers that use curvature. Their `step` takes an `Objective` over one batch."""

from camber.optim.diag_newton import DiagNewton
from camber.optim.gauss_newton import GaussNewton
from camber.optim.kfac import KFAC
from camber.optim.line_search import LineSearch
from camber.optim.newton_cg import NewtonCG
from camber.optim.preconditioner import Preconditioner
from camber.optim.step_rules import Armijo, Fixed, Polyak

__all__ = [
    "KFAC",
    "Armijo",
    "DiagNewton",
    "Fixed",
    "GaussNewton",
    "LineSearch",
    "NewtonCG",
    "Polyak",
    "Preconditioner",
]
