"""The loss along a line through the parameters."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camber.autograd.fsdp import is_dtensor
from camber.autograd.tensors import replaced_values, stored_tensors
from camber.base.errors import CamberError
from camber.base.quantities import Loss
from camber.linalg.layout import Layout
from camber.objective.objective import Objective
from camber.objective.seeds import mix_seed
from camber.quantities.collection import collect
from camber.report.findings import Slice


@dataclass(frozen=True)
class Origin:
    """An objective at its present parameters, with its value and its (P,) gradient.

    For a sharded model, flat vectors are this rank's entries in `layout`.
    """

    objective: Objective
    layout: Layout
    loss: float
    gradient: Tensor

    def random_direction(self) -> Tensor:
        """A (P,) unit vector that depends on the seed alone."""
        generator = np.random.default_rng(mix_seed(self.objective.seed, 1))
        draw: Any = partial(generator.standard_normal, dtype=np.float32)
        vector = torch.from_numpy(self.layout.space.own(draw)).to(self.gradient)
        return vector / self.layout.space.norm(vector)

    def walk(self, direction: Tensor, curvature: float, points: int) -> Slice:
        """The loss at `points` distances on each side, with downhill as the positive side."""
        slope = self.layout.space.dot(self.gradient, direction)
        if slope > 0:
            direction, slope = -direction, -slope
        named = dict[str, Tensor](self.objective.model.named_parameters())
        chosen, steps = (
            {name: named[name] for name in self.layout.shapes},
            self.layout.unflatten(direction),
        )
        size = self.layout.space.norm(self.layout.flatten(chosen).detach().to(self.gradient))
        chosen, steps = ({n: _held_here(x) for n, x in side.items()} for side in (chosen, steps))
        reach = self._reach(curvature, size)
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


def _held_here(tensor: Tensor) -> Tensor:
    """A DTensor's own shard. `to_local` gives a view, whose `.data` the model does not read."""
    return stored_tensors(tensor)[0] if is_dtensor(tensor) else tensor
