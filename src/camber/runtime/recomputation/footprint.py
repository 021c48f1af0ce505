"""How much memory a graph takes, and the refusal of one that cannot fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camber.autograd.dispatch import Call, Observer, tensors_in
from camber.base.memory import require_fit

WORKING_FACTOR = 3
"""With its cotangents and its gradient's graph, a micro-batch takes this many times its graph."""

_NEVER_REFUSED = 2**26


class GraphSize(Observer):
    """Adds up the bytes that a forward pass makes. The graph holds about half of them or more.

    Args:
        counts: Selects the tensors to count.
    """

    def __init__(self, counts: Callable[[Tensor], Any] | None = None) -> None:
        self._counts, self.differentiable, self._largest = counts, 0, 0

    @property
    def bytes(self) -> int:
        """A tensor outside the graph counts if it is larger, as a frozen backbone's can be."""
        return max(self.differentiable, self._largest)

    def after(self, call: Call, result: Any) -> None:
        if call.operation.is_view or call.operation.written:
            return
        made = filter(self._counts, tensors_in(result)) if self._counts else tensors_in(result)
        size = sum(tensor.nbytes for tensor in made if tensor.layout is torch.strided)
        self._largest = max(self._largest, size)
        if torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in call.operands()):
            self.differentiable += size


@dataclass(frozen=True)
class Footprint:
    """The parts of a graph, in the bytes of `GraphSize`.

    Attributes:
        cuts: The `creation_order` at which each block but the first starts. Empty if none is
            recomputed.
        stored: The blocks that keep their saved tensors.
        dropped: The others.
        held: The inputs of those, from which they are recomputed.
        largest: The largest block but the last.
        last: The last block, which makes the output.
    """

    cuts: tuple[int, ...] = ()
    stored: int = 0
    dropped: int = 0
    held: int = 0
    largest: int = 0
    last: int = 0

    def peak(self, order: int, output: int = 0, copies: int = 0) -> int:
        """About the least that derivatives of this order take.

        Args:
            output: The bytes of the output.
            copies: How many tensors of that size are worked with, between the blocks' turns.
        """
        stored, largest = max(self.stored - output, 0), max(self.largest, self.last - output)
        if order < 2:
            between, working = self.held, largest // (2 if self.dropped else 4)
        else:  # Between blocks, each held input has a cotangent and a share of the curvature.
            between, working = 3 * self.held, 2 * (largest if self.cuts else stored + self.dropped)
        return stored // 2 + output + between + max(working, copies * output)


def require_room(
    needed: int, memory: int, samples: int | None, *, is_partial: bool = False
) -> None:
    """Refuses a micro-batch that needs more than `memory` although its blocks are recomputed."""
    what = "One sample" if samples == 1 else "A batch that is run whole"
    way_out = "shorter samples" if samples == 1 else "smaller batches"
    if needed > _NEVER_REFUSED:
        require_fit(
            f"The first part of {what.lower()} alone" if is_partial else what,
            needed,
            f"That is with its blocks recomputed. Raise `memory`, or use {way_out}. Attention is "
            "worked through in chunks if the model calls scaled_dot_product_attention without "
            "dropout.",
            budget=memory,
        )
