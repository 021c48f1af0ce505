"""What the optimizers share: parameter groups, the course of a step, and exact checkpoints."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from camber.base.errors import InvalidArgument, require_choice
from camber.base.float32 import in_full_float32
from camber.linalg.arrays import finite_scalar
from camber.objective.objective import Objective
from camber.objective.sums import ObjectiveSum, Summable
from camber.optim.step import SHARED, Step, Tensors

_ITEMS = "items"


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers. All options live in the groups, so checkpoints hold them."""

    _group_options: ClassVar[frozenset[str]] = frozenset(
        {"lr", "damping", "momentum", "weight_decay"}
    )

    _options_of_old_states: ClassVar[dict[str, Any]] = {}

    def _check(self, options: Mapping[str, Any]) -> None:
        """Refuses the values of a group that are out of range."""
        for name in ("lr", "damping", "weight_decay"):
            require_range(name, options[name])
        require_range("momentum", options["momentum"], below=1)

    def _update(self, step: Step) -> Tensors:
        """What to subtract from each parameter. It writes to nothing but the step's drafts."""
        raise NotImplementedError

    def step(
        self,
        closure: Callable[[], Any] | Objective | ObjectiveSum | None = None,
        *,
        objective: Objective | ObjectiveSum | None = None,
        curvature: Objective | ObjectiveSum | None = None,
    ) -> Any:
        """Takes one step on an objective, usually that of one batch.

        It draws new dropout masks and Monte-Carlo samples. What one forward pass writes to the
        model, such as running statistics, is kept. It neither reads nor writes `.grad`.
        If it raises, the model and the optimizer are as they were.

        Args:
            closure: The objective; or a function that is called once, first, and may return it.
            objective: The objective, if the closure does not give it.
            curvature: Another objective on the same model, whose curvature is taken in its place.

        Returns:
            The detached loss before the step, without weight decay.
        """
        if closure is None and objective is None and not any(g["lr"] for g in self.param_groups):
            return None  # `torch.distributed.checkpoint` takes this step to make the state.
        with torch.enable_grad():
            given = closure() if callable(closure) else closure
        if isinstance(given, Summable) and objective is not None:
            raise InvalidArgument("step got two objectives. Pass the second as `curvature`.")
        return self._take_step(given if objective is None else objective, curvature)

    @in_full_float32
    def _take_step(self, objective: Any, curvature: Any) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            step = Step(self, objective, curvature)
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

    def state_dict(self) -> dict[str, Any]:
        """The options and the state, as plain values.

        `torch.distributed.checkpoint` loads only the keys that a new optimizer has too, and takes
        a tuple for one value. So each state is a tuple of its items, and every parameter has one.
        """
        saved = super().state_dict()
        states, groups = saved["state"], saved["param_groups"]
        groups[0][SHARED] = tuple(states.get(SHARED, {}).items())
        keys = (key for group in groups for key in group["params"])
        saved["state"] = {key: {_ITEMS: tuple(states.get(key, {}).items())} for key in keys}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the options and the state. Training then goes on bit for bit."""
        groups = [self._options_of_old_states | group for group in state_dict["param_groups"]]
        if missing := self.defaults.keys() - groups[0].keys() - {"differentiable"}:
            raise InvalidArgument(
                f"This state is not that of a {type(self).__name__}: it lacks {sorted(missing)}."
            )
        states = {key: dict(own.get(_ITEMS, own)) for key, own in state_dict["state"].items()}
        shared = dict(groups[0].pop(SHARED, states.get(SHARED, {})))
        # PyTorch would round the state to each parameter's dtype. Ours is float32 at least.
        super().load_state_dict({"state": {}, "param_groups": groups})
        for group, saved in zip(self.param_groups, groups, strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                if states.get(key):
                    self.state[parameter] = moved(states[key], parameter.device)
        if shared:
            device = self.param_groups[0]["params"][0].device
            self.state[SHARED] = moved(shared, device)  # type: ignore[index]


class AdaptiveOptimizer(Optimizer):
    """One whose damping follows `adaptive_damping`."""

    @property
    def adaptive_damping(self) -> float:
        """What has been added to each group's `damping`."""
        return self.state.get(SHARED, {}).get("damping", 0.0)  # type: ignore[call-overload]

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        require_choice("adaptive", options["adaptive"], (False, True))


def require_positive(name: str, value: Any, *, optional: bool = False) -> None:
    if not (optional and value is None) and finite_scalar(name, value) <= 0:
        raise InvalidArgument(f"{name} must be positive, not {value!r}.")


def require_range(name: str, value: Any, *, least: float = 0, below: float = math.inf) -> None:
    if not least <= finite_scalar(name, value) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise InvalidArgument(f"{name} must be at least {least}{limit}, not {value!r}.")


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value
