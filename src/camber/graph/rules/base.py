"""What a rule is, and the table of rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from torch import Tensor

from camber.graph.forms import Form
from camber.graph.maxima import Maxima
from camber.graph.rank_one import SampleRows
from camber.objective.nodes import Node


class Grouping(Protocol):
    """Sorts the rows of a node's saved tensors by sample, and casts them to the working type."""

    valid: Tensor | None
    like: Tensor

    def __call__(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """A tensor whose first `axes` axes run over the rows, as (N, T, …)."""

    def cast(self, tensor: Tensor) -> Tensor:
        """The tensor in the working type, with its rows as they are."""

    def may_keep(self, entries: int) -> bool:
        """Whether so many more numbers are worth holding for the next cotangent."""


class Use(ABC):
    """How one operand of one node gets its gradient, row by row.

    Attributes:
        node: The node. `at` puts another in its place.
        anchor: The number of the linear map that it is, or is the bias of, in the graph.
        label: The rule's name, as `explain` shows it.
        row_axes: The axes of the node's output whose entries add up in the operand's gradient.
            An experiment finds out whether they run over the samples, and in which order.
        is_linear: Whether the node is linear in the operand.
        groups_itself: Whether `form` takes the cotangent as the node gives it.
        keeps_cotangent: Whether its form may refer to the cotangent.
        is_structural: Whether it was built from shapes and settings alone, and no saved tensor.
            It then serves later graphs too.
    """

    node: Node
    anchor: int | None = None
    label: str
    row_axes: tuple[int, ...]
    groups_itself = False
    is_linear = True
    keeps_cotangent = True
    is_structural = False

    def at(self, node: Node) -> Self:
        """A structural use that has made no form yet, for the like node of another graph."""
        moved = object.__new__(type(self))
        vars(moved).update(vars(self), node=node)
        return moved

    @abstractmethod
    def form(self, cotangent: Tensor, group: Grouping) -> Form:
        """Takes the output's cotangent as (N, T, …), with its other axes in their order."""

    def form_by_row(self, cotangents: SampleRows, group: Grouping) -> Form | None:
        """A cheaper form, if there is one, for an (N, O) output whose row n is sample n."""
        return None

    def form_at_maxima(self, maxima: Maxima, group: Grouping) -> Form | None:
        """Likewise for a convolution's output that is pooled, and whose image n is sample n."""
        return None


Rule = Callable[[Node, Tensor], Use | None]
"""(node, a stand-in for the operand) -> its use, or `None` where the rule does not apply."""

RULES: dict[tuple[str, int], Rule] = {}


R = TypeVar("R", bound=Rule)


def rule(*keys: tuple[str, int]) -> Callable[[R], R]:
    """Registers a rule for pairs of a node's kind and an operand's position."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register
