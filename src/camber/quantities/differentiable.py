"""`collect(..., create_graph=True)`: differentiable formulas for the first-order quantities."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from camber.autograd.vjp import gradients
from camber.base import quantities
from camber.base.errors import CamberError, InvalidArgument
from camber.base.quantities import Quantity
from camber.capture.capture import Capture
from camber.capture.differentiable import WholeGraphs
from camber.linalg.derivatives import with_gradient_of
from camber.objective.objective import Objective
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.inputs import ALL
from camber.per_sample.workspace import Workspace
from camber.quantities.statistics import noise_scale
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.plan import Plan

Tensors = dict[str, Tensor]
Moment = Callable[[SampleGradient], Tensor]


class _Formulas:
    """The quantities as functions of everything that requires grad."""

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self.graphs, self._plan = WholeGraphs(objective, plan), plan
        self._totals: list[Tensor] = []
        self._samples: list[tuple[int, dict[str, SampleGradient]]] = []
        self.counts = self.graphs.run(self._visit)

    def _visit(self, micro_batch: MicroBatch) -> None:
        loss, plan = micro_batch.loss, self._plan
        self._totals.append(loss.total)
        if plan.per_sample:
            if micro_batch.coupling:  # How a gradient is split by row depends on the graph's form.
                raise CamberError(
                    "Per-sample results take no create_graph=True where the samples affect each "
                    f"other: {micro_batch.coupling}."
                )
            capture = Capture(micro_batch, plan.parameters, Workspace(plan.like, plan.memory))
            is_slow = any(map(capture.needs_own_passes, plan.parameters))
            self.graphs.hold(micro_batch, loss.samples if is_slow else 1)
            cotangent = self.graphs.output_gradient(loss)
            self._samples.append((loss.samples, capture.with_graph(cotangent)))

    def loss(self, quantity: Any = None) -> Tensor:
        value = torch.stack([total.to(self._plan.like) for total in self._totals]).sum()
        penalty = self.graphs.checks.penalty()
        return value * self.counts.scale + (0 if penalty is None else penalty)

    def gradient(self, quantity: Any = None) -> Tensors:
        found = gradients([self.loss()], self._plan.leaves, create_graph=True)
        return dict(zip(self._plan.parameters, found, strict=True))

    def _each(self, name: str, moment: Moment, *shape: int) -> list[Tensor]:
        """A moment for each micro-batch. -1 in its `shape` stands for the samples."""
        return [
            moment(found[name])
            if name in found
            else self._plan.like.new_zeros([count if size < 0 else size for size in shape])
            for count, found in self._samples
        ]

    def _summed(self, moment: Moment, factor: float) -> Tensors:
        return {
            name: factor * torch.stack(self._each(name, moment, *p.shape)).sum(0)
            for name, p in self._plan.parameters.items()
        }

    def sample_gradients(self, quantity: Any = None) -> Tensors:
        indices = getattr(quantity, "indices", None)
        rows = {
            name: torch.cat(self._each(name, lambda g: g.materialize(ALL), -1, *p.shape))
            for name, p in self._plan.parameters.items()
        }
        chosen = ALL if indices is None else list(indices)
        return {name: x[chosen] * self.counts.sample_scale for name, x in rows.items()}

    def norms(self, quantity: Any = None) -> Tensors:
        return {
            name: torch.cat(self._each(name, SampleGradient.norms, -1))
            * self.counts.sample_scale**2
            for name in self._plan.parameters
        }

    def gram(self, quantity: Any) -> Tensor:
        rows = [x.reshape(len(x), -1) for x in self.sample_gradients().values()]
        return torch.stack([x @ x.T for x in rows]).sum(0)

    def clipped(self, quantity: quantities.ClippedGradient) -> Tensors:
        squares = torch.stack(list(self.norms().values())).sum(0)
        weights = (squares / quantity.max_norm**2).clamp(min=1).rsqrt()
        weights = weights * self.counts.scale / self.counts.sample_scale
        return {n: torch.tensordot(weights, x, 1) for n, x in self.sample_gradients().items()}

    def second_moment(self, quantity: Any = None) -> Tensors:
        return self._summed(SampleGradient.squares, self.counts.square_scale)

    def _mean(self) -> Tensors:
        return self._summed(SampleGradient.sum, self.counts.sample_scale / self.counts.samples)

    def variance(self, quantity: Any = None) -> Tensors:
        mean = self._mean()
        return {name: x - mean[name].square() for name, x in self.second_moment().items()}

    def noise_scale(self, quantity: Any) -> Tensor:
        return noise_scale(self.variance(), self._mean(), self.counts.samples)


_FORMULAS: dict[type, Any] = {
    quantities.Loss: _Formulas.loss,
    quantities.Gradient: _Formulas.gradient,
    quantities.SampleGradients: _Formulas.sample_gradients,
    quantities.SampleSquaredNorms: _Formulas.norms,
    quantities.SampleGram: _Formulas.gram,
    quantities.ClippedGradient: _Formulas.clipped,
    quantities.SecondMoment: _Formulas.second_moment,
    quantities.Variance: _Formulas.variance,
    quantities.GradientNoiseScale: _Formulas.noise_scale,
}


def require_differentiable(wanted: Sequence[Quantity]) -> None:
    for quantity in wanted:
        if type(quantity) not in _FORMULAS:
            raise InvalidArgument(
                f"{type(quantity).__name__} takes no create_graph=True. These do: "
                f"{', '.join(kind.__name__ for kind in _FORMULAS)}. For curvature, pass it to "
                "`trace` or `eigh`."
            )


def with_graphs(
    objective: Objective, plan: Plan, wanted: Sequence[Quantity], results: Sequence[Any]
) -> tuple[Any, ...]:
    """The results of `collect`, connected to the parameters and all else that requires grad."""
    per_sample = any(type(q) not in (quantities.Loss, quantities.Gradient) for q in wanted)
    formulas = _Formulas(objective, replace(plan, per_sample=per_sample, ordered=per_sample))

    def connected(quantity: Quantity, result: Any) -> Any:
        formula = _FORMULAS[type(quantity)](formulas, quantity)
        if isinstance(result, dict):
            return {name: with_gradient_of(x, formula[name].to(x)) for name, x in result.items()}
        return with_gradient_of(result, formula.to(result))

    with formulas.graphs.passes.session():
        return tuple(map(connected, wanted, results))
