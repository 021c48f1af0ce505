"""The interface of hessian-eigenthings 0.0.x, which that package's 1.0 has dropped.

`use_gpu` takes effect only where there is a GPU, and `fp16` is accepted without effect.
"""

from camber.compat.hessian_eigenthings.hvp_operator import HVPOperator, compute_hessian_eigenthings
from camber.compat.hessian_eigenthings.lanczos import lanczos
from camber.compat.hessian_eigenthings.operator import LambdaOperator, Operator
from camber.compat.hessian_eigenthings.power_iter import deflated_power_iteration, power_iteration

__all__ = [
    "HVPOperator",
    "LambdaOperator",
    "Operator",
    "compute_hessian_eigenthings",
    "deflated_power_iteration",
    "lanczos",
    "power_iteration",
]
