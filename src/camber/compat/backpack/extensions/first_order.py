"""The samples' gradients gₙ and their statistics. They work with any loss, extended or not."""

from collections.abc import Sequence
from typing import Any

from camber.base import quantities
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.differentiable import loss_gradients
from camber.compat.backpack.extensions.backprop_extension import (
    BackpropExtension,
    Conclusion,
    reduced,
)
from camber.per_sample.inputs import ALL
from camber.quantities import statistics


class BatchGrad(BackpropExtension):
    """`grad_batch`: the gₙ, of shape (N, …).

    Args:
        subsampling: Indices into the batch, in any order and with repeats.
    """

    def __init__(self, subsampling: Sequence[int] | None = None) -> None:
        super().__init__("grad_batch", subsampling=subsampling)

    def start(self, found: BackwardPass) -> Conclusion:
        quantity = quantities.SampleGradients(self._indices(found.samples))
        return reduced(found, statistics.SampleGradientReducer(quantity, found.job))

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        indices = self._indices(found.samples)
        chosen = ALL if indices is None else indices
        return {name: g.materialize(ALL)[chosen] for name, g in loss_gradients(found).items()}


class BatchL2Grad(BackpropExtension):
    """`batch_l2`: the squared norms ‖gₙ‖², of shape (N,)."""

    def __init__(self) -> None:
        super().__init__("batch_l2")

    def start(self, found: BackwardPass) -> Conclusion:
        return reduced(found, statistics.NormReducer(quantities.SampleSquaredNorms(), found.job))

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        return {name: g.norms() for name, g in loss_gradients(found).items()}


class SumGradSquared(BackpropExtension):
    """`sum_grad_squared`: Σₙ gₙ²."""

    def __init__(self) -> None:
        super().__init__("sum_grad_squared")

    def start(self, found: BackwardPass) -> Conclusion:
        reducer = statistics.SecondMomentReducer(quantities.SecondMoment(), found.job)
        found.request(reducer)
        return lambda: reducer.scaled_sums(1)

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        return {name: g.squares() for name, g in loss_gradients(found).items()}


class Variance(BackpropExtension):
    """`variance`: meanₙ (gₙ − ḡ)²."""

    def __init__(self) -> None:
        super().__init__("variance")

    def start(self, found: BackwardPass) -> Conclusion:
        return reduced(found, statistics.VarianceReducer(quantities.Variance(), found.job))

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        return {
            name: g.squares() / found.samples - (g.sum() / found.samples).square()
            for name, g in loss_gradients(found).items()
        }
