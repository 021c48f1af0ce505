"""What the callbacks share: a monitor on fixed data, which they take from the first step."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from camber.autograd.fsdp import find_mesh
from camber.base.errors import CamberError, InvalidArgument, require_count, warn
from camber.integrations.reduction import is_mean, mean_of_batches
from camber.monitor.monitor import Figures, Monitor
from camber.monitor.preconditioning import is_known
from camber.objective import batches
from camber.objective.objective import Objective
from camber.runtime import ranks

_FEWEST_SAMPLES, _PARTS_OF_STEP = 4, 8
_ENOUGH_SAMPLES = 64  # No further batch of the first step is kept once there are so many.
_CPU = torch.device("cpu")
_PLAIN = (Tensor, bool, int, float, str, list, tuple, type(None))


class ProbeCallback:
    """The part of a `CurvatureCallback` that knows no framework.

    Attributes:
        monitor: The `Monitor`, with its `history` and `plot`.
    """

    def __init__(
        self, every: int = 100, *, data: Any = None, samples: int | None = None, **options: Any
    ) -> None:
        require_count("samples", samples, optional=True)
        of_monitor, of_objective = (
            {n: options.pop(n) for n in inspect.signature(kind).parameters if n in options}
            for kind in (Monitor, Objective)
        )
        if options:
            raise InvalidArgument(f"Neither Monitor nor Objective takes {', '.join(options)}.")
        self.monitor, self._options = Monitor(None, every=every, **of_monitor), of_objective
        self._data, self._samples = data, samples
        self._probes: list[Any] = []  # The batches of each rank.
        self._own: list[Any] = []  # This rank's, until the ranks have shared theirs.
        self._objectives: tuple[Objective, Objective] | None = None

    @property
    def _has_own_loss(self) -> bool:
        return "loss" in self._options or "forward" in self._options

    @property
    def _needs_batch(self) -> bool:
        enough = max(self._samples or 0, _ENOUGH_SAMPLES)
        return self._data is None and not self._probes and _count(self._own) < enough

    def _keep(self, batch: Any) -> None:
        self._own.append(batches.on_device(batches.private_copy(batches.detached(batch)), _CPU))

    def _start(self, optimizer: Any, steps: int) -> None:
        """Begins a run that has taken so many steps, with what its checkpoint has held, if any."""
        self._objectives = None
        if not (steps and self.monitor.history):
            self._load({"monitor": Monitor(None).state_dict() | {"calls": steps}, "probes": []})
        self.monitor.optimizer = optimizer if is_known(optimizer) else None
        if optimizer is not None and self.monitor.optimizer is None:
            warn("This optimizer's preconditioner is not known, so only the rest is logged.")

    def _step(self, model: nn.Module, accumulation: int, forward: Any = None) -> Figures:
        """One step of the monitor.

        Args:
            accumulation: The batches in a step of training.
            forward: Gives the framework's loss, which serves unless the user has given one.
        """
        if self._objectives is None:
            self._objectives = self._build(model, accumulation, forward)
        return self.monitor.step(self._objectives[0], noise=self._objectives[1])

    def _build(
        self, model: nn.Module, accumulation: int, forward: Any
    ) -> tuple[Objective, Objective]:
        """The objectives for the sharpness and for the noise scale."""
        group = dist.group.WORLD if dist.is_initialized() and dist.get_world_size() > 1 else None
        # A default seed would advance the sequence that the user's own objectives draw from.
        options: dict[str, Any] = {"seed": 0, "group": group if find_mesh(model) is None else None}
        options |= self._options if self._has_own_loss else {"forward": forward, **self._options}
        if self._data is not None:
            return (Objective(model, data=self._data, **options),) * 2
        if not self._probes:
            self._probes, self._own = ranks.gather(group, self._own), []
        # After a restart with more ranks, some share their batches, so that each has one.
        shards = self._probes[ranks.rank(group) % len(self._probes) :: ranks.world_size(group)]
        own, options["single_batch"] = [batch for shard in shards for batch in shard], False
        if not own:
            raise CamberError("The callback has seen no batch go into the model. Pass it `data`.")
        in_step = accumulation * _count(own[:1])
        samples = self._samples or max(in_step // _PARTS_OF_STEP, _FEWEST_SAMPLES)
        few, whole = (_first_samples(own, samples, may_cut=x) for x in (True, False))
        noise = Objective(model, data=own, **options)
        if is_mean(model, few[0], options):
            return Objective(model, data=few, **options), noise
        if self._samples and _count(few) < _count(whole):
            warn(
                "The loss is random or no mean over its samples, so the Hessian takes whole "
                "batches, and more than `samples`. Pass `data` to measure on fewer."
            )
        return mean_of_batches(model, whole, options), noise

    def _saved(self) -> dict[str, Any]:
        """What a checkpoint holds. It must load with `weights_only=True`, on any rank."""
        probes = self._probes if _is_plain(self._probes) else []
        return {"monitor": self.monitor.state_dict(), "probes": probes}

    def _load(self, state: dict[str, Any]) -> None:
        self.monitor.load_state_dict(state["monitor"])
        self._probes, self._own, self._objectives = state["probes"], [], None


def _count(kept: list[Any]) -> int:
    return sum(batches.count_samples(batch) or 1 for batch in kept)


def _first_samples(kept: list[Any], samples: int, *, may_cut: bool) -> list[Any]:
    """A batch whose arrays do not all have rows for each sample, as a graph's, stays whole."""
    found: list[Any] = []
    for batch in kept:
        if (missing := samples - _count(found)) > 0:
            count = _count([batch])
            is_cut = may_cut and missing < count and batches.is_regular(batch, count)
            found.append(batches.take(batch, count, slice(missing)) if is_cut else batch)
    return found


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in _PLAIN
