"""How `LineSearch` chooses its step size η."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from camber.base.errors import ConvergenceWarning, require_choice, require_count, warn
from camber.optim.optimizer import require_positive, require_range


@dataclass(frozen=True)
class Line:
    """The loss along the ray on which a rule chooses η.

    Attributes:
        value: The loss at η = 0.
        slope: q, minus the derivative of the loss in η there.
        value_at: The loss at any η, for one forward pass. It is infinite where it overflows.
        rounding: The error of a computed loss.
        previous: The η of the last step, if there was one.
        index: The number of steps before this one.
    """

    value: float
    slope: float
    value_at: Callable[[float], float]
    rounding: float
    previous: float | None
    index: int


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The base of the rules."""

    def choose(self, line: Line) -> float | None:
        """The step size, or `None` if no step is to be taken."""
        raise NotImplementedError


@dataclass(frozen=True)
class Fixed(Rule):
    """η is `step_size`."""

    step_size: float = 1.0

    def __post_init__(self) -> None:
        require_positive("step_size", self.step_size)

    def choose(self, line: Line) -> float:
        return self.step_size


@dataclass(frozen=True, kw_only=True)
class _Adaptive(Rule):
    c: float = 0.5
    max_step: float | None = 10.0
    growth: float = 2.0
    steps_per_epoch: int = 500
    norm: Literal["preconditioned", "lipschitz"] = "preconditioned"

    def __post_init__(self) -> None:
        require_positive("c", self.c)
        require_positive("max_step", self.max_step, optional=True)
        require_range("growth", self.growth, least=1)
        require_count("steps_per_epoch", self.steps_per_epoch)
        require_choice("norm", self.norm, ("preconditioned", "lipschitz"))

    def _grown(self, size: float) -> float:
        return size * self.growth ** (1 / self.steps_per_epoch)

    def _capped(self, size: float) -> float:
        return min(size, self.max_step or math.inf)


@dataclass(frozen=True, kw_only=True)
class Armijo(_Adaptive):
    """Shrinks η until L(trial) ≤ L − c·η·q on the same batch (Vaswani et al. 2019).

    Args:
        c: The share of the predicted decrease that a trial must reach, below 1.
        max_step: The largest η, or `None`.
        growth: The factor by which `reset="grow"` raises η over one epoch.
        steps_per_epoch: The length of that epoch.
        norm: `"preconditioned"` tries θ − ηPg, with q = gᵀPg. `"lipschitz"` tries θ − ηg, with
            q = ‖g‖², and the step is preconditioned all the same.
        initial: The η from which the first search starts.
        shrink: The factor on η after a failed trial.
        reset: Where later searches start. `"keep"`: at the last η. `"grow"`: at the last η times
            growth^(1 / steps_per_epoch). `"initial"`: at `initial`. `"epoch"`: at `initial` when
            an epoch starts, and else at the last η.
        max_trials: After that many failures it warns and takes no step.
    """

    initial: float = 1.0
    shrink: float = 0.8
    reset: Literal["keep", "grow", "initial", "epoch"] = "grow"
    max_trials: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("initial", self.initial)
        require_positive("shrink", self.shrink)
        require_range("shrink", self.shrink, below=1)
        require_range("c", self.c, below=1)
        require_choice("reset", self.reset, ("keep", "grow", "initial", "epoch"))
        require_count("max_trials", self.max_trials)

    def choose(self, line: Line) -> float | None:
        if line.slope == 0:
            return line.previous
        size = self._capped(self._start(line))
        for _ in range(self.max_trials):
            # Near a minimum the decrease is lost in rounding, which must not drive η to zero.
            if line.value_at(size) <= line.value - self.c * size * line.slope + line.rounding:
                return size
            size *= self.shrink
        warn(
            f"No step size down to {size / self.shrink:.3g} lowered the loss enough, so no step "
            "was taken. Raise `damping` or `max_trials`, or lower `initial` or `shrink`.",
            ConvergenceWarning,
        )
        return None

    def _start(self, line: Line) -> float:
        new_epoch = self.reset == "epoch" and line.index % self.steps_per_epoch == 0
        restarts = self.reset == "initial" or new_epoch
        size = self.initial if restarts or line.previous is None else line.previous
        return self._grown(size) if self.reset == "grow" else size


@dataclass(frozen=True, kw_only=True)
class Polyak(_Adaptive):
    """η = (L − `lower_bound`) / (c·q), which needs no trial (Loizou et al. 2021).

    Args:
        c: A larger value gives shorter steps.
        max_step: The largest η, or `None`.
        growth: The factor by which a smoothed η may rise over one epoch.
        steps_per_epoch: The length of that epoch.
        norm: q is gᵀPg for `"preconditioned"` and ‖g‖² for `"lipschitz"`.
        smooth: Cap η at the last one times growth^(1 / steps_per_epoch).
        lower_bound: The least loss that a batch can have. At or below it no step is taken.
    """

    smooth: bool = True
    lower_bound: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("lower_bound", self.lower_bound, least=-math.inf)

    def choose(self, line: Line) -> float | None:
        gap = line.value - self.lower_bound
        if gap < -line.rounding:
            warn(
                "The loss is below the Polyak rule's `lower_bound`, so no step was taken. Lower it."
            )
        if gap <= 0:
            return None
        if line.slope == 0:
            return line.previous
        size = self._capped(gap / (self.c * line.slope))
        return min(size, self._grown(line.previous)) if self.smooth and line.previous else size


RULES = {"armijo": Armijo, "polyak": Polyak, "fixed": Fixed}


def to_plain(rule: Rule | str) -> dict[str, Any]:
    """A rule, or the name of one at its defaults, as values that any checkpoint can hold."""
    names: dict[type, str] = {kind: name for name, kind in RULES.items()}
    if isinstance(rule, Rule) and type(rule) in names:
        return {"name": names[type(rule)], **asdict(rule)}
    require_choice("rule, if it is no Armijo(), Polyak() or Fixed(),", rule, RULES)
    return to_plain(RULES[str(rule)]())


def from_plain(plain: dict[str, Any]) -> Rule:
    fields = dict(plain)
    return RULES[fields.pop("name")](**fields)
