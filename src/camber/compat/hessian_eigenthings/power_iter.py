"""The eigenpairs of largest magnitude.

An operator that is one fixed matrix is handed to Lanczos, which finds the same pairs with fewer
products. Power iteration runs on one whose products vary. Both warn if they stop short.
"""

from typing import Any

import numpy as np
from torch import Tensor

from camber.compat.hessian_eigenthings.operator import LambdaOperator, Operator
from camber.compat.hessian_eigenthings.search import Search, in_order

__all__ = ["LambdaOperator", "Operator", "deflated_power_iteration", "power_iteration"]


def power_iteration(
    operator: Any,
    steps: int = 20,
    error_threshold: float = 1e-4,
    momentum: float = 0.0,
    use_gpu: bool = True,
    fp16: bool = False,
    init_vec: Tensor | None = None,
) -> tuple[float, Tensor]:
    """The eigenvalue of largest magnitude, and its (P,) unit vector.

    Args:
        operator: An object with `size` and `apply`.
        steps: It takes at most 3 × `steps` products.
        error_threshold: The goal for ‖Av − λv‖ / |λ|.
        momentum: As for `camber.eigh`. It does not shift the result.
        use_gpu: Keep the vectors on a GPU, if there is one.
        fp16: Has no effect.
        init_vec: A vector to start from.
    """
    search = Search(operator, use_gpu, error_threshold, init_vec, momentum)
    values, rows = search.extreme(1, "magnitude", steps)
    return float(values[0]), rows[0].contiguous()


def deflated_power_iteration(
    operator: Any,
    num_eigenthings: int = 10,
    power_iter_steps: int = 20,
    power_iter_err_threshold: float = 1e-4,
    momentum: float = 0.0,
    use_gpu: bool = True,
    fp16: bool = False,
    to_numpy: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """The k eigenpairs of largest magnitude, in (k + 2) × `power_iter_steps` products at most.

    The other arguments are those of `power_iteration`.

    Returns:
        The (k,) float64 values, descending by sign, and the (k, P) vectors. They are NumPy arrays
        whatever `to_numpy` says, as in the original.
    """
    search = Search(operator, use_gpu, power_iter_err_threshold, None, momentum)
    values, rows = search.extreme(num_eigenthings, "magnitude", power_iter_steps)
    return in_order(values.cpu().double(), rows, descending=True)
