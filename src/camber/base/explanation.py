"""What `explain` returns, in both frameworks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Path:
    """How one parameter is computed.

    Attributes:
        fast: Whether every use has a rule.
        rule: The rules of its uses, or why it takes the general path.
        cost: What per-sample quantities and the Hessian diagonal take.
    """

    fast: bool
    rule: str
    cost: str


class Explanation(dict[str, Path]):
    """A dict from parameter name to its path, which prints as a table."""

    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [("parameter", "path", "rule", "cost")]
        rows += [(n, "fast" if p.fast else "general", p.rule, p.cost) for n, p in self.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self.notes])


def summary(labels: Iterable[str]) -> str:
    """The rules of a parameter's uses, with repeats counted."""
    return ", ".join(x if n == 1 else f"{x} ×{n}" for x, n in Counter(labels).items())
