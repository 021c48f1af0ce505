"""Linear systems."""

import math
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
from camber.linalg.algebra import Constant
from camber.linalg.algorithms.conjugate_gradients import (
    Function,
    Iterate,
    Systems,
    conjugate_gradients,
    ratio,
)
from camber.linalg.algorithms.minres import minres
from camber.linalg.algorithms.products import Products, checked_tolerance
from camber.linalg.arrays import detached
from camber.linalg.dense import to_operator
from camber.linalg.derivatives import (
    Scalar,
    constant,
    first_order_only,
    is_tracked,
    require_not_traced,
    scalar,
    with_derivative,
)
from camber.linalg.function_operator import FunctionOperator
from camber.linalg.kronecker.damping import Damping
from camber.linalg.kronecker.operator import KroneckerOperator, damping_matrix
from camber.linalg.layout import Array
from camber.linalg.results import Solution

_WORK_VECTORS = 14
_FINEST_RESIDUAL = 4  # in units of product_eps: a smaller residual is rounding, and shows nothing
_CHECK_REDUCTION = 0.1  # the check of x reduces the residual by this factor
_OUT_OF_PRODUCTS = "Raise max_matvecs or damping, or pass a preconditioner."


@at_full_precision
def solve(
    A: Any,
    b: Any,
    *,
    damping: Damping = 0,
    tol: float | None = None,
    preconditioner: Any = None,
    method: Literal["minres", "cg"] = "minres",
    start: Any = None,
    max_matvecs: int = 5000,
    seed: int = 0,
    create_graph: bool = False,
) -> Solution:
    """Solve (A + damping · I) x = b for a symmetric A, which may be indefinite.

    In PyTorch, x is differentiable in `b`, `damping` and the scalars of A. A backward pass solves
    one more system.

    Args:
        A: An operator or a dense matrix.
        b: A (P,) vector, a (P, k) matrix or a dict from name to tensor.
        damping: Added to the diagonal: one number, or a dict with one for each parameter.
        tol: The goal for ‖b − (A + damping · I) x‖ / ‖b‖. Default: 1e-4 in float32, 1e-8 in
            float64 and 2e-2 in half precision, and then further until x itself changes by less
            than the square root of that.
        preconditioner: An operator, a matrix or a function of a (P,) vector that applies a
            positive definite approximation of the **inverse**. A Kronecker operator is taken as
            an approximation of A itself, and is inverted with `damping`.
        method: `"minres"`, or `"cg"` for a positive definite system.
        start: A first guess, in the form of `b`.
        max_matvecs: The most products for each right-hand side.
        seed: Accepted as by every algorithm. Neither method draws random numbers.
        create_graph: Make x differentiable, once, in the model's parameters through A too.

    Warns:
        ConvergenceWarning: If a residual is above `tol`. The best x found is returned.
    """
    if isinstance(damping, Mapping | list | tuple):
        A = to_operator(A, differentiable=True)
        A._require_whole("A damping for each parameter")
        blocks = A if isinstance(A, KroneckerOperator) else preconditioner
        A = A + Constant(damping_matrix(A, damping, blocks))
        if isinstance(preconditioner, KroneckerOperator):
            preconditioner = preconditioner.inverse(damping)
        damping = 0
    products = Products(A, "solve", seed=seed, create_graph=create_graph)
    require_choice("method", method, ("minres", "cg"))
    require_count("max_matvecs", max_matvecs)
    damping = scalar("damping", damping, products.xp, products.dtype, products.device)
    rows = _as_rows(products, b)
    guess = None if start is None else constant(_as_rows(products, start))
    require_not_traced("solve", rows, damping)
    if rows.shape[0] == 0 or (guess is not None and guess.shape != rows.shape):
        raise InvalidArgument("b needs at least one column, and start as many as b.")
    products.require_room(_WORK_VECTORS * rows.shape[0], "Solve for fewer columns at a time.")
    shift = float(constant(damping))
    precondition = _approximate_inverse(products, preconditioner, shift)
    solver = _Solver(
        products, detached(rows), shift, checked_tolerance(tol), method, precondition, max_matvecs
    )

    def solve_again(others: Array) -> Array:
        options: dict[str, Any] = {"tol": tol, "method": method, "max_matvecs": max_matvecs}
        A = products.operator
        return solve(A, others.T, damping=damping, preconditioner=preconditioner, **options).x.T

    with products:
        obstacle = solver.run(guess)
        x = _connected(products, solver.x, rows, damping, solve_again)
    errors = solver.errors
    if obstacle:
        where = (
            f"above tol={solver.tol:g}" if errors.max() > solver.tol else "with x still changing"
        )
        warn(
            f"solve stopped at a relative residual of {errors.max():.2g}, {where}, after "
            f"{products.count} products. {obstacle}",
            ConvergenceWarning,
        )
    form = (lambda x: x) if products.space.accept(b) is b else products.space.publish
    if not isinstance(b, Mapping) and b.ndim == 2:
        return Solution(form(x.T), products.array(errors[:, 0]), products.count, not obstacle)
    layout = products.operator.column_layout
    x = layout.unflatten(x[0]) if layout and isinstance(b, Mapping) else form(x[0])
    return Solution(x, products.array(errors[0, 0]), products.count, not obstacle)


