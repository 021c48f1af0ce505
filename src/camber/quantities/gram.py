"""The Gram matrix of the per-sample gradients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from camber.base.quantities import SampleGram
from camber.graph.forms import EVERY, Explicit, Form, Inputs, Lookup, Outer
from camber.graph.sample_gradient import SampleGradient
from camber.objective.evaluation import Piece
from camber.objective.ranks import Tally
from camber.quantities.reducer import Gradients, Job, Reducer, reduces
from camber.quantities.sources import LossGradient

_WORKING_ENTRIES = 2**24


@dataclass
class _Held:
    offset: int
    gradients: Gradients


@reduces(SampleGram)
class GramReducer(Reducer):
    """Holds as many samples as fit, in factored form, and pairs them with all that follow.
    Further passes do the same for the samples that did not fit."""

    source = LossGradient()

    def __init__(self, quantity: SampleGram, job: Job) -> None:
        super().__init__(quantity, job)
        self._require_fit(job.expected_samples or 0)
        self.blocks: list[tuple[int, int, Tensor]] = []
        self.held: list[_Held] = []
        self.start = self.stop = self.count = self.held_entries = 0

    def _require_fit(self, count: int) -> None:
        self.job.require_fit(f"SampleGram of {count:,} samples", count**2, "Use fewer samples.")

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        self.count = max(self.count, piece.offset + piece.samples)
        self._require_fit(self.count)
        if piece.offset < self.start:
            return
        entries = sum(_compact_entries(gradient) for gradient in gradients.values())
        room = self.job.memory // (2 * self.job.like.element_size()) - self.held_entries
        if piece.offset == self.stop and (entries <= room or not self.held):
            gradients = {name: _compact(gradient) for name, gradient in gradients.items()}
            self.held.append(_Held(piece.offset, gradients))
            self.stop, self.held_entries = self.stop + piece.samples, self.held_entries + entries
        for held in self.held:
            shared = [name for name in gradients if name in held.gradients]
            if shared:
                terms = (_inner(held.gradients[name], gradients[name]) for name in shared)
                self.blocks.append((held.offset, piece.offset, sum(terms, next(terms))))

    def conclude(self, tally: Tally) -> bool:
        self.start, self.held, self.held_entries = self.stop, [], 0
        left = {"samples": self.job.like.new_tensor(self.count - self.stop)}
        if self.job.sweep is not None:
            left = self.job.sweep.add_up(left)  # the ranks make their passes together
        return not left["samples"]

    def result(self, tally: Tally) -> Tensor:
        gram = self.job.like.new_zeros(self.count, self.count)
        for row, column, block in self.blocks:
            rows, columns = slice(row, row + len(block)), slice(column, column + block.shape[1])
            gram[rows, columns] = block
            gram[columns, rows] = (block + block.T) / 2 if row == column else block.T
        return gram.mul_(tally.sample_scale**2)


def _factored_entries(form: Form) -> float:
    if isinstance(form, Outer):
        return form.left.numel() + math.prod(form.right.shape)
    return form.left.numel() if isinstance(form, Lookup) else math.inf


def _compact_entries(gradient: SampleGradient) -> int:
    return int(
        sum(min(_factored_entries(f), gradient.samples * f.place.entries) for f in gradient.forms)
    )


def _compact(gradient: SampleGradient) -> SampleGradient:
    """The same gradients in their smallest form, holding nothing of the graph."""
    forms: list[Form] = []
    for form in gradient.forms:
        if _factored_entries(form) > gradient.samples * form.place.entries:
            form = Explicit(form.place, form.explicit(EVERY))
        elif isinstance(form, Outer):
            form = Outer(form.place, form.left, Inputs.held(form.right[EVERY]))
        forms.append(form)
    return SampleGradient(gradient.shape, forms, gradient.samples, gradient.like)


def _inner(first: SampleGradient, second: SampleGradient) -> Tensor:
    """The (N, M) inner products of two sets of gradients."""
    one, other = first.form, second.form
    if isinstance(one, Outer) and isinstance(other, Outer) and one.place == other.place:
        pairs = one.left.shape[:3].numel() * other.left.shape[:2].numel()
        if one.gram_cost * other.positions <= 1 and pairs <= _WORKING_ENTRIES:
            pattern = "ntgo,msgo->gntms"
            lefts = torch.einsum(pattern, one.left, other.left)
            rights = torch.einsum(pattern, one.right[EVERY], other.right[EVERY])
            return lefts.mul_(rights).sum((0, 2, 4))
    step = max(_WORKING_ENTRIES // max(math.prod(first.shape), 1), 1)
    block = first.like.new_empty(first.samples, second.samples)
    for row in range(0, first.samples, step):
        rows = first.explicit(slice(row, row + step))
        for column in range(0, second.samples, step):
            columns = second.explicit(slice(column, column + step))
            product = rows.reshape(len(rows), -1) @ columns.reshape(len(columns), -1).T
            block[row : row + step, column : column + step] = product
    return block
