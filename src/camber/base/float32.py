"""Keeps float32 arithmetic at its full precision.

On a GPU, PyTorch's convolutions and all of JAX's matrix products round their float32 operands to
ten bits (TF32) by default. A product with the Hessian can then be off by several percent.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from camber.base.autocast import without_autocast

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_REDUCED = ("tf32", "bf16")


class _TorchSwitches:
    """Turns off PyTorch's reduced float32 precision.

    Its switches are global, so the first thread to enter sets them and the last one resets them.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._set(sys.modules["torch"])
            self._holders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()

    def _set(self, torch: Any) -> None:
        backends, has_gpu = torch.backends, torch.cuda.is_initialized()
        kernels = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
        kernels += [backends.cudnn.conv, backends.cudnn.rnn] if has_gpu else []
        if not any(kernel.fp32_precision in _REDUCED for kernel in kernels):
            return
        self._undo.callback(_reset, [(kernel, kernel.fp32_precision) for kernel in kernels])
        # PyTorch has two older switches, which models still read (`cudnn.flags` does). Reading one
        # raises if it disagrees with `fp32_precision`. So set them too, unless they raise already.
        with suppress(RuntimeError):
            if has_gpu and backends.cudnn.allow_tf32:
                backends.cudnn.allow_tf32 = False
                self._undo.callback(setattr, backends.cudnn, "allow_tf32", True)
        with suppress(RuntimeError):
            if (level := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                self._undo.callback(torch.set_float32_matmul_precision, level)
        for kernel in kernels:
            if kernel.fp32_precision in _REDUCED:
                kernel.fp32_precision = "ieee"


def _reset(settings: list[tuple[Any, str]]) -> None:
    for kernel, precision in settings:
        for value in ("none", precision):  # "none" inherits the parent's setting, so try it first
            if kernel.fp32_precision != precision:
                kernel.fp32_precision = value


_torch_switches = _TorchSwitches()


@contextmanager
def full_float32() -> Iterator[None]:
    """No TF32 and no bfloat16 in place of float32, in the frameworks that are loaded."""
    with ExitStack() as stack:
        if sys.modules.get("torch"):
            stack.enter_context(_torch_switches)
        if jax := sys.modules.get("jax"):
            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


def in_full_float32(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with full_float32():
            return function(*args, **kwargs)

    return wrapper


def at_full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`in_full_float32` and without autocast, for a function that builds no graph of a model."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with full_float32(), without_autocast():
            return function(*args, **kwargs)

    return wrapper
