"""Runs a model without checkpointing and without compilation.

A compiled graph has no second derivative. A reentrant checkpoint hides its parameters from the
graph, and the other kind would run its code again, without camber's overrides, whenever a saved
tensor is read. PyTorch has no switch for checkpoints, so the names that they look up are replaced.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch import Tensor

_CHECKPOINT_MODULES = checkpointing.__name__, "torch.distributed._composable.checkpoint_activation"

# The switches hold for the whole process: the first thread sets them, and the last one resets them.
_threads: list[int] = []
_undo, _lock = ExitStack(), threading.Lock()


@contextmanager
def eager() -> Iterator[None]:
    """Within this, the present thread's checkpoints are plain calls, and nothing is compiled."""
    with _lock:
        if not _threads:
            _switch_on()
        _threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                _undo.close()


def _switch_on() -> None:
    _replace(checkpointing.CheckpointFunction, "apply", _call_plainly)
    for module in filter(None, map(sys.modules.get, _CHECKPOINT_MODULES)):
        _replace(module, "_checkpoint_without_reentrant_generator", _do_nothing)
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
    return function(*args)


def _do_nothing(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield
