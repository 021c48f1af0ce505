"""Which Python objects count as a part of the model that holds them."""

import dataclasses
import sys
import sysconfig
from argparse import Namespace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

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
    return list(value.values() if isinstance(value, dict) else value)
