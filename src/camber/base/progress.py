"""Progress bars."""

import sys
from typing import Any

_QUIET_SECONDS = 2.0


class _NoBar:
    def __enter__(self) -> "_NoBar":
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def update(self, count: float = 1) -> None:
        return None


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def progress_bar(shown: bool | None, label: str, total: int | None, unit: str) -> Any:
    """A context manager with `update(count)`.

    With `shown=None` it appears on a terminal or in a notebook, once work has taken two seconds.
    """
    if not (_is_watched() if shown is None else shown):
        return _NoBar()
    from tqdm.auto import tqdm

    return tqdm(
        desc=label, total=total, unit=unit, leave=False, delay=0 if shown else _QUIET_SECONDS
    )
