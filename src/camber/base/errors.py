"""Refusals and warnings, and the checks of arguments that raise them."""

import sys
import warnings
from collections.abc import Collection, Mapping
from numbers import Integral
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parents[1])


class CamberError(Exception):
    """The base of every refusal. The message names the cause and the way out."""


class InvalidArgument(CamberError, ValueError):
    """An argument outside its range."""


class CamberWarning(UserWarning):
    """The base of every warning."""


class ConvergenceWarning(CamberWarning):
    """An algorithm stopped before it reached its tolerance."""


def warn(message: str, category: type[Warning] = CamberWarning) -> None:
    """Warn at the user's line, however deep the call is."""
    level = 2
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def warn_of_changes(before: Mapping[str, int], now: Mapping[str, int], since: str) -> None:
    """Names the settings of a model that differ. It cannot refuse, as they may be mere counters."""
    if changed := [name for name, own in before.items() if now.get(name, own) != own]:
        warn(
            f"The model's settings have changed since {since}: {', '.join(changed[:3])}. The "
            "result is wrong if that affects the model's output. Then restore them, or start anew."
        )


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise InvalidArgument(f"{name} must be one of {list(choices)}, not {value!r}.")


def require_count(name: str, value: object, *, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InvalidArgument(f"{name} must be a positive integer, not {value!r}.")
