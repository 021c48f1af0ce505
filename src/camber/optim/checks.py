"""The ranges of the optimizers' numerical options."""

import math
from typing import Any

from camber.base.errors import InvalidArgument
from camber.linalg.arrays import finite_scalar


def require_positive(name: str, value: Any, *, optional: bool = False) -> None:
    if not (optional and value is None) and finite_scalar(name, value) <= 0:
        raise InvalidArgument(f"{name} must be positive, not {value!r}.")


def require_range(name: str, value: Any, *, least: float = 0, below: float = math.inf) -> None:
    if not least <= finite_scalar(name, value) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise InvalidArgument(f"{name} must be at least {least}{limit}, not {value!r}.")
