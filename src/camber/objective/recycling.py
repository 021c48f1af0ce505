"""The memory of recent large results, used again once nothing else refers to it.

Fresh pages must be zeroed, and in a virtual machine often fetched from the host. That can take
several times as long as computing per-sample gradients.
"""

import atexit
import math
import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from camber.objective import allocation

_LARGE = 2**24  # bytes; malloc recycles what is much smaller
_KEPT_FOR = 10.0  # seconds; in a slower loop, fresh pages hardly show


class _Block:
    def __init__(self, memory: Tensor) -> None:
        self.memory, self._address = memory, memory.data_ptr()

    def is_unused(self) -> bool:
        storage = torch._C._storage_address(self.memory)  # type: ignore[attr-defined]
        has_moved = self.memory.data_ptr() != self._address  # to grow, or for other processes
        return torch._C._storage_Use_Count(storage) == 1 and not has_moved


_recent: dict[Hashable, list[_Block]] = {}
_timer: threading.Timer | None = None


def empty(like: Tensor, shape: tuple[int, ...], purpose: Hashable) -> Tensor:
    """`like.new_empty(shape)`, in the memory of an earlier tensor for `purpose` if that is free.

    The last two are kept, as a loop usually holds one result while it makes the next.
    """
    if not like.is_cpu or math.prod(shape) * like.element_size() < _LARGE:
        return allocation.empty(like, shape)
    earlier = _recent.pop(purpose, [])  # no other thread sees them until one is lent
    blocks = [b for b in earlier if (b.memory.dtype, b.memory.shape) == (like.dtype, shape)]
    block = next(filter(_Block.is_unused, blocks), None) or _Block(allocation.empty(like, shape))
    lent = like.new_empty(0).set_(block.memory)  # type: ignore[call-overload]
    _recent[purpose] = [*(other for other in blocks if other is not block), block][-2:]
    _release_later()
    return lent


@atexit.register  # a daemon thread must not free tensors while the interpreter shuts down
def release(keep: int = 0) -> None:
    """Leaves memory to the results that use it, but for the most recent `keep` bytes."""
    for purpose, blocks in reversed(_recent.copy().items()):
        keep -= sum(block.memory.nbytes for block in blocks)
        if keep < 0:
            _recent.pop(purpose, None)


def _release_later() -> None:
    global _timer
    if _timer is not None:
        _timer.cancel()
    _timer = timer = threading.Timer(_KEPT_FOR, release)
    timer.daemon = True
    timer.start()
