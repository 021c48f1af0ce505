"""One parameter's per-sample gradients: its uses, added before anything is squared."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from camber.graph.forms import Form, Outer
from camber.graph.place import Place, stand_in
from camber.graph.row_sums import add_rows, add_squared_rows, chunks, squared_norms

TOTAL, SQUARES, NORMS = "total", "squares", "norms"
_PART = 2**18


class SampleGradient:
    """The gₙ of one tensor, for one cotangent of the output.

    Args:
        uses: The form of each use.
        like: A tensor of the type and on the device of the results.

    Attributes:
        wanted: How often each moment will be asked for. One look at the gradients gives them all.
    """

    def __init__(
        self, shape: tuple[int, ...], uses: list[Form], samples: int, like: Tensor
    ) -> None:
        self.shape, self.uses, self.samples, self.like = shape, uses, samples, like
        self.wanted: Mapping[str, int] = {}
        self._moments: dict[str, Tensor] = {}
        self._taken: set[str] = set()
        if len(uses) == 1:  # the usual case, which needs neither of the two properties below
            self.forms, self.form = uses, uses[0]

    @cached_property
    def forms(self) -> list[Form]:
        """The uses, with the linear maps on one place joined."""
        maps: dict[Place, list[Outer]] = {}
        for use in self.uses:
            if isinstance(use, Outer):
                maps.setdefault(use.place, []).append(use)
        joined = [Outer.joined(uses) if len(uses) > 1 else uses[0] for uses in maps.values()]
        return [*joined, *(use for use in self.uses if not isinstance(use, Outer))]

    @cached_property
    def form(self) -> Form:
        """All uses as one form."""
        if len(self.forms) == 1:
            return self.forms[0]
        forms, shape, like, count = self.forms, self.shape, self.like, self.samples

        def added(samples: slice) -> Tensor:
            total = like.new_zeros((len(range(count)[samples]), *shape))
            for form in forms:
                part = form.place.within(total, 1)
                part += form.explicit(samples).reshape(part.shape)
            return total

        return Form(Place.of(stand_in(shape)), added)

    def parts(self) -> Iterator[slice]:
        return chunks(self.samples, self.form.working_entries, self.like)

    def explicit(self, samples: slice) -> Tensor:
        """(n, …) the gradients of some samples."""
        return self.form.place.expand(self.form.explicit(samples), self.shape, 1)

    def _in_shape(self, values: Tensor) -> Tensor:
        return self.form.place.expand(values, self.shape)

    def moment(self, name: str) -> Tensor:
        """Σₙ gₙ, Σₙ gₙ² or the (N,) ‖gₙ‖², to be read only."""
        if name not in self._moments:
            self._find_moments({name, *self.wanted})
        return self._moments[name]

    def take(self, name: str) -> Tensor:
        """A moment that the caller may keep, and write to once this column is done."""
        moment, taken = self.moment(name), name in self._taken
        self._taken.add(name)
        return moment.clone() if taken else moment

    def write(self, into: Tensor) -> None:
        """Fills a contiguous (N, …) tensor with the gradients."""
        form = self.form
        if form.place.entries < math.prod(self.shape):
            into.zero_()
        target = form.place.within(into, 1)
        if isinstance(form, Outer) and form.positions == 1 and target.ndim == 4:
            torch.mul(
                form.left[:, 0, :, :, None], form.right[slice(None)][:, 0, :, None], out=target
            )
        else:
            self._look(set(self.wanted) - set(self._moments), target)

    def _find_moments(self, names: set[str]) -> None:
        form, missing = self.form, names - set(self._moments)
        for name, shortcut in ((SQUARES, form.squares), (NORMS, form.norms)):
            # Where the squares need explicit gradients, the norms come with them for free.
            if name in missing and not (name == NORMS and SQUARES in missing):
                found = shortcut()
                if found is not None:
                    self._moments[name] = found if name == NORMS else self._in_shape(found)
                    missing.remove(name)
        if missing == {TOTAL}:
            self._moments[TOTAL] = self.weighted_total(None)
        elif missing:
            self._look(missing, None)

    def _look(self, names: set[str], target: Tensor | None) -> None:
        """One pass over the explicit gradients."""
        sums = {name: self.like.new_zeros(self.form.place.entries) for name in names - {NORMS}}
        norms = self.like.new_empty(self.samples)
        for samples in self.parts():
            gradients = self.form.explicit(samples)
            if target is not None:
                target[samples] = gradients.reshape(target[samples].shape)
            flat = gradients.reshape(len(gradients), -1)
            if TOTAL in names:
                add_rows(sums[TOTAL], flat)
            if NORMS in names:
                norms[samples] = squared_norms(flat)
            if SQUARES in names:
                add_squared_rows(sums[SQUARES], flat)
        self._moments |= {name: self._in_shape(values) for name, values in sums.items()}
        if NORMS in names:
            self._moments[NORMS] = norms

    def weighted_total(self, weights: Tensor | None) -> Tensor:
        """Σₙ wₙ gₙ."""
        totals = []
        for form in self.forms:
            total = form.total(weights)
            if total is None:
                total = self.like.new_zeros(form.place.entries)
                for samples in chunks(self.samples, form.working_entries, self.like):
                    flat = form.explicit(samples).reshape(-1, len(total))
                    add_rows(total, flat if weights is None else flat.mul_(weights[samples, None]))
            totals.append(form.place.expand(total, self.shape))
        return sum(totals[1:], totals[0])

    def scatter(self) -> Tensor:
        """Σₙ (gₙ − ḡ)²."""
        squares, total = self.moment(SQUARES), self.moment(TOTAL)
        if self.samples == 1:
            return torch.zeros_like(squares)
        scatter = squares if self.wanted.get(SQUARES) == 1 else squares.clone()
        scatter.addcmul_(total, total, value=-1 / self.samples)
        least = (1 / 64 if squares.dtype == torch.float32 else 1e-5) / self.samples
        pairs = [(scatter, total)]
        if scatter.numel() > _PART:  # so that the temporary needs no fresh memory
            pairs = list(zip(*(x.reshape(-1).split(_PART) for x in (scatter, total)), strict=True))
        if not scatter.numel() or all(
            float(a.addcmul(b, b, value=-least).amin()) >= 0 for a, b in pairs
        ):
            return scatter
        # The subtraction cancels, so the gradients are centred first.
        mean, drift = total / self.samples, torch.zeros_like(total)
        scatter.zero_()
        for samples in self.parts():
            centred = self.explicit(samples) - mean
            drift += centred.sum(0)
            scatter += centred.square_().sum(0)
        return scatter.addcmul_(drift, drift, value=-1 / self.samples).clamp_(min=0)
