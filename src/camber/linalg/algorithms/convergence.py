"""When an eigenpair counts as converged, and which of them are wanted."""

import numpy as np

from camber.linalg.algorithms.products import Products


class Goal:
    """The residual ‖Av − λv‖ that each eigenpair must reach.

    The goal is tol · |λ|, which makes each eigenvalue accurate relative to itself. A zero
    eigenvalue cannot meet it, so a residual at the products' rounding error is accepted too. That
    error is taken from ‖A‖, and is far too pessimistic below a large outlier. It is therefore
    accepted only after some more products have been spent on the relative goal.

    Args:
        tol: `None` is the default for the precision of the products.
        atol: A residual that is small enough for any eigenvalue.
        max_matvecs: The most products of the whole run.

    Attributes:
        deadline: The count of products from which the rounding error is accepted, once known.
    """

    def __init__(
        self, products: Products, tol: float | None, atol: float, max_matvecs: int
    ) -> None:
        self.products, self._tol, self.atol, self.max_matvecs = products, tol, atol, max_matvecs
        self.deadline: int | None = None

    @property
    def tol(self) -> float:
        return self.products.default_tolerance if self._tol is None else self._tol

    def residuals(self, values: np.ndarray, floor: float) -> np.ndarray:
        """The largest acceptable residual of each value, given the rounding error `floor`."""
        return np.maximum(self.tol * np.abs(values), max(self.atol, floor))

    def unmet(
        self, values: np.ndarray, residuals: np.ndarray, floor: float, extra: int
    ) -> np.ndarray:
        """Which pairs need more work. Up to `extra` products are spent below `floor`."""
        unmet, count = residuals > self.residuals(values, floor), self.products.count
        if unmet.any():
            return unmet
        unmet = residuals > self.residuals(values, 0.0)
        if unmet.any() and self.deadline is None:
            self.deadline = count + min(extra, (self.max_matvecs - count) // 2)
        return unmet & (count < (self.deadline or 0))


def ranked(projection: np.ndarray, sides: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The eigenvalues of a small matrix, their scores and their vectors, the most wanted first.

    A side is 1 for the upper end of the spectrum and −1 for the lower end. The score of λ is the
    largest side · λ, so λ itself, −λ or |λ|.
    """
    values, vectors = np.linalg.eigh(projection)
    scores = np.max([side * values for side in sides], axis=0)
    order = np.argsort(-scores, kind="stable")
    return values[order], scores[order], vectors[:, order]


def may_hide_outlier(
    overlaps: np.ndarray, residuals: np.ndarray, goals: np.ndarray, floor: float
) -> np.ndarray:
    """Whether a pair's small residual fails to show that no eigenvalue lies beyond it.

    A Gaussian starting vector overlaps one eigenvector by about 1, and a cluster of m nearly equal
    eigenvalues by √m. An outlier that is mixed into such a cluster adds √m times less to the
    residual, so the residual must be that much smaller to rule it out.
    """
    return (overlaps > 4) & (residuals * overlaps > 3 * goals) & (residuals > floor)
