"""Optimizers that use curvature. Their `step` takes an `Objective` over one batch."""

from camber.optim.diag_newton import DiagNewton
from camber.optim.kfac import KFAC
from camber.optim.line_search import LineSearch
from camber.optim.newton_cg import NewtonCG
from camber.optim.step_rules import Armijo, Fixed, Polyak

__all__ = ["KFAC", "Armijo", "DiagNewton", "Fixed", "LineSearch", "NewtonCG", "Polyak"]
