"""A hook or a custom backward may write to its cotangent, which a rule or a later pass reads too.

It gets a copy where camber can arrange that. Elsewhere the write is refused.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from camber.base.errors import CamberError

_GETS_COPIES = "camber.gets_copies"


def copies(cotangents: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(None if cotangent is None else cotangent.clone() for cotangent in cotangents)


def give_copies(node: Any) -> None:
    """In every pass from now on."""
    if _GETS_COPIES not in node.metadata:
        node.metadata[_GETS_COPIES] = True
        node.register_prehook(copies)


def on_a_copy(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A tensor's hook that returns what `hook` has written."""

    def run(cotangent: Tensor | None) -> Any:
        own = copies([cotangent])
        before, result = versions(own), hook(*own)
        return own[0] if result is None and versions(own) != before else result

    return run


def versions(cotangents: Iterable[Tensor | None]) -> list[int]:
    return [c._version for c in cotangents if c is not None and not c.is_inference()]


def refuse_writes(cotangents: Sequence[Tensor | None], before: list[int]) -> None:
    if versions(cotangents) != before:
        raise CamberError(
            "A hook or a custom backward writes to the gradient that it is given, which is needed "
            "again. Have it return a new tensor."
        )
