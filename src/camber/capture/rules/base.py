"""What a rule is, and the table of rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from camber.autograd.graph import Node, kind, python_function
from camber.autograd.tensors import as_working
from camber.capture.ownership import RowOwners
from camber.per_sample.factored import Factored
from camber.per_sample.workspace import Workspace


@dataclass
class Allowance:
    """The entries that rules may still keep from one cotangent to the next."""

    entries: int = 0

    def take(self, entries: int) -> bool:
        fits = entries <= self.entries
        self.entries -= entries * fits
        return fits


@dataclass(frozen=True)
class Sorter:
    """Sorts the rows of a node's tensors by sample. Without `owners`, each gets all rows.

    Attributes:
        copies: How many cotangents have gone back together. Each has its own copy of the samples,
            and `samples` counts those of all.
    """

    owners: RowOwners | None
    samples: int
    workspace: Workspace
    allowance: Allowance
    anchor: int | None
    copies: int = 1

    def __call__(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """A tensor whose first `axes` axes run over the rows, as (N, T, …) in its own type."""
        tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
        tensor = tensor.detach() if tensor.requires_grad and not torch.is_grad_enabled() else tensor
        if self.owners is not None:
            return self._copied(self.owners.by_sample(tensor, axes))
        rows = tensor.reshape(-1, *tensor.shape[axes:])
        return rows.expand(self.samples, *rows.shape)

    def widened(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """The same in the working type."""
        return as_working(self(tensor, axes), self.workspace.like)

    @property
    def valid(self) -> Tensor | None:
        """(N, T) which rows exist, if samples have unequal numbers of them."""
        valid = None if self.owners is None else self.owners.valid
        return None if valid is None else self._copied(valid.to(self.workspace.like.device))

    def _copied(self, rows: Tensor) -> Tensor:
        return rows if self.copies == 1 else rows.repeat(self.copies, *[1] * (rows.ndim - 1))


class Use(ABC):
    """How one operand of one node gets its gradient, row by row.

    Attributes:
        label: The rule's name, as `explain` shows it.
        row_axes: The axes of the node's output that the operand's gradient sums over.
        is_linear: Whether the node is linear in the operand.
        keeps_factors: Whether the gradient has Kronecker structure, which is worth keeping even
            where the samples share the node's output.
        is_custom: Whether the rule is the user's. It takes the cotangent as the node gets it.
    """

    label: str
    row_axes: tuple[int, ...]
    is_linear, keeps_factors, is_custom = True, False, False

    @abstractmethod
    def factor(self, cotangent: Tensor, sort: Sorter) -> Factored:
        """Takes the output's cotangent as (N, T, …), with its other axes in their order."""


Rule = Callable[[Node, Tensor], Use | None]
"""(node, a stand-in for the operand) -> its use, or `None` where the rule does not apply."""

RULES: dict[tuple[str | type, int], Rule] = {}
"""By the operand's position, and the node's kind or the class of its `torch.autograd.Function`."""


def rule_for(node: Node, position: int) -> Rule | None:
    return RULES.get((python_function(node) or kind(node), position))
