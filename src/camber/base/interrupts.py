"""Ctrl-C at a safe moment.

A `KeyboardInterrupt` can arrive between any two bytecodes, also while a model's state is being
restored. So the first Ctrl-C is held back until the next operation of the model, the next backward
pass or the end of the call. A second one interrupts at once.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_held: list[int] = []  # Only the main thread gets signals, so this belongs to it.


def _hold(number: int, frame: object) -> None:
    if _held:
        raise KeyboardInterrupt
    _held.append(number)


@contextmanager
def held_interrupts() -> Iterator[None]:
    """Holds Ctrl-C back, unless the program has a handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, _hold)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _held:
            _held.clear()
            raise KeyboardInterrupt


def allow_interrupt() -> None:
    """Raises a Ctrl-C that was held back."""
    if _held and threading.current_thread() is threading.main_thread():
        raise KeyboardInterrupt
