"""What all reducers of one call share."""

import time
from dataclasses import dataclass, field

from torch import Tensor

from camber.base.errors import warn
from camber.base.memory import require_fit
from camber.linalg.layout import Layout
from camber.per_sample.workspace import Workspace
from camber.runtime.shards.weights import Shards

_VERY_LONG = 120.0  # In seconds.


class Forecast:
    """Warns once when an exact result is going to take very long."""

    def __init__(self) -> None:
        self._has_warned = False

    def check(
        self, started: float, share: float, repeats: float | None, cost: str, advice: str
    ) -> None:
        """Takes the `share` of a micro-batch's work that is done since `started`.

        Args:
            repeats: How many such micro-batches there are, if that is known.
        """
        seconds = (time.perf_counter() - started) / share * max(repeats or 1, 1)
        if seconds > _VERY_LONG and not self._has_warned:
            self._has_warned = True
            minutes = seconds / 60
            duration = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
            scope = "" if repeats else " for each batch"
            warn(f"This exact result takes {cost}, about {duration}{scope}. {advice}")


@dataclass(frozen=True, eq=False)
class Job:
    """The settings of one call.

    Attributes:
        expected_samples: N on this rank, if it is known beforehand.
        is_distributed: Whether sums will be added over ranks.
        tolerates_coupling: Whether a summed result may be split by row where samples affect each
            other. A step of training cannot afford the exact one.
        shards: See `Plan`.
    """

    parameters: dict[str, Tensor]
    layout: Layout
    workspace: Workspace
    expected_samples: int | None = None
    progress: bool | None = None
    is_distributed: bool = False
    tolerates_coupling: bool = False
    shards: Shards | None = None
    _forecast: Forecast = field(default_factory=Forecast)

    @property
    def like(self) -> Tensor:
        return self.workspace.like

    def zeros(self, name: str, *leading: int) -> Tensor:
        return self.like.new_zeros((*leading, *self.parameters[name].shape))

    def require_fit(self, what: str, entries: int, alternative: str) -> None:
        size = entries * self.like.element_size()
        require_fit(what, size, alternative, budget=self.workspace.memory)

    def forecast(self, samples: int, started: float, done: int, count: int, advice: str) -> None:
        """Takes `done` of the `count` backward passes for a micro-batch of so many `samples`."""
        cost = f"{count:,} backward passes for every {samples} samples"
        repeats = self.expected_samples and self.expected_samples / samples
        self._forecast.check(started, done / count, repeats, cost, advice)
