"""How much is made at once of what a piece's graph does not bound, such as per-sample gradients."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from camber.objective.cutting import even_cuts

_CHUNKS_IN_THE_BUDGET = 16  # a few chunks are alive at a time, beside the piece
_CACHED = 2**23  # bytes

_affordable = ContextVar("affordable", default=sys.maxsize)


@contextmanager
def chunks_within(memory: int) -> Iterator[None]:
    """Keeps chunks small enough for a budget of so many bytes."""
    token = _affordable.set(memory // _CHUNKS_IN_THE_BUDGET)
    try:
        yield
    finally:
        _affordable.reset(token)


def chunk_entries(like: Tensor, *, cached: bool) -> int:
    """The size of a chunk: enough for fast kernels or, if `cached`, what stays in a CPU's cache."""
    best = _CACHED if cached and like.is_cpu else 2**26
    return min(best, _affordable.get()) // like.element_size()


def chunks(
    samples: int, entries_each: int, like: Tensor, *, cached: bool = True
) -> Iterator[slice]:
    """Slices of the samples, of about one size, and each of at least one."""
    most = max(chunk_entries(like, cached=cached) // entries_each if entries_each else samples, 1)
    return iter(even_cuts(samples, most) if samples else ())