class _Solver:
    """Iterative refinement: solve for the true residual, add the correction to x, and repeat.

    The residual that MINRES or CG updates drifts from the true one, so one run may not be enough.

    Attributes:
        x: The (k, P) solutions so far.
        errors: Their (k, 1) relative residuals.
    """

    def __init__(
        self,
        products: Products,
        b: Array,
        damping: float,
        tol: float | None,
        method: str,
        precondition: Function | None,
        max_matvecs: int,
    ) -> None:
        self.products, self.b, self.damping, self._tol = products, b, damping, tol
        self.iterate = minres if method == "minres" else conjugate_gradients
        self.precondition, self.max_matvecs = precondition, max_matvecs
        self.systems = Systems(b, space=products.space)
        self.lengths = self.systems.norms(b)
        self.x, self.residual, self.errors = products.xp.zeros_like(b), b, np.sign(self.lengths)

    @property
    def tol(self) -> float:
        return self.products.default_tolerance if self._tol is None else self._tol

    @property
    def steps_left(self) -> int:
        return self.max_matvecs - self.products.count // self.b.shape[0] - 1

    def multiply(self, rows: Array) -> Array:
        return self.products(rows) + self.damping * rows if self.damping else self.products(rows)

    def run(self, guess: Array | None) -> str | None:
        """Solve the systems. Returns advice for the user if that fails."""
        if guess is not None:
            self.x = self.systems.times(np.sign(self.lengths), guess)
            self.residual = self.b - self.multiply(self.x)
            self.errors = ratio(self.systems.norms(self.residual), self.lengths)
        obstacle = self._reach_tolerance()
        return obstacle or (self._settle() if self._tol is None else None)

    def _reach_tolerance(self) -> str | None:
        def reductions() -> np.ndarray:
            wanted = np.clip(ratio(0.9 * self.tol, self.errors), self.products.rounding, 0.25)
            return np.where(self.errors > self.tol, wanted, 1)

        while self.errors.max() > self.tol:
            before, steps = self.errors, self.steps_left
            if steps < 1:
                return _OUT_OF_PRODUCTS
            found = self._correct(reductions)
            if self.errors.max() <= self.tol:
                break
            if found.indefinite.any():
                return 'The matrix is not positive definite: use method="minres".'
            advancing = (self.errors < 0.7 * before) & (self.errors > self.tol)
            if not advancing.any() and found.steps < steps:
                return "The matrix is singular at this precision: raise damping or tol."
        return None

    def _settle(self) -> str | None:
        """Go on until x stops changing, or the residual is rounding.

        A small residual says little about x if b lies mostly along the eigenvector of a large
        outlier, as a gradient often does: solving for that one direction already meets `tol`.
        """
        norms, accuracy = self.systems.norms, math.sqrt(self.tol)
        finest, unsettled = _FINEST_RESIDUAL * self.products.rounding, self.lengths > 0
        while True:
            # With no eigenvalue below the damping, the error of x is at most residual / damping.
            unsettled &= self.errors * self.lengths > accuracy * self.damping * norms(self.x)
            unsettled &= self.errors > finest
            if not unsettled.any():
                return None
            if self.steps_left < 1:
                return _OUT_OF_PRODUCTS
            before, steps = self.errors, self.steps_left
            found = self._correct(np.where(unsettled, _CHECK_REDUCTION, 1))
            if found.steps < steps:
                unsettled &= norms(found.x) > accuracy * norms(self.x)
                unsettled &= self.errors < 0.7 * before

    def _correct(self, reductions: Any) -> Iterate:
        """Try to reduce each residual by its factor, and keep the corrections that help."""
        times = self.systems.times
        found = self.iterate(
            self.multiply,
            self.residual,
            tol=reductions,
            max_steps=self.steps_left,
            precondition=self.precondition,
            space=self.products.space,
        )
        residual = self.b - self.multiply(self.x + found.x)
        errors = ratio(self.systems.norms(residual), self.lengths)
        better = (errors < self.errors).astype(float)
        self.x = self.x + times(better, found.x)
        self.residual = times(better, residual) + times(1 - better, self.residual)
        self.errors = np.minimum(self.errors, errors)
        return found


def _connected(
    products: Products, x: Array, b: Array, damping: Scalar, solve_again: Function
) -> Array:
    """x with its derivative, which is (A + damping · I)⁻¹ times that of the residual at fixed x."""
    if not (products.tracked or is_tracked(damping)):
        return with_derivative(x, b, solve_again, solve_again) if is_tracked(b) else x
    residual = b - damping * x - (products.with_graph(x) if products.tracked else 0)
    x = with_derivative(x, residual, solve_again, solve_again)
    return first_order_only(x, "In the matrix and the damping, solve")


def _as_rows(products: Products, vectors: Any) -> Array:
    A = products.operator
    flat = A._flatten(vectors) if isinstance(vectors, Mapping) else vectors
    return A._columns(flat, products.dtype).T


def _approximate_inverse(products: Products, given: Any, damping: float) -> Function | None:
    if given is None:
        return None
    if hasattr(given, "inverse") and not is_array_api_obj(given):
        given = given.inverse(damping)
    A = products.operator
    if callable(given):
        A._require_whole("A function as the preconditioner")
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
