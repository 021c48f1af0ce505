"""One step of training, which changes nothing until all of it is known to be finite."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from camber.autograd.tensors import first_not_finite, replaced_values
from camber.base.errors import CamberError, InvalidArgument
from camber.base.quantities import Gradient, Loss, Quantity
from camber.objective.objective import Objective, variant
from camber.objective.parameters import choose, require_one_device
from camber.objective.seeds import mix_seed
from camber.objective.sums import ObjectiveSum, map_terms
from camber.optim import forward_writes
from camber.quantities.collection import collect
from camber.quantities.values import StateChanges
from camber.runtime.isolation.state import Changes

Tensors = dict[str, Tensor]
State = dict[str, Any]

SHARED = "shared"  # The key in `Optimizer.state` of what belongs to no single parameter.


@dataclass(frozen=True)
class Slot:
    """A parameter, the options of its group, and a draft of its next state.

    The draft is a shallow copy of the optimizer's state. Its entries are replaced and never written
    in place, so that a failed step changes nothing.
    """

    parameter: Tensor
    options: Mapping[str, Any]
    state: State


class Step:
    """What an optimizer works on. Weight decay λ adds λ/2 · ‖θ‖² to what it minimises.

    Attributes:
        objective: The user's, with a seed for this step alone, and for the parameters of `slots`.
        curvature: The same for the objective that gives the curvature, if that is another.
        slots: The parameters to train, by name, in the model's order.
        options: The first group's options. Read only those that all groups have in common.
        shared: A draft of the state that belongs to no single parameter.
        index: The number of steps before this one.
        loss: The objective before the step, once `evaluate` has run.
    """

    loss: Tensor

    def __init__(self, optimizer: torch.optim.Optimizer, objective: Any, curvature: Any) -> None:
        self._states = cast("dict[Tensor | str, State]", optimizer.state)
        self.options = optimizer.param_groups[0]
        self.shared = dict(self._states.get(SHARED, {}))
        self.index: int = self.shared.get("step", 0)
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        trained = trained_parameters(groups, objective)
        self.slots = {
            name: Slot(p, groups[p], dict(self._states.get(p, {}))) for name, p in trained.items()
        }
        require_one_device(objective.model, trained.values(), type(optimizer).__name__)
        self.objective = self.curvature = for_step(objective, trained, self.shared, self.index)
        if curvature is not None:
            is_objective = isinstance(curvature, Objective | ObjectiveSum)
            if not is_objective or curvature.model is not objective.model:
                raise InvalidArgument("curvature must be a camber.Objective on the same model.")
            self.curvature = for_step(curvature, trained, self.shared, self.index)
        self._changes = Changes()
        self._parameters = {name: slot.parameter for name, slot in self.slots.items()}
        self._start = self._parameters  # The values that the update is subtracted from.

    def evaluate(self, *quantities: Quantity) -> tuple[Any, ...]:
        """The gradient, weight decay included, and then the quantities."""
        is_same = self.curvature is self.objective
        wanted = StateChanges(), Loss(), Gradient(), *(quantities if is_same else ())
        self._changes, self.loss, gradient, *results = collect(self.objective, *wanted)
        results += [collect(self.curvature, quantity) for quantity in quantities if not is_same]
        # The gradient belongs to the values that the forward pass used, so the step starts there.
        self._start = forward_writes.written_values(self._changes, self._parameters)
        for name, slot in self.slots.items():
            if decay := slot.options["weight_decay"]:
                gradient[name] = gradient[name].add(self._start[name], alpha=decay)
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
        # This forward pass repeats the first one's writes, so it must start from the old values.
        with replaced_values(self._moved(self._parameters, direction, size)):
            try:
                return float(collect(self.objective, Loss())) + self.decay_term()
            except CamberError:  # Only θ differs from `evaluate`, so the loss is not finite here.
                return math.inf

    def commit(self, update: Tensors) -> None:
        """Subtracts the update, and makes the drafts and the forward pass's writes final."""
        moved = self._moved(self._start, update, 1.0)
        require_finite(
            (name, value)
            for (name, slot), (_, new) in zip(self.slots.items(), moved, strict=True)
            for value in (new, *slot.state.values())
        )
        forward_writes.commit(self._changes, self.objective.model, self._parameters.values())
        for slot, (parameter, value) in zip(self.slots.values(), moved, strict=True):
            parameter.copy_(value)
            self._states[parameter] = slot.state
        self._states[SHARED] = {**self.shared, "step": self.index + 1}

    def _moved(
        self, start: Tensors, direction: Tensors, size: float
    ) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, with the value start − size · direction in its own type."""

        def moved(name: str, parameter: Tensor) -> Tensor:
            change = direction[name] if size == 1 else size * direction[name]
            return torch.sub(start[name], change, out=torch.empty_like(parameter))

        return [(p, moved(name, p)) for name, p in self._parameters.items()]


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


def trained_parameters(params: Iterable[Tensor], objective: Any) -> Tensors:
    """Those of `params` that the objective has too, less the frozen ones, in the model's order."""
    if not isinstance(objective, Objective | ObjectiveSum):
        raise InvalidArgument(
            f"This takes a camber.Objective(model, loss, batch), not a {type(objective).__name__}. "
            "A closure must return one, in place of calling backward(). Under Lightning, set "
            "automatic_optimization = False and call self.optimizers().step(objective=...)."
        )
    wanted = {p for p in params if p.requires_grad}
    named = {name: p for name, p in objective.model.named_parameters() if p in wanted}
    if len(named) < len(wanted):
        raise InvalidArgument(
            f"{len(wanted) - len(named)} of the optimizer's parameters are not in the objective's "
            "model. Build the optimizer from model.parameters(), and put any others into the model."
        )
    chosen: Tensors = {name: p for name, p in named.items() if name in objective.layout.shapes}
    if not chosen:
        raise InvalidArgument(
            "There is nothing to train: each of the optimizer's parameters is frozen, or is left "
            "out by the objective's `params`."
        )
    return chosen


def for_step(objective: Any, trained: Tensors, shared: State, index: int | None) -> Any:
    """The objective for these parameters, with masks and samples for the step `index` alone.

    Args:
        shared: It keeps a default seed, so that a checkpoint resumes with the same draws.
        index: `None` keeps the seed as it is.
    """
    is_whole = trained.keys() == objective.layout.shapes.keys()
    layout = objective.layout if is_whole else choose(objective.model, list(trained.values()))

    def changed(position: int, own: Objective) -> Objective:
        seed = own.seed if own.has_own_seed else shared.setdefault("seed", own.seed) + position
        seed = own.seed if index is None else mix_seed(seed, index)
        # Exact per-sample results are too slow for training where samples affect each other.
        return variant(own, layout=layout, seed=seed, coupled="approximate", is_training_step=True)

    return map_terms(changed, objective)
