"""The public names that need PyTorch. `camber` loads them together, when one is first used."""

from camber.capture.rules import register_rule as register_rule
from camber.curvature.computed_loss import (
    exact_hessian as exact_hessian,
    hessian_vector_product as hessian_vector_product,
    hessians as hessians,
)
from camber.curvature.gauss_newton import GGN as GGN, EmpiricalFisher as EmpiricalFisher
from camber.curvature.hessian import Hessian as Hessian
from camber.curvature.jacobian import Jacobian as Jacobian
from camber.monitor.monitor import Monitor as Monitor
from camber.monitor.preconditioning import preconditioned as preconditioned
from camber.objective.losses.causal import CausalLMLoss as CausalLMLoss
from camber.objective.losses.fisher import FisherLoss as FisherLoss
from camber.objective.objective import Objective as Objective
from camber.quantities.collection import collect as collect
from camber.quantities.explanation import explain as explain
