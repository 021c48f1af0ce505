"""How much memory there is, and the refusal of what cannot fit."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import psutil

from camber.base import cgroups
from camber.base.errors import CamberError

_ALWAYS_FITS = 2**24  # asking the system costs more than allocating this much

_claimed = ContextVar("claimed", default=0)


def free_bytes(device: Any = None) -> int:
    """Free memory on a PyTorch or JAX device, or on the host."""
    kind = getattr(device, "type", None)
    if kind in ("cuda", "xpu"):
        backend = getattr(sys.modules["torch"], kind)
        free = backend.mem_get_info(device)[0]
        held = backend.memory_stats_as_nested_dict(device)  # faster than `memory_reserved`
        if not held:  # nothing was allocated yet
            return free
        reserved, used = (held[f"{x}_bytes"]["all"]["current"] for x in ("reserved", "allocated"))
        return free + reserved - used
    stats = device.memory_stats() if hasattr(device, "memory_stats") else None
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return _free_on_host(int(time.monotonic() * 4))


@lru_cache(maxsize=1)
def _free_on_host(tick: int) -> int:
    """Cached for each quarter of a second: on a small model, asking costs as much as the work."""
    return min(psutil.virtual_memory().available, cgroups.headroom())


@contextmanager
def claiming(size: int) -> Iterator[None]:
    """Within the block, operators count `size` bytes of their memory budget as taken."""
    token = _claimed.set(_claimed.get() + size)
    try:
        yield
    finally:
        _claimed.reset(token)


def claimed_bytes() -> int:
    return _claimed.get()


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def require_fit(
    what: str, size: int, alternative: str, *, device: Any = None, budget: int | None = None
) -> None:
    """Refuse `what`, which needs `size` bytes, if it exceeds the budget or else the free memory."""
    if budget is None and size <= _ALWAYS_FITS:
        return
    limit = free_bytes(device) if budget is None else budget
    if size > limit:
        raise CamberError(
            f"{what} needs {format_bytes(size)} of memory, and {format_bytes(limit)} may be used. "
            f"{alternative}"
        )
