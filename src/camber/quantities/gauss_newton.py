"""The diagonal and the square root of the GGN."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.base.quantities import DiagGGN, SqrtGGN
from camber.graph.forms import EVERY, Inputs, Outer, Shift
from camber.graph.rank_one import RankOne, RowShift
from camber.graph.reader import Reader
from camber.graph.sample_gradient import SQUARES
from camber.objective.evaluation import Piece
from camber.objective.ranks import Tally
from camber.quantities.reducer import Gradients, Job, Reducer, SampleStore, reduces
from camber.quantities.sources import Draws, loss_hessian


def require_convex(sign: int, what: str) -> None:
    if sign < 0:
        raise CamberError(
            f"The loss is not convex in the output, so its GGN is indefinite and has no {what}. "
            "DiagGGN and GGN products are still exact."
        )


@reduces(DiagGGN)
class DiagonalReducer(Reducer):
    """Sums the signed squares of the per-sample gradients of the loss Hessian's columns."""

    def __init__(self, quantity: Any, job: Job) -> None:
        super().__init__(quantity, job)
        self.source = loss_hessian(getattr(quantity, "samples", None))
        self.store: SampleStore | None = None
        if quantity.per_sample:
            what = f"{type(quantity).__name__}(per_sample=True)"
            self.store = SampleStore(
                job, what, "Use fewer samples or `params`, or the summed diagonal."
            )
        else:
            self.wanted = frozenset({SQUARES})
        self.names: Collection[str] = job.parameters
        self.rows: dict[str, Tensor] = {}
        self._deferred: dict[tuple[str, ...], tuple[list[Outer | Shift], Tensor]] = {}
        self._defers = quantity.per_sample or self.source != Draws(1)

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        if self.store is not None:
            self.rows = {n: rows.zero_() for n, rows in self.store.next_rows(piece.samples).items()}
        return self.names

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        deferred: dict[str, Outer | Shift] = {}
        for name, gradient in gradients.items():
            if name not in self.names:
                continue
            form = gradient.form
            if self._defers and isinstance(form, Outer | Shift) and form.positions == 1:
                deferred[name] = form
            elif self.store is None:
                self.accumulate_moment(piece, name, gradient, SQUARES, sign)
            else:
                for samples in gradient.parts():
                    part = gradient.explicit(samples)
                    self.rows[name][samples].addcmul_(part, part, value=sign)
        self._defer(deferred, sign)

    def _defer(self, forms: dict[str, Outer | Shift], sign: int) -> None:
        """(l rᵀ)² = l² (r²)ᵀ, and r is the same for all columns: one product serves them all.

        A weight and its bias have the same l, and share the sum of its squares.
        """
        sharing: dict[int, tuple[Tensor, list[str]]] = {}
        for name, form in forms.items():
            left = form.cotangents.values if isinstance(form, RankOne | RowShift) else form.left
            sharing.setdefault(id(left), (left, []))[1].append(name)
        for left, names in sharing.values():
            if (key := tuple(names)) not in self._deferred:
                self._deferred[key] = [forms[name] for name in names], torch.zeros_like(left)
            self._deferred[key][1].addcmul_(left, left, value=sign)

    def end(self, piece: Piece) -> None:
        scale = 1 if self.store else self.early_scale(piece)
        for names, (forms, squares) in self._deferred.items():
            squares = squares if scale == 1 else squares.mul_(scale)
            for name, form in zip(names, forms, strict=True):
                self._add_deferred(name, form, squares.reshape(form.left.shape), scale)
        self._deferred = {}

    def _add_deferred(self, name: str, form: Outer | Shift, squares: Tensor, scale: float) -> None:
        squared: Outer | Shift = Shift(form.place, squares, None)
        if isinstance(form, Outer):
            inputs = form.right[EVERY]
            squared = Outer(form.place, squares, Inputs.held(inputs * inputs))
        shape = tuple(self.job.parameters[name].shape)
        if self.store is None:
            self.accumulate(name, form.place.expand(squared.total(), shape), held=scale)
        else:
            self.rows[name] += form.place.expand(squared.explicit(EVERY), shape, 1)

    def result(self, tally: Tally) -> dict[str, Tensor]:
        if self.store is None:
            return self.scaled_sums(tally.scale)
        return self.store.result(tally.sample_scale)


@reduces(SqrtGGN)
class RootReducer(Reducer):
    first = True

    def __init__(self, quantity: SqrtGGN, job: Job) -> None:
        super().__init__(quantity, job)
        self.source = loss_hessian(quantity.samples)
        self.pieces: list[dict[str, Tensor]] = []
        self._column = self._samples = self._width = 0

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        assert self.source is not None
        job, count = self.job, max(self.source.count(piece), 1)
        self._column, self._width = 0, max(self._width, count)
        self._samples += piece.samples
        samples = max(job.expected_samples or 0, self._samples)
        job.require_fit(
            f"SqrtGGN with {self._width:,} columns for {samples:,} samples",
            self._width * samples * job.entries,
            "Use SqrtGGN(samples=1), fewer samples or `params`, or the GGN operator.",
        )
        self.pieces.append({name: job.zeros(name, count, piece.samples) for name in job.parameters})
        return job.parameters

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        require_convex(sign, "square root")
        for name, gradient in gradients.items():
            gradient.write(self.pieces[-1][name][self._column])
        self._column += 1

    def result(self, tally: Tally) -> dict[str, Tensor]:
        roots = {}
        for name in self.job.parameters:
            parts = [piece.pop(name) for piece in self.pieces]
            if len(parts) == 1:
                root = parts[0]
            else:  # a piece with fewer columns gets zeros for the rest
                root, start = self.job.zeros(name, self._width, self._samples), 0
                for part in parts:
                    root[: len(part), start : start + part.shape[1]] = part
                    start += part.shape[1]
            roots[name] = root.mul_(tally.scale**0.5)
        return roots
