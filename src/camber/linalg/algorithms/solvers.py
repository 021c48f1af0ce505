"""Linear systems."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from array_api_compat import is_array_api_obj

from camber.base.errors import (
    ConvergenceWarning,
    InvalidArgument,
    require_choice,
    require_count,
    warn,
)
from camber.base.float32 import at_full_precision
from camber.linalg.algorithms.conjugate_gradients import (
    Function,
    Systems,
    conjugate_gradients,
    ratio,
)
from camber.linalg.algorithms.minres import minres
from camber.linalg.algorithms.products import Products
from camber.linalg.arrays import detached, finite_scalar
from camber.linalg.dense import to_operator
from camber.linalg.function_operator import FunctionOperator
from camber.linalg.layout import Array
from camber.linalg.results import Solution

_WORK_VECTORS = 14


@at_full_precision
def solve(
    A: Any,
    b: Any,
    *,
    damping: float = 0,
    tol: float | None = None,
    preconditioner: Any = None,
    method: Literal["minres", "cg"] = "minres",
    start: Any = None,
    max_matvecs: int = 5000,
    seed: int = 0,
) -> Solution:
    """Solve (A + damping · I) x = b for a symmetric A, which may be indefinite.

    Args:
        A: An operator or a dense matrix.
        b: A (P,) vector, a (P, k) matrix or a dict from name to tensor.
        damping: Added to the diagonal.
        tol: The goal for ‖b − (A + damping · I) x‖ / ‖b‖. Default: 1e-4 in float32 and 1e-8 in
            float64.
        preconditioner: An operator, a matrix or a function of a (P,) vector that applies a
            positive definite approximation of the **inverse**. A Kronecker operator is taken as
            an approximation of A itself, and is inverted with `damping`.
        method: `"minres"`, or `"cg"` for a positive definite system.
        start: A first guess, in the form of `b`.
        max_matvecs: The most products for each right-hand side.
        seed: Taken as by every algorithm. These two methods draw nothing.

    Warns:
        ConvergenceWarning: If a residual is above `tol`. The best x found is returned.
    """
    products = Products(A, "solve", seed=seed)
    require_choice("method", method, ("minres", "cg"))
    require_count("max_matvecs", max_matvecs)
    tol, damping = products.tolerance(tol), finite_scalar("damping", damping)
    rows = _as_rows(products, b)
    guess = None if start is None else _as_rows(products, start)
    if rows.shape[0] == 0 or (guess is not None and guess.shape != rows.shape):
        raise InvalidArgument("b needs at least one column, and start as many as b.")
    products.require_room(_WORK_VECTORS * rows.shape[0], "Solve for fewer columns at a time.")
    precondition = _approximate_inverse(products, preconditioner, damping)
    with products:
        x, errors, obstacle = _refine(
            products, rows, guess, damping, tol, method, precondition, max_matvecs
        )
    converged = bool(errors.max() <= tol)
    if not converged:
        warn(
            f"solve stopped at a relative residual of {errors.max():.2g}, above tol={tol:g}, after "
            f"{products.count} products. {obstacle}",
            ConvergenceWarning,
        )
    if not isinstance(b, Mapping) and b.ndim == 2:
        return Solution(x.T, products.array(errors[:, 0]), products.count, converged)
    layout = products.operator.column_layout
    x = layout.unflatten(x[0]) if layout and isinstance(b, Mapping) else x[0]
    return Solution(x, products.array(errors[0, 0]), products.count, converged)


def _refine(
    products: Products,
    b: Array,
    guess: Array | None,
    damping: float,
    tol: float,
    method: str,
    precondition: Function | None,
    max_matvecs: int,
) -> tuple[Array, np.ndarray, str]:
    """Iterate, and start again from the true residual wherever the recurrence has drifted off it.

    Returns:
        The (k, P) solutions, their (k, 1) relative residuals, and what stood in the way, if any.
    """

    def multiply(rows: Array) -> Array:
        return products(rows) + damping * rows if damping else products(rows)

    systems, iterate = Systems(b), minres if method == "minres" else conjugate_gradients
    times, lengths = systems.times, systems.norms(b)
    x = products.xp.zeros_like(b) if guess is None else times(np.sign(lengths), guess)
    residual = b if guess is None else b - multiply(x)
    errors = ratio(systems.norms(residual), lengths)
    while errors.max() > tol:
        steps = max_matvecs - products.count // b.shape[0] - 1
        if steps < 1:
            return x, errors, "Raise max_matvecs or damping, or pass a preconditioner."
        goal = np.where(errors > tol, np.clip(ratio(0.9 * tol, errors), products.rounding, 0.25), 1)
        found = iterate(multiply, residual, tol=goal, max_steps=steps, precondition=precondition)
        new_residual = b - multiply(x + found.x)
        new_errors = ratio(systems.norms(new_residual), lengths)
        better = (new_errors < errors).astype(float)
        advancing = ((new_errors < 0.7 * errors) & (new_errors > tol)).any()
        x = x + times(better, found.x)
        residual = times(better, new_residual) + times(1 - better, residual)
        errors = np.minimum(errors, new_errors)
        if found.indefinite.any():
            return x, errors, 'The matrix is not positive definite: use method="minres".'
        if not advancing and found.steps < steps:
            break
    return x, errors, "The matrix is singular, or too near it for this dtype: raise damping or tol."


def _as_rows(products: Products, vectors: Any) -> Array:
    A = products.operator
    flat = A._flatten(vectors) if isinstance(vectors, Mapping) else vectors
    return detached(A._columns(flat, products.dtype)).T


def _approximate_inverse(products: Products, given: Any, damping: float) -> Function | None:
    if given is None:
        return None
    if hasattr(given, "inverse") and not is_array_api_obj(given):
        given = given.inverse(damping)
    A = products.operator
    M = (
        FunctionOperator(given, A.shape, products.array([]))
        if callable(given)
        else to_operator(given)
    )
    renamed = M.column_layout and A.column_layout and M.column_layout != A.column_layout
    if M.shape != A.shape or renamed or not M.symmetric:
        raise InvalidArgument(
            f"The preconditioner {M!r} must be symmetric, and over the same parameters as {A!r}."
        )
    return lambda rows: products.array(detached(M @ rows.T)).T
