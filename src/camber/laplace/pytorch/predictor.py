"""Predictions of a posterior, and their loss on validation data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.laplace.likelihood import DISTRIBUTION, Likelihood
from camber.laplace.prediction import Prediction
from camber.laplace.pytorch import inputs, variances
from camber.laplace.pytorch.reading import probe
from camber.laplace.pytorch.validation import Scorer
from camber.laplace.structures import Structure
from camber.objective.objective import Objective, variant
from camber.runtime.order import by_position
from camber.runtime.plan import Plan
from camber.runtime.ranks import Ranks

Dampings = dict[str, float]


class Predictor:
    """Linearised predictions for the covariance (C + D)⁻¹, with C the `structure`."""

    def __init__(self, structure: Structure, likelihood: Likelihood) -> None:
        self.structure, self._likelihood = structure, likelihood
        self._latest: tuple[Dampings, variances.Inverse] | None = None

    def _inverse(self, dampings: Dampings) -> variances.Inverse:
        if self._latest is None or self._latest[0] != dampings:
            self._latest = None  # The old one goes first, as each is as large as the model.
            self._latest = dampings, variances.Inverse(self.structure, dampings, [1.0])
        return self._latest[1]

    def predict(
        self,
        objective: Objective,
        dampings: Dampings,
        factor: float,
        *,
        covariance: bool,
        outputs: Any,
        draws: int | None,
    ) -> Prediction:
        """The prediction, with its variances multiplied by `factor`."""
        given = inputs.of_objective(by_position(objective), self._likelihood, outputs)
        if draws is None:
            parts = variances.exact(given.objective, self._inverse(dampings), covariance)
        else:
            parts = variances.drawn(given.objective, self.structure, dampings, draws, covariance)
        if len({(own.mean.shape[1:], own.variance.shape[1]) for own in parts}) > 1:
            raise CamberError(
                "The batches' outputs differ in shape. Pad them to one length, predict them one at "
                "a time, or choose the same `outputs` of each."
            )
        mean = torch.cat([own.mean for own in parts])
        variance = torch.cat([own.variance for own in parts]).mul_(factor).view(mean.shape)
        pairs = [own.covariance for own in parts if own.covariance is not None]
        axis = inputs.axis_after(outputs, given.axis, mean.ndim)
        joined = torch.cat(pairs).mul_(factor) if pairs else None
        return Prediction(mean, variance, joined, given.kind, axis, _split=given.split)

    def validation(
        self, objective: Objective, factor: float, draws: int | None
    ) -> Callable[[Dampings, Sequence[float]], np.ndarray]:
        """A function that gives a `Scorer`'s sums for each multiple of some dampings."""
        plan, own = Plan.of(objective, "tune"), variant(objective, group=None, penalty=None)
        if self._likelihood.kind != DISTRIBUTION:
            inputs.matching(probe(own).likelihood, self._likelihood)
        given = inputs.of_objective(own, self._likelihood)
        scorer = Scorer(own, self._likelihood, given.axis)
        each = (self.structure.layout.size + scorer.entries) * plan.like.element_size()
        step = 1 if draws else max(plan.memory // (8 * each), 1)

        def sums(dampings: Dampings, multiples: Sequence[float]) -> list[Tensor]:
            if draws is None:
                inverse = variances.Inverse(self.structure, dampings, multiples)
                parts = variances.exact(given.objective, inverse, False)
            else:
                scaled = {name: multiples[0] * damping for name, damping in dampings.items()}
                parts = variances.drawn(given.objective, self.structure, scaled, draws, False)
            mean = torch.cat([part.mean.flatten() for part in parts])
            table = torch.cat([part.variance.flatten(0, 1) for part in parts]).mul_(factor)
            return [scorer(mean, variance) for variance in table.T]

        def sums_at(dampings: Dampings, multiples: Sequence[float]) -> np.ndarray:
            starts = range(0, len(multiples), step)
            rows = torch.stack(
                [row for i in starts for row in sums(dampings, multiples[i : i + step])]
            )
            return (
                Ranks(objective.group, objective.model, plan.like)
                .total({"sums": rows})["sums"]
                .numpy()
            )

        return sums_at
