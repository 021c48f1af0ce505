"""The log loss of validation data, as a function of the predictive variances."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError
from camber.laplace.prediction import moderated
from camber.linalg.arrays import to_numpy
from camber.linalg.layout import Array

Score = Callable[[Array, Array], Array]
"""Maps some samples' flat means and variances to sums that add up over the data."""


class Scorer:
    """Its sums are the log loss alone or, for a Gaussian, those of `gaussian`.

    Args:
        parts: For each micro-batch, the number of its output's entries and its score.
    """

    def __init__(self, parts: list[tuple[int, Score]]) -> None:
        self._parts = parts
        self.entries = sum(size for size, _ in parts)

    def __call__(self, mean: Array, variance: Array) -> np.ndarray:
        """The sums for flat means and variances of all the data."""
        if self.entries != len(mean):
            raise CamberError("The validation loss reads another tensor than the model's output.")
        ends = accumulate(size for size, _ in self._parts)
        sums = [
            score(mean[end - size : end], variance[end - size : end])
            for (size, score), end in zip(self._parts, ends, strict=True)
        ]
        return to_numpy(array_namespace(mean).stack(sums)).sum(0, dtype=np.float64)


def softmax(mass: Array, axis: int, mean: Array, variance: Array) -> Array:
    """For the `mass` that the targets put on each class, in the output's shape."""
    xp = array_namespace(mass)
    logits = xp.reshape(moderated(mean, variance), mass.shape)
    gaps = logits - xp.max(logits, axis=axis, keepdims=True)
    logarithms = gaps - xp.log(xp.sum(xp.exp(gaps), axis=axis, keepdims=True))
    return -xp.sum(xp.where(mass > 0, mass * logarithms, xp.zeros_like(mass)))[None]


def bernoulli(ones: Array, zeros: Array, mean: Array, variance: Array) -> Array:
    """For the flat masses on the two outcomes."""
    xp, logits = array_namespace(mean), moderated(mean, variance)
    zero = xp.zeros_like(logits)
    return xp.sum(ones * xp.logaddexp(zero, -logits) + zeros * xp.logaddexp(zero, logits))[None]


def gaussian(counts: Array, squares: Array, mean: Array, variance: Array) -> Array:
    """With v the variance over σ²: the number of terms, Σ log(1 + v), and Σ error² / (1 + v)."""
    xp = array_namespace(mean)
    return xp.sum(xp.stack([counts, counts * xp.log1p(variance), squares / (1 + variance)]), axis=1)
