"""The multiple of the prior precision, and the noise, with the least validation loss."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# Powers of ten, relative to the evidence's choice. At the last, the prediction is the point's.
_EXPONENTS = np.arange(-4, 8.1, 0.5)


class Choice(NamedTuple):
    loss: float
    multiple: float
    noise: float | None


def best_multiple(sums_at: Callable[[Sequence[float]], np.ndarray], noise: float | None) -> Choice:
    """Evaluates a grid, and interpolates, as the loss is smooth in the multiple's logarithm.

    Args:
        sums_at: Gives a row of a `Scorer`'s sums for each multiple.
        noise: That of a Gaussian, or `None` for the best one, which has a closed form.
    """
    from scipy.interpolate import CubicSpline  # Late, as it takes half a second.

    fine = np.linspace(_EXPONENTS[0], _EXPONENTS[-1], 50 * (len(_EXPONENTS) - 1) + 1)
    sums = sums_at((10**_EXPONENTS).tolist())
    losses, noises = sums[:, 0], None
    if sums.shape[1] > 1:
        terms, logarithms, squares = sums.T
        variances = np.maximum(squares / terms, 1e-300) if noise is None else noise**2 + 0 * terms
        losses = (terms * np.log(variances) + logarithms + squares / variances) / 2
        noises = np.exp(CubicSpline(_EXPONENTS, np.log(variances) / 2)(fine))
    # Only the best point's neighbours count: a loss that is huge far away would make a spline ring.
    middle = int(np.nanargmin(losses))
    near = slice(max(middle - 2, 0), middle + 3)
    places = np.flatnonzero(np.abs(fine - _EXPONENTS[middle]) < 0.5)
    is_smooth = np.isfinite(losses[near]).all()
    curve = CubicSpline(_EXPONENTS[near], losses[near])(fine[places]) if is_smooth else None
    best = 50 * middle if curve is None else places[curve.argmin()]
    loss = losses[middle] if curve is None else curve.min()
    return Choice(
        float(loss), float(10 ** fine[best]), None if noises is None else float(noises[best])
    )
