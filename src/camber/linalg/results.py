"""What the algorithms return: a number together with its evidence."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from camber.base.errors import InvalidArgument
from camber.linalg.arrays import detached, finite_scalar, to_numpy
from camber.linalg.layout import Array

_SHOWN = 12
_CURVE_POINTS = 1000


def _numbers(array: Array, digits: int = 6) -> str:
    values = to_numpy(array)
    text = ", ".join(f"{value:.{digits}g}" for value in values.reshape(-1)[:_SHOWN])
    more = f", … {values.size:,} in all" if values.size > _SHOWN else ""
    return f"[{text}{more}]" if values.ndim else text


def _outcome(converged: bool, matvecs: int) -> str:
    return f"{'converged' if converged else 'NOT converged'} after {matvecs:,} products"


@dataclass(frozen=True, eq=False, repr=False)
class Eigenpairs:
    """The result of `eigh`.

    Attributes:
        values: The (k,) eigenvalues, the most extreme first.
        vectors: The (P, k) orthonormal eigenvectors.
        residuals: The (k,) norms ‖Av − λv‖. A true eigenvalue is that close to each λ.
        matvecs: The products that were spent.
        converged: Whether each residual is within `tol` · |λ|, or else at the rounding error of
            the products, with no sign of a missing eigenvalue.
    """

    values: Array
    vectors: Array
    residuals: Array
    matvecs: int
    converged: bool

    def __repr__(self) -> str:
        return (
            f"Eigenpairs, {_outcome(self.converged, self.matvecs)}\n"
            f"  values     {_numbers(self.values)}\n"
            f"  residuals  {_numbers(self.residuals, 2)}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """The result of `trace`, `diagonal` and `logdet`.

    Attributes:
        value: A 0-d array, or the (P,) diagonal.
        stderr: Of the same shape. The truth is within two of these about 95% of the time.
            It is zero where the value is exact.
        matvecs: The products that were spent.
    """

    value: Array
    stderr: Array
    matvecs: int

    def __float__(self) -> float:
        return float(detached(self.value))

    def __repr__(self) -> str:
        return (
            f"Estimate {_numbers(self.value)} ± {_numbers(self.stderr, 2)} "
            f"from {self.matvecs:,} products"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The result of `solve`.

    Attributes:
        x: The solution, in the form of `b`.
        residual: ‖b − (A + damping · I) x‖ / ‖b‖, from a product with x. It is a 0-d array,
            or (k,) for k right-hand sides.
        matvecs: The products that were spent.
        converged: Whether every right-hand side met the tolerance.
    """

    x: Any
    residual: Array
    matvecs: int
    converged: bool

    def __repr__(self) -> str:
        form = f"{len(self.x)} tensors" if isinstance(self.x, Mapping) else _numbers(self.x)
        return (
            f"Solution, {_outcome(self.converged, self.matvecs)}\n"
            f"  x         {form}\n"
            f"  residual  {_numbers(self.residual, 2)}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Density:
    """The result of `density`: Σ weights · f(nodes) estimates the mean of f over the eigenvalues.

    Attributes:
        nodes: The nodes of all probes, ascending.
        weights: Their weights, which sum to one.
        matvecs: The products that were spent.
    """

    nodes: Array
    weights: Array
    matvecs: int

    def _curve(self, width: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A grid and the density on it, with each node spread into a Gaussian."""
        nodes, weights = (to_numpy(a).astype(np.float64) for a in (self.nodes, self.weights))
        if width is None:
            width = max(np.ptp(nodes), 1e-3 * np.abs(nodes).max()) / 100 or 0.01
        elif finite_scalar("width", width) <= 0:
            raise InvalidArgument(f"width must be positive, not {width}.")
        grid = np.linspace(nodes[0] - 4 * width, nodes[-1] + 4 * width, _CURVE_POINTS)
        bumps = np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2)
        return grid, bumps @ weights / (width * math.sqrt(2 * math.pi))

    def plot(self, ax: Any = None, *, width: float | None = None, **style: Any) -> Any:
        """Draw the density on a logarithmic axis, and return the Matplotlib axes.

        Args:
            ax: Where to draw. Default: a new figure.
            width: The standard deviation of the smoothing. Default: 1% of the spectrum's range.
            **style: Passed to `ax.plot`.
        """
        grid, heights = self._curve(width)
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        # Tails far below the smallest bump would stretch the axis over hundreds of decades.
        lowest = np.interp(to_numpy(self.nodes), grid, heights).min() / 100
        ax.plot(grid, np.maximum(heights, max(lowest, 1e-12 * heights.max())), **style)
        ax.set(xlabel="Eigenvalue", ylabel="Density", yscale="log")
        return ax

    def __repr__(self) -> str:
        return (
            f"Density with {self.nodes.shape[0]:,} nodes from {_numbers(self.nodes[0])} to "
            f"{_numbers(self.nodes[-1])}, from {self.matvecs:,} products"
        )
