"""The Gram matrix of the per-sample gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from camber.base.quantities import SampleGram
from camber.graph.chunking import chunk_entries, chunks
from camber.graph.forms import EVERY, Explicit, Form, Inputs, Lookup, Outer
from camber.graph.sample_gradient import SampleGradient
from camber.objective import allocation
from camber.objective.evaluation import Piece
from camber.objective.ranks import Tally
from camber.quantities.reducer import Gradients, Job, Reducer, reduces
from camber.quantities.sources import LossGradient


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
        self.stop = self.count = self.held_entries = 0

    def _require_fit(self, count: int) -> None:
        self.job.require_fit(f"SampleGram of {count:,} samples", count**2, "Use fewer samples.")

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        self.count = max(self.count, piece.offset + piece.samples)
        self._require_fit(self.count)
        if piece.offset <= self.stop < piece.offset + piece.samples:
            kept = self._hold(piece, gradients)
            gradients = gradients if kept < piece.samples else self.held[-1].gradients
        for held in self.held:
            shared = [name for name in gradients if name in held.gradients]
            if shared:
                terms = (_inner(held.gradients[name], gradients[name]) for name in shared)
                self.blocks.append((held.offset, piece.offset, sum(terms, next(terms))))

    def _hold(self, piece: Piece, gradients: Gradients) -> int:
        """Keeps the next samples that fit, at least one in a pass, and returns how many."""
        first = self.stop - piece.offset
        each = sum(_compact_entries(form) for g in gradients.values() for form in g.forms)
        room = self.job.memory // (2 * self.job.like.element_size()) - self.held_entries
        count = min(max(room // max(each, 1), 0 if self.held else 1), piece.samples - first)
        if count:
            samples = slice(first, first + count)
            compact = {name: _compact(gradient, samples) for name, gradient in gradients.items()}
            self.held.append(_Held(self.stop, compact))
            self.stop, self.held_entries = self.stop + count, self.held_entries + count * each
        return count

    def conclude(self, tally: Tally) -> bool:
        self.held, self.held_entries = [], 0
        left = {"samples": self.job.like.new_tensor(self.count - self.stop)}
        if self.job.sweep is not None:
            left = self.job.sweep.add_up(left)  # the ranks make their passes together
        return not left["samples"]

    def result(self, tally: Tally) -> Tensor:
        gram = self.job.like.new_zeros(self.count, self.count)
        for row, column, block in self.blocks:
            rows, columns = slice(row, row + len(block)), slice(column, column + block.shape[1])
            gram[rows, columns], gram[columns, rows] = block, block.T
            if column <= row:  # samples met themselves, and rounding differs on the two sides
                gram[rows, rows] = (gram[rows, rows] + gram[rows, rows].T) / 2
        return gram.mul_(tally.sample_scale**2)


def _compact_entries(form: Form) -> int:
    """What one sample's gradient takes in its smallest form."""
    if isinstance(form, Outer):
        return min(form.left[0].numel() + form.right.entries_each, form.place.entries)
    if isinstance(form, Lookup):
        return min(form.left[0].numel(), form.place.entries)
    return form.place.entries


def _compact(gradient: SampleGradient, samples: slice) -> SampleGradient:
    """Some of the gradients in their smallest form, holding nothing of the graph."""
    forms = [_compact_form(form, samples, gradient.like) for form in gradient.forms]
    return SampleGradient(gradient.shape, forms, samples.stop - samples.start, gradient.like)


def _compact_form(form: Form, samples: slice, like: Tensor) -> Form:
    is_factored = _compact_entries(form) < form.place.entries
    if is_factored and isinstance(form, Outer):
        return Outer(form.place, form.left[samples], Inputs.held(form.right[samples]))
    if is_factored and isinstance(form, Lookup):
        factors = form.left[samples], form.indices[samples], form.used[samples]
        return Lookup(form.place, *factors, None)
    rows = allocation.empty(like, (samples.stop - samples.start, form.place.entries))
    for part in chunks(len(rows), form.working_entries, like):
        moved = slice(samples.start + part.start, samples.start + part.stop)
        rows[part] = form.explicit(moved).reshape(rows[part].shape)
    return Explicit(form.place, rows)


def _inner(first: SampleGradient, second: SampleGradient) -> Tensor:
    """The (N, M) inner products of two sets of gradients."""
    one, other = first.form, second.form
    if isinstance(one, Explicit) and isinstance(other, Explicit) and one.place == other.place:
        return one.gradients @ other.gradients.T
    if isinstance(one, Outer) and isinstance(other, Outer) and one.place == other.place:
        pairs = one.left.shape[:3].numel() * other.left.shape[:2].numel()
        if one.gram_cost * other.positions <= 1 and pairs <= chunk_entries(
            first.like, cached=False
        ):
            pattern = "ntgo,msgo->gntms"
            lefts = torch.einsum(pattern, one.left, other.left)
            rights = torch.einsum(pattern, one.right[EVERY], other.right[EVERY])
            return lefts.mul_(rights).sum((0, 2, 4))
    block = first.like.new_empty(first.samples, second.samples)
    for beside, columns in _matrices(second):  # made once, as they may need backward passes
        for above, rows in _matrices(first):
            block[above, beside] = rows @ columns.T
    return block


def _matrices(gradient: SampleGradient) -> Iterator[tuple[slice, Tensor]]:
    """Some samples at a time, with their gradients as rows."""
    entries = math.prod(gradient.shape)
    each = max(entries, gradient.form.working_entries)
    for samples in chunks(gradient.samples, each, gradient.like, cached=False):
        yield samples, gradient.explicit(samples).reshape(samples.stop - samples.start, entries)
