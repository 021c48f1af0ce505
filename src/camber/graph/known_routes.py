"""Routes without their nodes, for later graphs of the same wiring."""

from dataclasses import dataclass
from functools import cache
from types import GetSetDescriptorType
from typing import Any

from camber.graph.ownership import Ownership
from camber.graph.rules import Use
from camber.objective.nodes import Node


@cache
def _settings_of(cls: Any) -> tuple[str, ...]:
    """All that a built-in node saves, other than tensors."""
    return tuple(
        name
        for name, field in vars(cls).items()
        if name.startswith("_saved_")
        and isinstance(field, GetSetDescriptorType)
        and not hasattr(cls, f"_raw{name}")
    )


def _structure(node: Node) -> list[Any]:
    outputs = [(output.shape, output.dtype) for output in node._input_metadata]
    return outputs + [getattr(node, name) for name in _settings_of(node.__class__)]


class Structures(dict[int, list[Any]]):
    """The shapes, types and settings of a graph's nodes by number, read on demand."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    def __missing__(self, number: int) -> list[Any]:
        self[number] = found = _structure(self.nodes[number])
        return found


@dataclass(frozen=True)
class KnownRoute:
    """A route of direct uses. It holds wherever all nodes that its search met are as they were.

    Attributes:
        met: Those nodes' numbers and structures.
        steps: For each use its node's number, the use without a node, and who owns its rows.
    """

    met: dict[int, list[Any]]
    steps: list[tuple[int, Use, Ownership]]

    def holds(self, structures: Structures) -> bool:
        return all(structures[n] == known for n, known in self.met.items())
