"""The predictions of a PyTorch model's posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from camber.laplace.likelihood import DISTRIBUTION, matching
from camber.laplace.predictor import Dampings, Inputs, Moments, Predictor, Validation
from camber.laplace.pytorch import inputs, variances
from camber.laplace.pytorch.reading import probe
from camber.laplace.pytorch.validation import scorer_of
from camber.objective.objective import Objective, variant
from camber.runtime.order import by_position
from camber.runtime.plan import Plan
from camber.runtime.ranks import Ranks


class TorchPredictor(Predictor):
    def _inputs(self, objective: Objective, outputs: Any) -> Inputs:
        return inputs.of_objective(by_position(objective), self._likelihood, outputs)

    def _validation(self, objective: Objective) -> Validation:
        plan, own = Plan.of(objective, "tune"), variant(objective, group=None, penalty=None)
        if self._likelihood.kind != DISTRIBUTION:
            matching(probe(own).likelihood, self._likelihood)
        given = inputs.of_objective(own, self._likelihood)

        def total(sums: np.ndarray) -> np.ndarray:
            ranks = Ranks(objective.group, objective.model, plan.like)
            return ranks.total({"sums": torch.from_numpy(sums)})["sums"].numpy()

        return Validation(given, scorer_of(own, self._likelihood, given.axis), plan.memory, total)

    def _inverse(self, dampings: Dampings, multiples: Sequence[float]) -> variances.Inverse:
        return variances.Inverse(self.structure, dampings, multiples)

    def _exact(self, given: Inputs, inverse: variances.Inverse, covariance: bool) -> list[Moments]:
        return variances.exact(given.objective, inverse, covariance)

    def _drawn(
        self, given: Inputs, dampings: Dampings, draws: int, covariance: bool
    ) -> list[Moments]:
        return variances.drawn(given.objective, self.structure, dampings, draws, covariance)
