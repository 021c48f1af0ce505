"""The interfaces of other libraries: `backpack` and `hessian_eigenthings`."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("backpack", "hessian_eigenthings"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
