"""The log marginal likelihood of a Laplace approximation, and its maximum (MacKay 1992)."""

import math
from collections.abc import Mapping

import numpy as np

from camber.base.errors import CamberError, ConvergenceWarning, warn
from camber.laplace.likelihood import Fit
from camber.laplace.structures import Structure
from camber.linalg.derivatives import Scalar
from camber.linalg.layout import Array

_STEPS, _GAIN = 200, 1e-9
_RANGE = math.log(1e12)  # How far the precision and the noise's variance may be from a first guess.
_SPREAD = math.log(1e4)  # How far one parameter's precision may be from the best common one.


class Evidence:
    """log p(data), for the precision Π = H / (σ²τ) + D with H the GGN of the `fit`'s loss.

    Args:
        mean: The parameters, by name.
    """

    def __init__(
        self, structure: Structure, fit: Fit, mean: Mapping[str, Array], *, is_gaussian: bool
    ) -> None:
        if fit.loss is None:
            raise CamberError(
                "The evidence needs the training targets, and the data had none. Give batches of "
                "(x, y), or set `prior_precision` yourself."
            )
        self._structure, self._loss, self._scale = structure, fit.loss, fit.scale
        self._terms = fit.terms if is_gaussian else 0.0
        self._squares = {name: structure.xp.sum(x * x) for name, x in mean.items()}

    def value(self, precisions: Mapping[str, Scalar], noise: Scalar, temperature: Scalar) -> Array:
        variance = noise**2 * temperature
        dampings = _scaled(precisions, variance * self._scale)
        prior = sum(precisions[name] * square for name, square in self._squares.items())
        log_noise = math.log(noise) if isinstance(noise, float) else self._structure.xp.log(noise)
        likelihood = -self._loss / variance - self._terms * (log_noise + math.log(2 * math.pi) / 2)
        return likelihood - (self._structure.log_ratio(dampings) + prior) / 2

    def maximise(
        self, noise: float | None, temperature: float, *, per_parameter: bool
    ) -> tuple[dict[str, float], float]:
        """The best precisions and, unless it is given, the best noise.

        The variables are the logarithms of each group's precision and of σ²τ. The evidence is
        concave in them, so Newton's method finds its one maximum.
        """
        groups, is_free = self._structure.groups, noise is None
        variance = 2 * self._loss / self._terms if noise is None else noise**2 * temperature
        squares = np.array([sum(float(self._squares[name]) for name in own) for own in groups])
        precision = self._structure.layout.size / squares.sum() if squares.any() else 1.0
        point = np.log([*[precision] * len(groups), variance or 1.0])
        each = np.eye(len(point))[:, : len(groups) + is_free]
        common = np.column_stack([each[:, : len(groups)].sum(1), each[:, len(groups) :]])
        point = self._newton(point, common, _RANGE, squares)
        if per_parameter:
            # The evidence would pin a parameter that is zero, and free one that the data ignores.
            point = self._newton(point, each, _SPREAD, squares)
        precisions = {
            name: math.exp(x) for own, x in zip(groups, point, strict=False) for name in own
        }
        ordered = {name: precisions[name] for name in self._structure.layout.shapes}
        return ordered, noise or math.sqrt(math.exp(point[-1]) / temperature)

    def _newton(
        self, point: np.ndarray, basis: np.ndarray, radius: float, squares: np.ndarray
    ) -> np.ndarray:
        """Moves along the columns of `basis`, and stays within `radius` of the start."""
        low, high = point - radius, point + radius
        for _ in range(_STEPS):
            slope, hessian = self._derivatives(point, squares)
            outward = np.sign(basis @ (basis.T @ slope))
            is_stopped = ((point <= low) & (outward < 0)) | ((point >= high) & (outward > 0))
            free = basis[:, is_stopped @ basis == 0]
            reduced = free.T @ hessian @ free
            reduced += np.diag(1e-12 + 1e-9 * reduced.diagonal())
            step = free @ np.linalg.solve(reduced, free.T @ slope)
            if step @ slope <= _GAIN:
                return point
            # No third derivative exceeds the second here, so a step of this length is an ascent.
            length = np.abs(step).max()
            point = np.clip(point + step * (math.log1p(length) / length), low, high)
            if length < 1e-5:
                return point
        warn(f"The evidence had no maximum after {_STEPS} steps.", ConvergenceWarning)
        return point

    def _derivatives(self, point: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Twice the gradient, and twice the negative Hessian."""
        precisions, variance = np.exp(point[:-1]), math.exp(point[-1])
        pairs = zip(self._structure.groups, precisions * variance * self._scale, strict=True)
        counts, second = self._structure.derivatives({n: float(x) for own, x in pairs for n in own})
        prior, misfit = precisions * squares, 2 * self._loss / variance
        slope = np.append(counts - prior, misfit - self._terms + counts.sum())
        both = np.column_stack([np.eye(len(counts)), np.ones(len(counts))])
        return slope, both.T @ second @ both + np.diag(np.append(prior, misfit))


def _scaled(precisions: Mapping[str, Scalar], factor: Scalar) -> dict[str, Scalar]:
    """Each precision times the factor. Parameters that share a tensor share the product."""
    products = {id(own): own * factor for own in precisions.values()}
    return {name: products[id(own)] for name, own in precisions.items()}
