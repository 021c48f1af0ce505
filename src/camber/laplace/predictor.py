"""Predictions of a posterior, and their loss on validation data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.laplace.likelihood import Likelihood
from camber.laplace.prediction import Prediction
from camber.laplace.scores import Scorer
from camber.laplace.selection import axis_after
from camber.laplace.structures import Structure
from camber.linalg.arrays import itemsize
from camber.linalg.layout import Array

Dampings = dict[str, float]


@dataclass(frozen=True)
class Inputs:
    """The data to predict for, in its framework's form, and how to read its output.

    Attributes:
        axis: That of the classes before any outputs are chosen.
        split: See `Prediction.by_name`.
    """

    objective: Any
    kind: str
    axis: int
    split: Callable[[Array], dict[str, Array]] | None = None


class Validation(NamedTuple):
    """Validation data.

    Attributes:
        memory: The bytes that may be held.
        total: Adds sums over the ranks.
    """

    inputs: Inputs
    scorer: Scorer
    memory: int
    total: Callable[[np.ndarray], np.ndarray] = np.asarray


class Moments(NamedTuple):
    """Those of one micro-batch's outputs.

    Attributes:
        variance: (n, C, k), for k multiples of the dampings.
        covariance: (n, C, C) for the first of them, if it is wanted. It then gives the variance.
    """

    mean: Array
    variance: Array
    covariance: Array | None


class Predictor(ABC):
    """Linearised predictions for the covariance (C + D)⁻¹, with C the `structure`."""

    def __init__(self, structure: Structure, likelihood: Likelihood) -> None:
        self.structure, self._likelihood = structure, likelihood
        self._latest: tuple[Dampings, Any] | None = None

    @abstractmethod
    def _inputs(self, objective: Any, outputs: Any) -> Inputs: ...

    @abstractmethod
    def _validation(self, objective: Any) -> Validation: ...

    @abstractmethod
    def _inverse(self, dampings: Dampings, multiples: Sequence[float]) -> Any:
        """(C + m · D)⁻¹ for each multiple m, in the form that `_exact` takes."""

    @abstractmethod
    def _exact(self, given: Inputs, inverse: Any, covariance: bool) -> list[Moments]:
        """One backward pass for each output."""

    @abstractmethod
    def _drawn(
        self, given: Inputs, dampings: Dampings, draws: int, covariance: bool
    ) -> list[Moments]:
        """An unbiased estimate, from a product with the Jacobian for each draw of parameters."""

    def _latest_inverse(self, dampings: Dampings) -> Any:
        if self._latest is None or self._latest[0] != dampings:
            self._latest = None  # The old one goes first, as each is as large as the model.
            self._latest = dampings, self._inverse(dampings, [1.0])
        return self._latest[1]

    def predict(
        self,
        objective: Any,
        dampings: Dampings,
        factor: float,
        *,
        covariance: bool,
        outputs: Any,
        draws: int | None,
    ) -> Prediction:
        """The prediction, with its variances multiplied by `factor`."""
        given, xp = self._inputs(objective, outputs), self.structure.xp
        if draws is None:
            parts = self._exact(given, self._latest_inverse(dampings), covariance)
        else:
            parts = self._drawn(given, dampings, draws, covariance)
        if len({(own.mean.shape[1:], own.variance.shape[1]) for own in parts}) > 1:
            raise CamberError(
                "The batches' outputs differ in shape. Pad them to one length, predict them one at "
                "a time, or choose the same `outputs` of each."
            )
        for index, own in enumerate(parts):
            parts[index] = _finished(own, factor, self.structure.device)
        means, variances, pairs = zip(*parts, strict=True)
        mean = xp.concat(means)
        variance = xp.reshape(xp.concat(variances), mean.shape)
        axis = axis_after(outputs, given.axis, mean.ndim)
        joined = xp.concat(pairs) if covariance else None
        return Prediction(mean, variance, joined, given.kind, axis, _split=given.split)

    def validation(
        self, objective: Any, factor: float, draws: int | None
    ) -> Callable[[Dampings, Sequence[float]], np.ndarray]:
        """A function that gives a `Scorer`'s sums for each multiple of some dampings."""
        (given, scorer, memory, total), xp = self._validation(objective), self.structure.xp
        each = (self.structure.layout.size + scorer.entries) * itemsize(self.structure.dtype)
        step = 1 if draws else max(memory // (8 * each), 1)

        def sums(dampings: Dampings, multiples: Sequence[float]) -> list[np.ndarray]:
            if draws is None:
                parts = self._exact(given, self._inverse(dampings, multiples), False)
            else:
                scaled = {name: multiples[0] * damping for name, damping in dampings.items()}
                parts = self._drawn(given, scaled, draws, False)
            mean = xp.concat([xp.reshape(part.mean, (-1,)) for part in parts])
            variances = (_finished(part, factor, self.structure.device).variance for part in parts)
            table = xp.concat([xp.reshape(x, (-1, len(multiples))).T for x in variances], axis=1)
            return [scorer(mean, variance) for variance in table]

        def sums_at(dampings: Dampings, multiples: Sequence[float]) -> np.ndarray:
            groups = (multiples[i : i + step] for i in range(0, len(multiples), step))
            return total(np.stack([row for group in groups for row in sums(dampings, group)]))

        return sums_at


def require_room(
    samples: int, outputs: int, k: int, covariance: bool, entry: int, memory: int
) -> None:
    """Refuses moments that exceed `memory`, for k multiples and `entry` bytes for each number."""
    require_fit(
        f"A prediction for {samples:,} samples of {outputs:,} outputs",
        samples * outputs * (1 + k + outputs * covariance) * entry,
        "Predict fewer samples at a time, choose `outputs`, or do without the covariance.",
        budget=memory,
    )


def _finished(moments: Moments, factor: float, device: Any) -> Moments:
    """Scaled, symmetric, and without the negative variances that rounding may leave."""
    (mean, variance, covariance), xp = moments, array_namespace(moments.mean)
    if covariance is not None:
        covariance = (covariance + covariance.mT) * (factor / 2)
        variance = xp.linalg.diagonal(covariance)[..., None]
        is_diagonal = xp.eye(variance.shape[1], dtype=xp.bool, device=device)
        covariance = xp.where(is_diagonal, xp.abs(variance) * (variance > 0), covariance)
    else:
        variance = variance * factor
    if not xp.all(xp.isfinite(variance)):
        raise CamberError(
            "A variance is not finite, although the output is. Some operation has no finite "
            "derivative here (a root or a norm at zero), or overflows."
        )
    return Moments(mean, xp.maximum(variance, xp.zeros_like(variance)), covariance)
