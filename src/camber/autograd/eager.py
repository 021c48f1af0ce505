"""Runs a model without PyTorch's checkpointing and without compilation.

A compiled graph has no second derivative. A reentrant checkpoint hides its parameters from the
graph, and the other kind would run its code again, without camber's overrides, whenever a saved
tensor is read. PyTorch has no switch for checkpoints, so the names that they look up are replaced.
camber recomputes those parts in its own way.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch import Tensor

Checkpoint = Callable[[], AbstractContextManager[None]]

_CHECKPOINT_MODULES = checkpointing.__name__, "torch.distributed._composable.checkpoint_activation"
# Newer versions of PyTorch call the first name, and keep the second as a wrapper around it.
_GENERATOR = next(
    name
    for name in (
        "_checkpoint_without_reentrant_generator_impl",
        "_checkpoint_without_reentrant_generator",
    )
    if hasattr(checkpointing, name)
)

# The switches hold for the whole process: the first thread sets them, and the last one resets them.
_threads: dict[int, list[Checkpoint]] = {}
_undo, _lock = ExitStack(), threading.Lock()


@contextmanager
def eager(checkpoint: Checkpoint) -> Iterator[None]:
    """Within this, nothing is compiled, and this thread's checkpoints are calls in `checkpoint`."""
    thread = threading.get_ident()
    with _lock:
        if not _threads:
            _switch_on()
        _threads.setdefault(thread, []).append(checkpoint)
    try:
        yield
    finally:
        with _lock:
            _threads[thread].pop()
            if not _threads[thread]:
                del _threads[thread]
            if not _threads:
                _undo.close()


def _switch_on() -> None:
    _replace(checkpointing.CheckpointFunction, "apply", _call_plainly)
    for module in filter(None, map(sys.modules.get, _CHECKPOINT_MODULES)):
        _replace(module, _GENERATOR, _surround)
    if "torch._dynamo" in sys.modules:
        _undo.enter_context(torch.compiler.set_stance("force_eager"))


def _replace(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(owner, name)
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)

    def by_thread(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() in _threads else theirs)(*args, **kwargs)

    setattr(owner, name, by_thread)


def _call_plainly(function: Callable[..., Tensor], preserve_rng_state: bool, *args: Any) -> Tensor:
    with _threads[threading.get_ident()][-1]():
        return function(*args)


def _surround(*args: Any, **kwargs: Any) -> Iterator[None]:
    with _threads[threading.get_ident()][-1]():
        yield
