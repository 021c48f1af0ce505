"""What a posterior needs of a framework."""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, Protocol, cast

from camber.laplace.likelihood import Fit, Likelihood
from camber.laplace.predictor import Predictor
from camber.laplace.structures import Structure
from camber.linalg.layout import Array, Layout


class Front(Protocol):
    """A module with these functions. A `template` is an objective's model and settings."""

    def running(self) -> AbstractContextManager[Any]:
        """The context for everything that runs the model."""

    def values_of(self, train: Any) -> dict[str, Array]:
        """Copies of the chosen parameters, in the type of the results."""

    def read(self, train: Any) -> tuple[Likelihood, Any]:
        """The likelihood, and whatever else `fit` can use of that reading."""

    def fit(self, train: Any, reading: Any, curvature: Any) -> tuple[Any, Fit]:
        """The curvature in a form that `structure_of` takes, and what else the evidence needs."""

    def predictor(self, structure: Structure, likelihood: Likelihood) -> Predictor: ...

    def signature(self, objective: Any) -> int:
        """A checksum of the objective's model. It refuses anything but an objective."""

    def settings(self, objective: Any) -> dict[str, int]:
        """A checksum for each of the model's attributes, if it has any."""

    def beside(self, objective: Any, structure: Structure, held: Any) -> Any:
        """What `camber.save` takes, where the objective can use it; `held` itself if it is."""

    def restricted(self, objective: Any, layout: Layout) -> Any:
        """The objective with these parameters."""

    def is_objective(self, value: Any) -> bool: ...

    def of_model(self, model: Any, layout: Layout) -> Any:
        """An objective for what `attach` is given."""

    def template(self, objective: Any) -> Any:
        """It holds no data."""

    def on_input(self, template: Any, likelihood: Likelihood, x: Any) -> Any:
        """An objective that calls the model on `x`."""


def front_for(*, is_jax: bool) -> Front:
    """It is imported only now, as it loads its framework."""
    return cast(Front, import_module(f"camber.laplace.{'jax' if is_jax else 'pytorch'}.front"))
