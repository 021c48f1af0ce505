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


_LEVELS = ("highest", "high", "medium")  # As in `torch.set_float32_matmul_precision`.


class _TorchSwitches:
    """Sets PyTorch's precision of float32.

    Its switches are global. They follow the strictest level that a thread is asking for, and the
    last thread to leave resets them.
    """

    def __init__(self) -> None:
        self._lock, self._undo = threading.Lock(), ExitStack()
        self._asked: dict[int, list[str]] = {}
        self._level: str | None = None

    @contextmanager
    def at(self, level: str) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            self._asked.setdefault(thread, []).append(level)
            self._follow()
        try:
            yield
        finally:
            with self._lock:
                self._asked[thread].pop()
                self._asked = {key: own for key, own in self._asked.items() if own}
                self._follow()

    def _follow(self) -> None:
        level = min((own[-1] for own in self._asked.values()), key=_LEVELS.index, default=None)
        if level != self._level:
            self._undo.close()
            self._level = level
            if level is not None:
                self._set(sys.modules["torch"], level)

    def _set(self, torch: Any, level: str) -> None:
        backends, has_gpu = torch.backends, torch.cuda.is_initialized()
        kernels = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
        kernels += [backends.cudnn.conv, backends.cudnn.rnn] if has_gpu else []
        if level == "highest" and not any(kernel.fp32_precision in _REDUCED for kernel in kernels):
            return
        self._undo.callback(_reset, [(kernel, kernel.fp32_precision) for kernel in kernels])
        # PyTorch has two older switches, which models still read (`cudnn.flags` does). Reading one
        # raises if it disagrees with `fp32_precision`. So set them too, unless they raise already.
        with suppress(RuntimeError):
            if level == "highest" and has_gpu and backends.cudnn.allow_tf32:
                backends.cudnn.allow_tf32 = False
                self._undo.callback(setattr, backends.cudnn, "allow_tf32", True)
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != level:
                torch.set_float32_matmul_precision(level)
                self._undo.callback(torch.set_float32_matmul_precision, before)
        for kernel in kernels if level == "highest" else ():
            if kernel.fp32_precision in _REDUCED:
                kernel.fp32_precision = "ieee"


def _reset(settings: list[tuple[Any, str]]) -> None:
    for kernel, precision in settings:
        for value in ("none", precision):  # "none" inherits the parent's setting, so try it first
            if kernel.fp32_precision != precision:
                kernel.fp32_precision = value


torch_float32 = _TorchSwitches().at
"""A context for a level. "high" allows TF32 in matrix products, and "medium" bfloat16 too."""


@contextmanager
def full_float32() -> Iterator[None]:
    """No TF32 and no bfloat16 in place of float32, in the frameworks that are loaded."""
    with ExitStack() as stack:
        if sys.modules.get("torch"):
            stack.enter_context(torch_float32("highest"))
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
