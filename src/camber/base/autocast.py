"""Keeps PyTorch's autocast for the user's code, and away from camber's own arithmetic."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")

_suspended: ContextVar[tuple[str, ...]] = ContextVar("suspended", default=())


@contextmanager
def _switched(device_types: tuple[str, ...], *, on: bool) -> Iterator[None]:
    torch = sys.modules["torch"]
    before = {kind: torch.is_autocast_enabled(kind) for kind in device_types}
    token = _suspended.set(() if on else device_types)
    try:
        for kind in device_types:
            torch.set_autocast_enabled(kind, on)
        yield
    finally:
        _suspended.reset(token)
        for kind, enabled in before.items():
            torch.set_autocast_enabled(kind, enabled)


def without_autocast(*device_types: str) -> AbstractContextManager[None]:
    """Turns it off on these types of device. Default: the usual ones."""
    torch, kinds = sys.modules.get("torch"), device_types or _DEVICE_TYPES
    enabled = tuple(filter(torch.is_autocast_enabled, kinds)) if torch else ()
    return _switched(enabled, on=False) if enabled else nullcontext()


def callers_autocast() -> AbstractContextManager[None]:
    """Undoes `without_autocast`, for a function of the user's."""
    suspended = _suspended.get()
    return _switched(suspended, on=True) if suspended else nullcontext()
