"""The seeds of objectives, and of their parts."""

import threading
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from camber.autograd.modules import last_seeding

GLOBAL_GENERATOR_LOCK = threading.RLock()
"""Held while camber has seeded a global generator, and so while its state is not the user's."""

_latest: tuple[Any, int] = (None, 0)


@lru_cache(maxsize=256)
def mix_seed(*parts: int) -> int:
    """One 32-bit seed from several integers. PyTorch's CPU generator reads no more bits."""
    return int(np.random.SeedSequence([part % 2**64 for part in parts]).generate_state(1)[0])


def fresh_seed() -> int:
    """A new seed on each call, in a sequence that `torch.manual_seed` fixes.

    It is read from the state of the global generator, which does not advance, and from the number
    of calls since that state was set.
    """
    global _latest
    with GLOBAL_GENERATOR_LOCK:
        state = zlib.crc32(torch.get_rng_state().numpy().data)
        key = (state, *last_seeding())
        _latest = key, _latest[1] + 1 if _latest[0] == key else 0
        return mix_seed(state, _latest[1])
