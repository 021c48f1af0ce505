"""Sharpness and gradient noise, every so many steps of training."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.fsdp import is_dtensor
from camber.autograd.modules import uses_batch_statistics
from camber.base.errors import CamberError, InvalidArgument, require_count, warn
from camber.base.quantities import GradientNoiseScale
from camber.curvature.hessian import Hessian
from camber.linalg.algorithms.eigen import eigh
from camber.linalg.algorithms.estimators import trace
from camber.linalg.algorithms.products import checked_tolerance
from camber.linalg.operator import Operator
from camber.monitor.plotting import plot_history
from camber.monitor.preconditioning import Preconditioning, parameters_of, preconditioned
from camber.objective.objective import Objective, variant
from camber.objective.sums import ObjectiveSum, map_terms, terms_of
from camber.quantities.collection import collect
from camber.quantities.statistics import SingleSample

Figures = dict[str, float]
AnyObjective = Objective | ObjectiveSum


class Monitor:
    """Measures an objective while its model trains. Training is bit for bit the same with it.

    | Figure | What |
    |---|---|
    | `sharpness` | The Hessian's largest eigenvalue |
    | `noise_scale` | `GradientNoiseScale`; NaN if samples cannot be told apart. A sum has none |
    | `preconditioned_sharpness` | That of `preconditioned`; NaN before the optimizer has a P |
    | `trace` | The Hessian's trace, on request |
    | `sharpness/<module>` | The sharpness of one module's own parameters, on request |

    An error in the first measurement is raised. A later one, as when training has diverged, gives
    a warning and NaN, so that a measurement never ends a run.

    Args:
        objective: What to measure, usually on one fixed batch; or a function that returns it, which
            is called for each measurement. With `None`, pass it to `step`.
        optimizer: One that `preconditioned` takes.
        every: The calls of `step` from one measurement to the next.
        trace: Add the trace, from this many products. `True` stands for 30.
        per_layer: Add a sharpness for each module that has chosen parameters, or for these names.
        tol: As in `eigh`. The eigenvalue's relative error is at most this, and usually far less.
        dropout: Leave the modules' modes as they are. By default all but the batch norms are
            measured in evaluation mode.

    Attributes:
        history: A dict for each measurement: its figures, `step` (the calls before it), and with an
            optimizer the `threshold` of stability for the preconditioned sharpness.
    """

    def __init__(
        self,
        objective: AnyObjective | Callable[[], AnyObjective] | None,
        optimizer: torch.optim.Optimizer | None = None,
        every: int = 100,
        *,
        trace: bool | int = False,
        per_layer: bool | list[str] = False,
        tol: float = 0.02,
        dropout: bool = False,
    ) -> None:
        require_count("every", every)
        if not isinstance(trace, bool):
            require_count("trace", trace)
        if optimizer is not None:
            Preconditioning(optimizer)  # This refuses an unknown one now.
        self.objective, self.optimizer, self.every = objective, optimizer, every
        self._trace, self._per_layer = 30 if trace is True else trace, per_layer
        self._tol, self._dropout = checked_tolerance(tol), dropout
        self.history: list[Figures] = []
        self._calls, self._vectors = 0, dict[str, dict[str, Tensor]]()
        self._has_warned_of_noise = False

    def step(
        self, objective: AnyObjective | None = None, *, noise: Objective | None = None
    ) -> Figures:
        """Call it once for each step of training, on every rank.

        Args:
            objective: Measure this one, in place of the monitor's own.
            noise: Take the noise scale of this one. It costs little, and gains from more samples.

        Returns:
            The figures on every `every`-th call, the first included. Otherwise an empty dict.
        """
        step, figures = self._calls, {}
        if step % self.every == 0:
            given = self.objective if objective is None else objective
            figures = self._guarded(given() if callable(given) else given, noise)
            self.history.append({"step": step, **figures})
            if self.optimizer is not None:
                self.history[-1]["threshold"] = Preconditioning(self.optimizer).threshold
        self._calls = step + 1
        return figures

    def _guarded(self, objective: Any, noise: Objective | None) -> Figures:
        if not isinstance(objective, Objective | ObjectiveSum):
            raise InvalidArgument(
                f"Monitor takes a camber.Objective(model, loss, data), not {objective!r}."
            )
        figures: Figures = {}
        try:
            with ExitStack() as stack:
                if not self._dropout:
                    stack.enter_context(without_dropout(objective.model))
                for name, value in self._measure(objective, noise):
                    figures[name] = value
        except CamberError as error:
            if not self.history:
                raise
            warn(f"The monitor could not measure at step {self._calls}: {error}")
            names = (name for name in self.history[-1] if name not in ("step", "threshold"))
            figures = dict.fromkeys(names, math.nan) | figures
        return figures

    def _measure(
        self, objective: AnyObjective, noise: Objective | None
    ) -> Iterator[tuple[str, float]]:
        H = Hessian(map_terms(lambda _, own: _unobtrusive(own), objective))
        yield "sharpness", (sharpness := self._top("sharpness", H, objective))
        if self.optimizer is not None:
            name, found = "preconditioned_sharpness", Preconditioning(self.optimizer)
            parameters = parameters_of(H, self.optimizer)
            if len(parameters) == len(objective.layout.shapes) and found.is_identity(parameters):
                yield name, sharpness
            elif found.is_ready:
                yield name, self._top(name, preconditioned(H, self.optimizer), objective)
            else:
                yield name, math.nan
        if self._trace:
            yield "trace", float(trace(H, self._trace))
        for layer, names in self._layers(objective).items():
            yield f"sharpness/{layer}", float(eigh(H.block(names), tol=self._tol).values[0])
        del H  # Its graphs must be gone before the next are built.
        if len(terms := terms_of(objective if noise is None else noise)) == 1:
            yield "noise_scale", self._noise_scale(terms[0].objective)

    def _noise_scale(self, objective: Objective) -> float:
        """A loss may have a Hessian and no per-sample gradients, as a hand-written scalar does."""
        try:
            return float(collect(_unobtrusive(objective), GradientNoiseScale()))
        except SingleSample:
            return math.nan
        except CamberError as error:
            if not self._has_warned_of_noise:
                self._has_warned_of_noise = True
                warn(f"The monitor gives NaN for the noise scale. {error}")
            return math.nan

    def _top(self, name: str, A: Operator, objective: AnyObjective) -> float:
        """It starts from the last eigenvector. `eigh` then searches for any larger eigenvalue."""
        start, layout = self._vectors.get(name, {}), objective.layout
        fits = layout.shapes == {n: x.shape for n, x in start.items()}
        top = eigh(A, tol=self._tol, start=start if fits else None)
        self._vectors[name] = A.unflatten(top.vectors[:, 0].detach())
        return float(top.values[0].detach())

    def _layers(self, objective: AnyObjective) -> dict[str, Any]:
        if not isinstance(self._per_layer, bool):
            return {name: name for name in self._per_layer}
        layers: dict[str, list[str]] = {}
        for name in objective.layout.shapes if self._per_layer else ():
            layers.setdefault(name.rpartition(".")[0] or name, []).append(name)
        return layers

    def plot(self, path: Any = None) -> Any:
        """Draws the sharpness beside the optimizer's threshold, and the noise scale.

        Args:
            path: A file to save the figure in.

        Returns:
            The Matplotlib figure.
        """
        if not self.history:
            raise CamberError("There is nothing to plot before the first call of step().")
        figure = plot_history(self.history)
        if path is not None:
            figure.savefig(path)
        return figure

    def state_dict(self) -> dict[str, Any]:
        """The count of calls, the history and the last eigenvectors, as plain values.

        It is the same on all ranks, so it leaves out the eigenvectors of a sharded model.
        """
        is_sharded = any(is_dtensor(x) for own in self._vectors.values() for x in own.values())
        # `torch.distributed.checkpoint` takes a tuple for one value, and so loads all of it.
        history = tuple(map(dict, self.history))
        vectors = () if is_sharded else tuple(self._vectors.items())
        return {"calls": self._calls, "history": history, "vectors": vectors}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from there, with the figures that an unbroken run has."""
        self._calls, self.history = state_dict["calls"], list(map(dict, state_dict["history"]))
        self._vectors = dict(state_dict["vectors"])


def _unobtrusive(objective: Objective) -> Objective:
    """No bar among the trainer's. Under batch norm, gradients are split by row."""
    return variant(objective, coupled="approximate", progress=objective.progress or False)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """It sets the flags itself, as some modules merge or convert weights in `train()`."""
    modules = [m for m in model.modules() if m.training and not uses_batch_statistics(m)]
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module in modules:
            module.training = True
