"""The loss along a line through the parameters."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from camber.autograd.tensors import replaced_values
from camber.base.errors import CamberError
from camber.base.quantities import Loss
from camber.objective.objective import Objective
from camber.objective.seeds import mix_seed
from camber.quantities.collection import collect
from camber.report.findings import Slice
from camber.runtime.plan import Plan


@dataclass(frozen=True)
class Origin:
    """An objective at its present parameters, with its value and its (P,) gradient."""

    objective: Objective
    loss: float
    gradient: Tensor

    def random_direction(self) -> Tensor:
        """A (P,) unit vector that depends on the seed alone."""
        generator = torch.Generator().manual_seed(mix_seed(self.objective.seed, 1))
        vector = torch.randn(len(self.gradient), generator=generator, device="cpu")
        vector = vector.to(self.gradient)
        return vector / length(vector)

    def walk(self, direction: Tensor, curvature: float, points: int) -> Slice:
        """The loss at `points` distances on each side, with downhill as the positive side."""
        slope = float((self.gradient * direction).sum())
        if slope > 0:
            direction, slope = -direction, -slope
        chosen = Plan.of(self.objective, "report").parameters
        steps = self.objective.layout.unflatten(direction)
        reach = self._reach(curvature, math.hypot(*map(length, chosen.values())))
        distances = [reach * index / points for index in range(-points, points + 1)]
        losses = [self._loss_at(chosen, steps, t) if t else self.loss for t in distances]
        return Slice(distances, losses, slope, curvature)

    def _reach(self, curvature: float, size: float) -> float:
        """The distance at which curvature alone would double the loss, and at most `size`."""
        doubling = math.sqrt(2 * abs(self.loss / curvature)) if curvature else 0.0
        return min((limit for limit in (doubling, size) if limit), default=1.0)

    def _loss_at(
        self, chosen: dict[str, Tensor], steps: dict[str, Tensor], distance: float
    ) -> float | None:
        moved = [
            (tensor, (tensor.detach() + distance * steps[name].to(tensor.device)).to(tensor.dtype))
            for name, tensor in chosen.items()
        ]
        with replaced_values(moved):
            try:
                return float(collect(self.objective, Loss()))
            except CamberError:  # only the values differ from a call that worked: it overflowed
                return None


def length(tensor: Tensor) -> float:
    """The norm, by a pairwise sum. `Tensor.norm` loses digits over millions of float32 entries."""
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    return math.sqrt(float(wide.square().sum()))
