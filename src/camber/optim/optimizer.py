"""What the optimizers share: parameter groups, the course of a step, and exact checkpoints."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from camber.base.errors import InvalidArgument
from camber.base.float32 import in_full_float32
from camber.objective.objective import Objective
from camber.optim.checks import require_range
from camber.optim.step import SHARED, Step, Tensors


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers. All options live in the groups, so checkpoints hold them."""

    _group_options: ClassVar[frozenset[str]] = frozenset(
        {"lr", "damping", "momentum", "weight_decay"}
    )

    def _check(self, options: Mapping[str, Any]) -> None:
        """Refuses the values of a group that are out of range."""
        for name in ("lr", "damping", "weight_decay"):
            require_range(name, options[name])
        require_range("momentum", options["momentum"], below=1)

    def _update(self, step: Step) -> Tensors:
        """What to subtract from each parameter. It writes to nothing but the step's drafts."""
        raise NotImplementedError

    @in_full_float32
    def step(self, objective: Objective) -> Tensor:  # type: ignore[override]
        """Takes one step on an objective, usually that of one batch.

        It draws new dropout masks and Monte-Carlo samples. What one forward pass writes to the
        model, such as running statistics, is kept. It neither reads nor writes `.grad`.
        If it raises, the model and the optimizer are as they were.

        Returns:
            The detached loss before the step, without weight decay.
        """
        with torch.inference_mode(False), torch.no_grad():
            step = Step(self, objective)
            step.commit(self._update(step))
        return step.loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, which may have their own `lr`, `damping`, `momentum`, `weight_decay`."""
        first = self.param_groups[0] if self.param_groups else self.defaults
        for name in (first.keys() & self.defaults.keys()) - self._group_options:
            if param_group.setdefault(name, first[name]) != first[name]:
                raise InvalidArgument(
                    f"{name} holds for all groups, so pass it to {type(self).__name__} itself. "
                    f"A group may have its own {', '.join(sorted(self._group_options))}."
                )
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the options and the state. Training then goes on bit for bit."""
        saved_groups = state_dict["param_groups"]
        if missing := self.defaults.keys() - saved_groups[0].keys() - {"differentiable"}:
            raise InvalidArgument(
                f"This state is not that of a {type(self).__name__}: it lacks {sorted(missing)}."
            )
        # PyTorch rounds the state to each parameter's dtype, with a warning. Ours is float32 at
        # least, so it is put back below.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            super().load_state_dict(state_dict)
        states, device = state_dict["state"], self.param_groups[0]["params"][0].device
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                if key in states:
                    self.state[parameter] = _moved(states[key], parameter.device)
        if SHARED in states:
            self.state[SHARED] = _moved(states[SHARED], device)  # type: ignore[index]


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value
