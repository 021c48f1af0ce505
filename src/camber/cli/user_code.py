"""The objective that a function of the user's returns."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from camber.base.errors import InvalidArgument
from camber.cli.portion import portion
from camber.objective.objective import Objective
from camber.report.subject import Subject


def subject(reference: str, samples: int | None, group: Any) -> Subject:
    """What `camber report` measures."""
    title, objective = call(reference, group)
    if not isinstance(objective, Objective):
        raise InvalidArgument(
            f"{title.rpartition(':')[2]} returned a {type(objective).__name__}. It must return "
            "camber.Objective(model, loss, data)."
        )
    return portion(title, objective, samples, group)


def call(reference: str, group: Any) -> tuple[str, Any]:
    """Calls `file.py:function` or `module:function`, with `group=` if it has that parameter.

    Returns:
        A short name for the function, and its result.
    """
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise InvalidArgument(
            f"{reference!r} does not name a function. Write file.py:function or module:function."
        )
    arguments, sys.argv = sys.argv, [place]  # the user's own parser must not see camber's options
    try:
        return f"{Path(place).name}:{name}", _call(place, name, group)
    finally:
        sys.argv = arguments


def _call(place: str, name: str, group: Any) -> Any:
    is_file = place.lower().endswith(".py") or Path(place).name != place
    module = _run_file(Path(place).expanduser()) if is_file else _import_module(place)
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise InvalidArgument(
            f"{place} has no function {name}. It has: {', '.join(own) or 'none'}."
        )
    signature = inspect.signature(function)
    keywords = {"group": group} if "group" in signature.parameters else {}
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise InvalidArgument(f"{name} must take no argument but `group`: {error}.") from error
    return function(**keywords)


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InvalidArgument(f"There is no file {path}.")
    name = f"_{path.stem}_script" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    specification = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert specification is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    sys.path.insert(0, str(path.resolve().parent))  # its neighbours import as they do in a script
    loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InvalidArgument(
            f"There is no module {name}, installed or in the working folder."
        ) from error
