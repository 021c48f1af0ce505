"""Which Python objects count as a part of the model that holds them."""

import dataclasses
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
"""The attributes in which every module keeps its parameters, children and hooks."""

_LONGEST = 64  # A longer list is data or a log, and is not searched.
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@lru_cache(maxsize=1024)
def _is_record(kind: type) -> bool:
    if issubclass(kind, SimpleNamespace | Namespace) or dataclasses.is_dataclass(kind):
        return True
    if issubclass(kind, Tensor | nn.Module | type) or kind.__module__ in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not file.startswith(_INSTALLED)


def attributes(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass, a namespace or an instance of one of the program's own classes.

    Other libraries' objects, such as loggers, may be in use by other threads and are left alone.
    """
    kind: Any = type(value)
    return getattr(value, "__dict__", None) if _is_record(kind) else None


def items(value: Any) -> list[Any] | None:
    """Those of a short list, tuple or dict."""
    if not isinstance(value, dict | list | tuple) or len(value) > _LONGEST:
        return None
    return contents(value)


def contents(container: Any) -> list[Any]:
    """The objects in a container. An array of numbers has none."""
    if isinstance(container, np.ndarray):
        return []
    return list(container.values() if isinstance(container, dict) else container)


def captured(function: Any) -> Iterator[Any]:
    """The values that a function holds, or reads from its module."""
    yield getattr(function, "__self__", function)
    if isinstance(function, partial):
        yield from (*function.args, *function.keywords.values())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has not been assigned.
            yield cell.cell_contents
    if code := getattr(function, "__code__", None):
        yield from map(function.__globals__.get, code.co_names)
