"""A weighted sum of losses, each with an output of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from camber.autograd.hooks import before_hooks
from camber.objective.losses.base import BatchLoss, BlockLoss, SignedCotangent, folded_owner
from camber.objective.losses.general import GeneralLoss, as_one_tensor


@dataclass
class Term:
    """A loss whose `total` enters a sum with a factor."""

    loss: BlockLoss
    factor: float


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor as it is, or the entries of several in a row."""
    return tensors[0] if len(tensors) == 1 else torch.cat([t.flatten() for t in tensors])


def joined_owners(outputs: Sequence[Tensor], owners: Sequence[Tensor]) -> Tensor:
    """The sample of each row of the `joined` outputs, from those of each output's rows."""
    if len(outputs) == 1:
        return owners[0]
    pairs = zip(outputs, owners, strict=True)
    return torch.cat([owner.repeat_interleave(output[0].numel()) for output, owner in pairs])


class WeightedSum(BatchLoss):
    """Σ factor · total over some terms. Its output holds the outputs of all of them.

    Args:
        in_order: Whether each output has its rows sample by sample. They then lie side by side as
            (N, C). Otherwise they are `joined`, with an owner for each entry.
    """

    def __init__(self, parts: Sequence[Term], *, in_order: bool = False) -> None:
        self.parts, self.samples, self._in_order = parts, parts[0].loss.samples, in_order
        outputs = [term.loss.output for term in parts]
        owners = [term.loss.owner for term in parts if term.loss.owner is not None]
        self.output = self._join(outputs)
        if in_order:
            self.owner = folded_owner(self.output, self.samples)
        elif len(owners) == len(parts):
            self.owner = joined_owners(outputs, owners)

    def _join(self, tensors: Sequence[Tensor]) -> Tensor:
        return as_one_tensor(tensors, self.samples) if self._in_order else joined(tensors)

    def split(self, tensor: Tensor) -> Iterator[tuple[Term, Tensor]]:
        """Each term, with its part of a tensor that is shaped as the output."""
        rows = self.samples if self._in_order else 1
        sizes = [term.loss.output.numel() // rows for term in self.parts]
        for term, piece in zip(self.parts, tensor.reshape(rows, -1).split(sizes, 1), strict=True):
            yield term, piece.reshape(term.loss.output.shape)

    def gradient(self) -> Tensor:
        return self._join([t.factor * _gradient(t.loss, differentiable=False) for t in self.parts])

    def start(self, *, differentiable: bool = False) -> tuple[Tensor, Tensor]:
        if self.bypass:
            return super().start()
        slopes = [t.factor * _gradient(t.loss, differentiable=differentiable) for t in self.parts]
        return self.output, self._join(slopes)

    def sample_totals(self) -> Tensor:
        self.require_no_bypass()
        return torch.stack([t.factor * t.loss.sample_totals() for t in self.parts]).sum(0)

    def hessian_times(self, tangent: Tensor) -> Tensor:
        return self._join([t.factor * t.loss.hessian_times(x) for t, x in self.split(tangent)])

    def sum_by_term(self, entries: Tensor) -> Tensor:
        return self._join([t.loss.sum_by_term(x).expand_as(x) for t, x in self.split(entries)])

    def _placed(self, columns: dict[int, Tensor]) -> Tensor:
        """Columns of the terms with these numbers, scaled, with zeros at the other outputs."""
        return self._join(
            [
                columns[i] * abs(t.factor) ** 0.5
                if i in columns
                else torch.zeros_like(t.loss.output)
                for i, t in enumerate(self.parts)
            ]
        )

    def columns(
        self, of_loss: Callable[[BlockLoss], Iterator[SignedCotangent]]
    ) -> Iterator[SignedCotangent]:
        """The columns of each term in turn."""
        for index, term in enumerate(self.parts):
            for sign, column in of_loss(term.loss):
                yield (sign if term.factor >= 0 else -sign), self._placed({index: column})

    def sqrt_hessian(self) -> Iterator[SignedCotangent]:
        return self.columns(lambda loss: loss.sqrt_hessian())

    def column_count(self) -> int:
        return sum(term.loss.column_count() for term in self.parts)

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        """The terms' draws are independent and have mean zero, so they can share a column."""
        streams = [term.loss.sampled_sqrt_hessian(count, generator) for term in self.parts]
        for draws in zip_longest(*streams):
            by_sign: dict[int, dict[int, Tensor]] = {}
            for index, (term, draw) in enumerate(zip(self.parts, draws, strict=True)):
                if draw is not None:
                    sign = draw[0] if term.factor >= 0 else -draw[0]
                    by_sign.setdefault(sign, {})[index] = draw[1]
            yield from ((sign, self._placed(own)) for sign, own in by_sign.items())


def _gradient(loss: BlockLoss, *, differentiable: bool) -> Tensor:
    """∂total/∂output, with a graph if it is to be `differentiable`."""
    if not loss.output.requires_grad:
        return torch.zeros_like(loss.output)
    if not differentiable:
        return loss.gradient()
    total, gradient = loss.start(differentiable=True)
    if total is loss.output:
        return gradient
    if isinstance(loss, GeneralLoss):  # Its graph starts at separate outputs, not the joined one.
        total = loss.evaluate(*loss.arguments_at(loss.output))[0]
    found = before_hooks(total, [get_gradient_edge(loss.output)], create_graph=True)[0]
    return torch.zeros_like(loss.output) if found is None else found
