"""Memory for large results."""

import ctypes
import mmap
from functools import cache
from typing import Any

from torch import Tensor

_LARGE = 2**22


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`, in huge pages on Linux, as NumPy has its large arrays.

    The first write to ordinary pages takes longer than computing what is written.
    """
    tensor = like.new_empty(shape)
    if tensor.nbytes >= _LARGE and tensor.device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor
