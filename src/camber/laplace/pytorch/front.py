"""The `Front` of a PyTorch model."""

from typing import Any

from camber.autograd.second_order import recording_gradients as running
from camber.laplace.likelihood import Likelihood
from camber.laplace.pytorch import fitting
from camber.laplace.pytorch.fitting import fit, values_of
from camber.laplace.pytorch.inputs import of_model_input as on_input
from camber.laplace.pytorch.predictor import TorchPredictor as predictor
from camber.laplace.pytorch.reading import probe
from camber.laplace.structures import Structure
from camber.linalg.layout import Layout
from camber.linalg.saving import map_arrays
from camber.objective.objective import Objective, variant
from camber.objective.sums import Summable
from camber.runtime.plan import Plan
from camber.runtime.settings import settings_of

__all__ = ["fit", "on_input", "predictor", "running", "values_of"]


def read(train: Objective) -> tuple[Likelihood, Likelihood]:
    likelihood = probe(train).likelihood
    return likelihood, likelihood


def signature(objective: Objective) -> int:
    Plan.of(objective, "Laplace")
    return fitting.signature(objective.model)


def settings(objective: Objective) -> dict[str, int]:
    return settings_of(objective.model)


def beside(objective: Objective, structure: Structure, held: Any) -> Any:
    device = Plan.of(objective, "Laplace").like.device
    return held if device == structure.device else map_arrays(held, lambda x: x.to(device))


def restricted(objective: Objective, layout: Layout) -> Objective:
    return variant(objective, layout=layout)


def is_objective(value: Any) -> bool:
    return isinstance(value, Summable)


def of_model(model: Any, layout: Layout) -> Objective:
    is_given = isinstance(model, Objective)
    return model if is_given else Objective(model, data=[], params=list(layout.shapes))


def template(objective: Objective) -> Objective:
    return variant(objective, data=None)
