"""One step of training, which changes nothing until all of it is known to be finite."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from camber.autograd.tensors import first_not_finite, replaced_values
from camber.base.errors import CamberError, InvalidArgument
from camber.base.quantities import Gradient, Loss, Quantity
from camber.objective.objective import Objective, variant
from camber.objective.parameters import choose, require_one_device
from camber.objective.seeds import mix_seed
from camber.quantities.collection import collect
from camber.quantities.values import StateChanges
from camber.runtime.isolation import Changes

Tensors = dict[str, Tensor]
State = dict[str, Any]

SHARED = "shared"  # the key in `Optimizer.state` of what belongs to no single parameter


@dataclass(frozen=True)
class Slot:
    """A parameter, the options of its group, and a draft of its next state.

    Entries of the draft are replaced, never written in place, so that a failed step leaves no mark.
    """

    parameter: Tensor
    options: Mapping[str, Any]
    state: State


class Step:
    """What an optimizer works on. Weight decay λ adds λ/2 · ‖θ‖² to what it minimises.

    Attributes:
        objective: It has this step's dropout masks, and the parameters of `slots`.
        slots: The parameters to train, by name, in the model's order.
        options: Those of the first group, for what all groups have in common.
        shared: A draft of the state that belongs to no single parameter.
        index: The number of steps before this one.
        loss: The objective before the step, once `evaluate` has run.
    """

    loss: Tensor

    def __init__(self, optimizer: torch.optim.Optimizer, objective: Objective) -> None:
        if not isinstance(objective, Objective):
            raise InvalidArgument(
                f"step takes a camber.Objective(model, loss, batch), not a "
                f"{type(objective).__name__}. It needs no closure and no backward()."
            )
        self._states = cast("dict[Tensor | str, State]", optimizer.state)
        self.options = optimizer.param_groups[0]
        self.shared = dict(self._states.get(SHARED, {}))
        self.index: int = self.shared.get("step", 0)
        self.slots = {
            name: Slot(parameter, group, dict(self._states.get(parameter, {})))
            for name, parameter, group in _trained(optimizer, objective)
        }
        trained = [slot.parameter for slot in self.slots.values()]
        require_one_device(objective.model, trained, type(optimizer).__name__)
        # A default seed is kept in the state, so that a checkpoint resumes with the same masks.
        seed = (
            objective.seed
            if objective.has_own_seed
            else self.shared.setdefault("seed", objective.seed)
        )
        # Each step draws new masks, and cannot afford exact results for coupled samples.
        self.objective = variant(
            objective,
            layout=choose(objective.model, trained),
            seed=mix_seed(seed, self.index),
            coupled="approximate",
            is_training_step=True,
        )
        self._changes = Changes()

    def evaluate(self, *quantities: Quantity) -> tuple[Any, ...]:
        """The gradient, weight decay included, and then the quantities."""
        wanted = StateChanges(), Loss(), Gradient(), *quantities
        self._changes, self.loss, gradient, *results = collect(self.objective, *wanted)
        for name, slot in self.slots.items():
            if decay := slot.options["weight_decay"]:
                gradient[name] = gradient[name].add(slot.parameter, alpha=decay)
        return gradient, *results

    def decay_term(self) -> float:
        """Σ λ/2 · ‖θ‖² at the parameters' present values."""
        return sum(
            decay / 2 * float(slot.parameter.to(self.loss.dtype).square().sum())
            for slot in self.slots.values()
            if (decay := slot.options["weight_decay"])
        )

    def value_at(self, direction: Tensors, size: float) -> float:
        """Loss and decay at θ − size · direction, with the same masks and no graph."""
        with replaced_values(self._moved(direction, size)):
            try:
                return float(collect(self.objective, Loss())) + self.decay_term()
            except CamberError:  # all but the point passed `evaluate`, so the loss is not finite
                return math.inf

    def commit(self, update: Tensors) -> None:
        """Subtracts the update, and makes the drafts and the running statistics final."""
        moved = self._moved(update, 1.0)
        require_finite(
            (name, value)
            for (name, slot), (_, new) in zip(self.slots.items(), moved, strict=True)
            for value in (new, *slot.state.values())
        )
        for slot, (parameter, value) in zip(self.slots.values(), moved, strict=True):
            parameter.copy_(value)
            self._states[parameter] = slot.state
        self._states[SHARED] = {**self.shared, "step": self.index + 1}
        self._changes.commit(self.objective.model, [slot.parameter for slot in self.slots.values()])

    def _moved(self, direction: Tensors, size: float) -> list[tuple[Tensor, Tensor]]:
        def moved(p: Tensor, change: Tensor) -> Tensor:
            return torch.sub(p, change if size == 1 else size * change, out=torch.empty_like(p))

        return [(s.parameter, moved(s.parameter, direction[n])) for n, s in self.slots.items()]


def inner(first: Tensors, second: Tensors) -> float:
    """The inner product over all parameters."""
    return sum(torch.stack([(x * second[name]).sum() for name, x in first.items()]).tolist())


def require_finite(named: Iterable[tuple[str, Any]]) -> None:
    name = first_not_finite([pair for pair in named if isinstance(pair[1], Tensor)])
    if name is not None:
        raise CamberError(
            f"The step for {name} is not finite, so it was not taken. Raise `damping`, or "
            "lower `lr`."
        )


def _trained(
    optimizer: torch.optim.Optimizer, objective: Objective
) -> list[tuple[str, nn.Parameter, dict[str, Any]]]:
    """The parameters that the optimizer and the objective both have, less the frozen ones."""
    groups = {p: g for g in optimizer.param_groups for p in g["params"] if p.requires_grad}
    named = [(name, p, groups[p]) for name, p in objective.model.named_parameters() if p in groups]
    if len(named) < len(groups):
        raise InvalidArgument(
            f"{len(groups) - len(named)} of the optimizer's parameters are not in the objective's "
            "model. Build the optimizer from model.parameters(), and put any others into the model."
        )
    chosen = [entry for entry in named if entry[0] in objective.layout.shapes]
    if not chosen:
        raise InvalidArgument(
            "There is nothing to train: each of the optimizer's parameters is frozen, or is left "
            "out by the objective's `params`."
        )
    return chosen
