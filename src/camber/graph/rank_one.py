"""Forms of a linear layer that has one row for each sample.

They give what `Outer` and `Shift` give. On a small model the views of those cost more than the
reductions, and a weight and its bias would each reduce the same cotangent.
"""

from functools import cached_property
from typing import Any

from torch import Tensor

from camber.graph.forms import Inputs, Outer, Shift
from camber.graph.place import Place
from camber.graph.row_sums import squared_norms, summed_products


class SampleRows:
    """(N, W) values, with the reductions that their readers share."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    @cached_property
    def squared(self) -> Tensor:
        return self.values * self.values

    @cached_property
    def norms(self) -> Tensor:
        return squared_norms(self.values)


class RankOne(Outer):
    """gₙ = leftₙ rightₙᵀ (Goodfellow 2015), for (N, O) cotangents and (N, I) inputs."""

    positions, valid = 1, None

    def __init__(self, place: Place, cotangents: SampleRows, inputs: Tensor, anchor: Any) -> None:
        self.place, self.cotangents, self.inputs, self.anchor = place, cotangents, inputs, anchor

    @cached_property
    def left(self) -> Tensor:  # type: ignore[override]
        return self.cotangents.values[:, None, None]

    @cached_property
    def right(self) -> Inputs:  # type: ignore[override]
        return Inputs.held(self.inputs[:, None, None])

    def total(self, weights: Tensor | None = None, factor: float = 1) -> Tensor:
        left = self.cotangents.values
        left = left if weights is None else left * weights[:, None]
        return summed_products(left, self.inputs, factor=factor)

    def squares(self, factor: float = 1) -> Tensor:
        return summed_products(self.cotangents.squared, self.inputs * self.inputs, factor=factor)

    def norms(self) -> Tensor:
        return squared_norms(self.inputs).mul_(self.cotangents.norms)


class RowShift(Shift):
    """gₙ is the cotangent's row."""

    positions = 1

    def __init__(self, place: Place, cotangents: SampleRows, anchor: Any) -> None:
        self.place, self.cotangents, self.anchor = place, cotangents, anchor
        self.gradients = cotangents.values

    @cached_property
    def left(self) -> Tensor:  # type: ignore[override]
        return self.gradients[:, None]

    def squares(self) -> Tensor:
        return self.cotangents.squared.sum(0)

    def norms(self) -> Tensor:
        return self.cotangents.norms
