"""Puts an exception into one line."""

import sysconfig
import traceback
from pathlib import Path

from camber.base.errors import CamberError
from camber.report.wording import printable

_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), "<")


def one_line(error: Exception) -> str:
    """A refusal as it is; any other error with the last place in the user's own code."""
    if isinstance(error, CamberError):
        return printable(str(error))
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_LIBRARIES) and "-packages" not in frame.filename
    ]
    place = f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return printable(f"{type(error).__name__}{place}: {error} (--traceback shows more)")
