"""The linearised prediction of a posterior, its scores and its plots."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError, InvalidArgument, require_count
from camber.laplace.likelihood import BERNOULLI, GAUSSIAN, SOFTMAX
from camber.linalg.arrays import to_numpy
from camber.linalg.layout import Array


def moderated(mean: Array, variance: Array) -> Array:
    """Logits whose softmax or sigmoid is the probit approximation of its mean (MacKay 1992)."""
    return mean / array_namespace(mean).sqrt(1 + variance * (math.pi / 8))


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The Gaussian over the outputs of the linearised model (Immer, Korzepa and Bauer 2021).

    Attributes:
        mean: The model's output. After a last log-softmax or sigmoid, it is the logits. Of a
            distribution, it is the tensors that define it, side by side.
        variance: Of the same shape, and without the noise.
        covariance: (N, C, C) between each sample's flattened outputs, if it was asked for.
        likelihood: `"softmax"`, `"bernoulli"`, `"gaussian"` or `"distribution"`.
        axis: That of a softmax's classes, or `None` if the chosen outputs have none.
        noise: The standard deviation of a Gaussian likelihood.
    """

    mean: Array
    variance: Array
    covariance: Array | None
    likelihood: str
    axis: int | None = -1
    noise: float = 1.0
    _split: Callable[[Array], dict[str, Array]] | None = None

    @property
    def probabilities(self) -> Array:
        """Of each class, by the probit approximation. It has the mean's shape."""
        xp, logits = array_namespace(self.mean), moderated(self.mean, self.variance)
        if self.likelihood == BERNOULLI:
            return 1 / (1 + xp.exp(-logits))
        if self.likelihood != SOFTMAX or self.axis is None:
            raise CamberError("This prediction has no axis of classes. Use .mean and .variance.")
        powers = xp.exp(logits - xp.max(logits, axis=self.axis, keepdims=True))
        return powers / xp.sum(powers, axis=self.axis, keepdims=True)

    @property
    def point(self) -> "Prediction":
        """The prediction of the point estimate, to compare with."""
        return replace(self, variance=0 * self.variance, covariance=None)

    def by_name(self, values: Array) -> dict[str, Array]:
        """A distribution's `mean` or `variance`, by the names of its tensors, such as `"loc"`."""
        if self._split is None:
            raise CamberError("Only the whole output of a distribution has names.")
        return self._split(values)

    def _outcomes(self, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        """(R, C) probabilities and (R,) labels, without those that are negative."""
        table = to_numpy(self.probabilities).astype(np.float64)
        labels = to_numpy(labels)
        if self.likelihood == BERNOULLI:
            labels = labels.reshape(table.shape) if labels.size == table.size else labels
            table = np.stack([1 - table, table], -1)
        else:
            table = np.moveaxis(table, self.axis or -1, -1)
        is_class = (labels == np.round(labels)) & (labels < table.shape[-1])
        if labels.shape != table.shape[:-1] or not is_class.all() or not (labels >= 0).any():
            raise InvalidArgument(
                f"labels must have shape {table.shape[:-1]} and hold classes below "
                f"{table.shape[-1]}, or a negative number for an entry that does not count."
            )
        return table[labels >= 0], labels[labels >= 0].astype(int)

    def log_loss(self, labels: Array) -> float:
        """The mean negative log-probability of the labels. Negative labels do not count."""
        table, labels = self._outcomes(labels)
        with np.errstate(divide="ignore"):
            return float(-np.log(table[np.arange(len(table)), labels]).mean())

    def reliability(self, labels: Array, bins: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """The mean confidence and the accuracy, in bins of equal size by confidence."""
        require_count("bins", bins)
        table, labels = self._outcomes(labels)
        pairs = np.stack([table.max(1), table.argmax(1) == labels], 1)
        parts = np.array_split(pairs[pairs[:, 0].argsort(kind="stable")], min(bins, len(pairs)))
        confidence, accuracy = np.transpose([part.mean(0) for part in parts])
        return confidence, accuracy

    def calibration_error(self, labels: Array, bins: int = 10) -> float:
        """The mean gap between confidence and accuracy over the bins of `reliability`."""
        return float(np.abs(np.subtract(*self.reliability(labels, bins))).mean())

    def plot_reliability(self, labels: Array, ax: Any = None, bins: int = 10, **style: Any) -> Any:
        """Draws accuracy against confidence, and returns the axes. `style` goes to `ax.plot`."""
        curve, ax = self.reliability(labels, bins), _axes(ax)
        if not ax.lines:
            ax.axline((1, 1), slope=1, color="grey", linestyle=":")
        ax.plot(*curve, **{"marker": "o", **style})
        ax.set(xlabel="Confidence", ylabel="Accuracy")
        return ax

    def plot_band(self, x: Array, ax: Any = None, width: float = 2.0, **style: Any) -> Any:
        """Draws a regression with one input and one output, and returns the axes.

        The inner band is `width` standard deviations of the function. The outer adds the noise.
        """
        x, mean, variance = (to_numpy(own).ravel() for own in (x, self.mean, self.variance))
        if self.likelihood != GAUSSIAN or not len(x) == len(mean) == len(self.mean):
            raise InvalidArgument(
                "A band needs a Gaussian likelihood, and one x and one output for each sample. "
                "Choose the output with predict(x, outputs=[i])."
            )
        order, ax = x.argsort(), _axes(ax)
        x, mean = x[order], mean[order]
        colour = ax.plot(x, mean, **style)[0].get_color()
        for noise in (self.noise, 0):
            half = width * np.sqrt(variance[order] + noise**2)
            ax.fill_between(x, mean - half, mean + half, color=colour, alpha=0.2, linewidth=0)
        return ax

    def __repr__(self) -> str:
        return f"<Prediction: {self.likelihood} likelihood, shape {tuple(self.mean.shape)}>"


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]
