"""One parameter's per-sample gradients: its uses, added before anything is squared."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from camber.graph.chunking import chunks
from camber.graph.forms import Form, Outer
from camber.graph.place import Place, stand_in
from camber.graph.rank_one import RankOne
from camber.graph.row_sums import squared_norms, summed_rows, summed_squares

TOTAL, SQUARES, NORMS = "total", "squares", "norms"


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

        return Form(Place.of(stand_in(shape)), added, max(form.working_entries for form in forms))

    def parts(self) -> Iterator[slice]:
        return chunks(self.samples, self.form.working_entries, self.like)

    def explicit(self, samples: slice) -> Tensor:
        """(n, …) the gradients of some samples. The caller may overwrite them."""
        return self.form.place.expand(self.form.explicit(samples), self.shape, 1)

    def _in_shape(self, values: Tensor) -> Tensor:
        return self.form.place.expand(values, self.shape)

    def moment(self, name: str) -> Tensor:
        """Σₙ gₙ, Σₙ gₙ² or the (N,) ‖gₙ‖², to be read only."""
        if name not in self._moments:
            # The moments of a rank-one form share no work, and `scaled_moment` may serve some.
            self._find_moments({name} if isinstance(self.form, RankOne) else {name, *self.wanted})
        return self._moments[name]

    def scaled_moment(self, name: str, factor: float) -> Tensor:
        """`factor` times Σₙ gₙ or Σₙ gₙ² of a `RankOne` form, for the caller to keep."""
        form = self.form
        assert isinstance(form, RankOne)
        return self._in_shape((form.total if name == TOTAL else form.squares)(factor=factor))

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
            self._moments |= self._look(set(self.wanted) - set(self._moments), target)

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
            self._moments |= self._look(missing)

    def _look(
        self, names: set[str], target: Tensor | None = None, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """These moments from one pass over the explicit gradients. `weights` are the total's."""
        sums: dict[str, Tensor] = {}
        norms = []
        for samples in self.parts():
            gradients = self.form.explicit(samples)
            if target is not None:
                target[samples] = gradients.reshape(target[samples].shape)
            if NORMS in names:
                norms.append(squared_norms(gradients))
            if SQUARES in names:
                sums[SQUARES] = summed_squares(gradients, sums.get(SQUARES))
            if weights is not None:
                gradients *= weights[samples].view(-1, *[1] * (gradients.ndim - 1))
            if TOTAL in names:
                sums[TOTAL] = summed_rows(gradients, sums.get(TOTAL))
            del gradients  # the next chunk takes this memory, which is in the cache
        found = {name: self._in_shape(values) for name, values in sums.items()}
        if NORMS in names:
            found[NORMS] = norms[0] if len(norms) == 1 else torch.cat(norms)
        return found

    def weighted_total(self, weights: Tensor | None) -> Tensor:
        """Σₙ wₙ gₙ."""
        if weights is not None and self._awaits_a_look():
            found = self._look({SQUARES, TOTAL}, weights=weights)
            self._moments[SQUARES] = found[SQUARES]
            return found[TOTAL]
        totals = []
        for form in self.forms:
            total = form.total(weights)
            if total is None:
                for samples in chunks(self.samples, form.working_entries, self.like):
                    flat = form.explicit(samples).reshape(-1, form.place.entries)
                    flat = flat if weights is None else flat.mul_(weights[samples, None])
                    total = summed_rows(flat, total)
                    del flat
            assert total is not None
            totals.append(form.place.expand(total, self.shape))
        return sum(totals[1:], totals[0])

    def _awaits_a_look(self) -> bool:
        is_explicit = isinstance(self.form, Outer) and self.form.positions > 1
        return is_explicit and SQUARES in self.wanted and SQUARES not in self._moments

    def centred_scatter(self) -> Tensor:
        """Σₙ (gₙ − ḡ)² from the centred gradients, where nothing cancels."""
        mean = self.moment(TOTAL) / self.samples
        drift, scatter = torch.zeros_like(mean), torch.zeros_like(mean)
        for samples in self.parts():
            centred = self.explicit(samples).sub_(mean)
            drift += centred.sum(0)
            scatter += centred.square_().sum(0)
            del centred
        return scatter.addcmul_(drift, drift, value=-1 / self.samples).clamp_(min=0)


def scatters(gradients: list[SampleGradient]) -> list[Tensor]:
    """Σₙ (gₙ − ḡ)² of each tensor of one piece. An accelerator is waited for once."""
    totals, found = [], []
    for gradient in gradients:
        squares = gradient.moment(SQUARES)
        found.append(squares if gradient.wanted.get(SQUARES) == 1 else squares.clone())
        totals.append(gradient.moment(TOTAL))
    if not gradients or (samples := gradients[0].samples) == 1:
        return [scatter.zero_() for scatter in found]
    # A margin is taken off and put back. What falls below zero in between has cancelled too far.
    margin = (1 / 64 if found[0].dtype == torch.float32 else 1e-5) / samples
    torch._foreach_addcmul_(found, totals, totals, value=-1 / samples - margin)
    lowest = torch.stack([x.amin() if x.numel() else x.sum() for x in found]).tolist()
    torch._foreach_addcmul_(found, totals, totals, value=margin)
    return [
        scatter if least >= 0 else gradient.centred_scatter()
        for gradient, scatter, least in zip(gradients, found, lowest, strict=True)
    ]
