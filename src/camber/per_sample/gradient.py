"""One parameter's per-sample gradients. Its uses are added before anything is squared."""

import copy
import math
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from camber.per_sample.factored import Factored, OnDemand
from camber.per_sample.sums import squared_norms, summed_rows, summed_squares
from camber.per_sample.views import StridedView, are_disjoint, assembled

SUM, SQUARES, NORMS = "sum", "squares", "norms"


class SampleGradient:
    """The gₙ of one tensor, for one cotangent of the output. Its moments are to be read only.

    The moments are `sum`, `squares` and `norms`. Each is computed once.

    Args:
        uses: What each use of the tensor gives.
        wanted: The moments that will be asked for. One pass over the gradients gives them all.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        uses: list[Factored],
        samples: int,
        wanted: Collection[str] = (),
    ) -> None:
        self.shape, self.uses, self.samples, self._wanted = shape, uses, samples, wanted
        self.workspace = uses[0].workspace
        self._moments: dict[str, Tensor] = {}

    @cached_property
    def parts(self) -> list[Factored]:
        """The uses, joined where they can be."""
        alike: dict[object, list[Factored]] = {}
        for use in self.uses:
            alike.setdefault((type(use), use.view), []).append(use)
        parts = []
        for first, *others in alike.values():
            joined = first.joined(others) if others else None
            parts += [first, *others] if joined is None else [joined]
        return parts

    @cached_property
    def whole(self) -> Factored:
        """All uses as one."""
        parts, shape, like, count = self.parts, self.shape, self.workspace.like, self.samples
        if len(parts) == 1:
            return parts[0]

        def added(samples: slice) -> Tensor:
            total = like.new_zeros((len(range(count)[samples]), *shape))
            for part in parts:
                target = part.view.within(total, 1)
                target += part.materialize(samples).reshape(target.shape)
            return total

        scratch = max(part.working_entries for part in parts)
        whole = OnDemand(StridedView.whole(shape), self.workspace, added, scratch)
        is_sliced = are_disjoint([part.view for part in parts])
        return _Slices(whole, parts, count, self._wanted) if is_sliced else whole

    def chunks(self) -> list[slice]:
        """Slices of the samples in which to materialise the gradients."""
        return self.workspace.chunks(self.samples, self.whole.working_entries)

    def materialize(self, samples: slice) -> Tensor:
        """The (n, *shape) gradients of some samples. The caller may overwrite them."""
        return self.whole.view.expand(self.whole.materialize(samples), self.shape, 1)

    def write(self, into: Tensor) -> None:
        """Fills a contiguous (N, *shape) tensor with the gradients."""
        if self.whole.view.entries < math.prod(self.shape):
            into.zero_()
        wanted = set() if self.whole.has_one_row else set(self._wanted) - set(self._moments)
        self._scan(wanted, self.whole.view.within(into, 1))

    def sum(self, weights: Tensor | None = None) -> Tensor:
        """Σₙ wₙ gₙ."""
        return self._moment(SUM) if weights is None else self._weighted_sum(weights)

    def squares(self) -> Tensor:
        """Σₙ gₙ²."""
        return self._moment(SQUARES)

    def norms(self) -> Tensor:
        """(N,) ‖gₙ‖²."""
        return self._moment(NORMS)

    def _moment(self, name: str) -> Tensor:
        if name not in self._moments:
            missing = {name, *self._wanted} - set(self._moments)
            if SQUARES in missing and (squares := self.whole.squares()) is not None:
                self._moments[SQUARES] = self.whole.view.expand(squares, self.shape)
                missing.remove(SQUARES)
            # Where the squares need the gradients themselves, the norms come with them for free.
            if missing - {SUM} == {NORMS} and (norms := self.whole.norms()) is not None:
                self._moments[NORMS] = norms
                missing.remove(NORMS)
            if missing == {SUM}:
                self._moments[SUM] = self._weighted_sum(None)
            elif missing:
                self._scan(missing)
        return self._moments[name]

    def _scan(self, names: set[str], target: Tensor | None = None) -> None:
        """Finds these moments in one pass over the gradients, and writes those to `target`."""
        sums: dict[str, Tensor] = {}
        norms = []
        for chunk in self.chunks():
            gradients = self.whole.materialize(chunk)
            if target is not None:
                target[chunk] = gradients.reshape(target[chunk].shape)
            if NORMS in names:
                norms.append(squared_norms(gradients))
            if SQUARES in names:
                sums[SQUARES] = summed_squares(gradients, sums.get(SQUARES))
            if SUM in names:
                sums[SUM] = summed_rows(gradients, sums.get(SUM))
            del gradients  # The next chunk then takes this memory, which is in the cache.
        self._moments |= {name: self.whole.view.expand(x, self.shape) for name, x in sums.items()}
        if NORMS in names:
            self._moments[NORMS] = norms[0] if len(norms) == 1 else torch.cat(norms)

    def _weighted_sum(self, weights: Tensor | None) -> Tensor:
        totals = []
        for part in self.parts:
            if (total := part.sum(weights)) is None:
                for chunk in self.workspace.chunks(self.samples, part.working_entries):
                    rows = part.materialize(chunk).reshape(-1, part.view.entries)
                    rows = rows if weights is None else rows.mul_(weights[chunk, None])
                    total = summed_rows(rows, total)
            assert total is not None
            totals.append((part.view, total))
        return assembled(totals, self.shape)

    def centred_squares(self) -> Tensor:
        """Σₙ (gₙ − ḡ)² from the centred gradients, where nothing cancels."""
        mean = self.sum() / self.samples
        drift, squares = torch.zeros_like(mean), torch.zeros_like(mean)
        for chunk in self.chunks():
            centred = self.materialize(chunk).sub_(mean)
            drift += centred.sum(0)
            squares += centred.square_().sum(0)
            del centred
        return squares.addcmul_(drift, drift, value=-1 / self.samples).clamp_(min=0)


class _Slices(OnDemand):
    """Uses that share no entry, as the experts of a mixture do. Each is reduced on its own."""

    def __init__(
        self, whole: OnDemand, parts: list[Factored], samples: int, wanted: Collection[str]
    ) -> None:
        scratch = whole.working_entries - whole.view.entries
        super().__init__(whole.view, whole.workspace, whole.materialize, scratch)
        self._slices = []
        for part in parts:
            own = copy.copy(part)
            own.view = StridedView.whole(part.view.size)
            self._slices.append((part.view, SampleGradient(own.view.size, [own], samples, wanted)))

    def squares(self) -> Tensor:
        return assembled([(view, own.squares()) for view, own in self._slices], self.view.size)

    def norms(self) -> Tensor:
        return torch.stack([own.norms() for _, own in self._slices]).sum(0)
