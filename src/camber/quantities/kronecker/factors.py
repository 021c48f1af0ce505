"""Accumulates Kronecker factors: A from the inputs of each site, B from its cotangents."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from camber.base.quantities import KFAC, KFLR
from camber.graph.forms import Form, Lookup, Outer, Shift
from camber.graph.place import Place
from camber.graph.reader import Reader
from camber.graph.sample_gradient import SQUARES, SampleGradient
from camber.linalg.kronecker import KroneckerOperator
from camber.objective.evaluation import Piece
from camber.objective.ranks import Tally
from camber.quantities.gauss_newton import require_convex
from camber.quantities.kronecker.assembly import assemble, conflicts
from camber.quantities.kronecker.autocorrelation import add_by_autocorrelation, autocorrelation_pays
from camber.quantities.kronecker.backlog import Backlog
from camber.quantities.kronecker.moments import add_overlapping_patches, overlap_pays
from camber.quantities.kronecker.sites import Site, compatible, site_of
from camber.quantities.reducer import Gradients, Job, Reducer, reduces
from camber.quantities.sources import LossGradient, loss_hessian

_LARGEST_DENSE = 1024  # entries of a parameter without factors that still gets a dense block


@reduces(KFAC, KFLR)
class FactorReducer(Reducer):
    """Keys of `sums` are ("B" | "A" | "rows" | "input sum" | "shared", site) or ("plain", name).

    Attributes:
        sharing: The quantity's, or `"backpack"`: B as under `"reduce"`, and A summed over the
            positions and averaged over the samples.
    """

    def __init__(self, quantity: Any, job: Job) -> None:
        super().__init__(quantity, job)
        self.source = (
            LossGradient()
            if quantity.empirical
            else loss_hessian(getattr(quantity, "samples", None))
        )
        self.sharing: str = quantity.sharing
        self.plain: set[str] = set()
        self._uses: dict[Site, list[Any]] = {}
        self._reached: dict[tuple[Site, int], Tensor] = {}
        self._start_over()

    def _start_over(self) -> None:
        is_shared = self.job.sweep is not None and self.job.sweep.objective.group is not None
        self.sums, self._backlog = {}, Backlog(0 if is_shared else self.job.memory // 16)

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        self._uses, self._reached = {}, {}
        return self.job.parameters

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        require_convex(sign, "Kronecker factors")
        self._uses = self.sites(gradients)
        structured = {site.name for site in self._uses}
        for name, gradient in gradients.items():
            if name not in structured and 0 not in gradient.shape:
                self._add_plain(name, gradient)
        for site, uses in self._uses.items():
            if site.weight is not None:
                self._sum("shared", site, ())
                continue
            lefts = [use.left if isinstance(use, Outer) else use.left[:, :, None] for use in uses]
            total = self._factor("B", site, site.place.size[1])
            if self.sharing == "expand":
                self._backlog.add(total, lefts[0] if len(lefts) == 1 else torch.cat(lefts, 1))
            else:
                self._backlog.add(total, torch.stack([left.sum(1) for left in lefts]).sum(0))
            for index, left in enumerate(lefts if piece.masks and site.role != "bias" else ()):
                reached = left.flatten(2).any(2)
                self._reached[site, index] = reached | self._reached.get((site, index), False)

    def sites(self, gradients: Gradients) -> dict[Site, list[Any]]:
        """The uses at each site, for the parameters whose every use has Kronecker structure."""
        found: dict[Site, list[Form]] = {}
        for name, gradient in gradients.items():
            own: dict[Any, list[Form]] = defaultdict(list)
            for use in gradient.uses:
                own[site_of(name, use)].append(use)
            if name not in self.plain and None not in own and compatible(own):
                found |= own

        def anchors(site: Site) -> frozenset[Any]:
            return frozenset(use.anchor for use in found[site] if isinstance(use, Outer | Shift))

        maps = {anchors(site): site for site in found if site.role == "map"}
        paired = {}
        for site, uses in found.items():
            weight = maps.get(anchors(site)) if site.role == "bias" else None
            if (
                weight is not None
                and weight.place.size[0] * weight.place.size[1] == site.place.entries
            ):
                site = site._replace(weight=weight)
            paired[site] = uses
        return paired

    def _sum(self, what: str, key: Any, shape: tuple[int, ...]) -> Tensor:
        if (what, key) not in self.sums:
            name = key.name if isinstance(key, Site) else key
            self.job.require_fit(
                f"A Kronecker factor of {name}", torch.Size(shape).numel(), "Lower `max_factor`."
            )
            self.sums[what, key] = self._backlog.start(self.job.like, shape)
        return self.sums[what, key]

    def _factor(self, what: str, site: Site, width: int) -> Tensor:
        dense = width <= self.quantity.max_factor and (what, site.role) != ("A", "table")
        return self._sum(
            what, site, (site.place.size[0], width, width) if dense else (site.place.size[0], width)
        )

    def _add_plain(self, name: str, gradient: SampleGradient) -> None:
        """The parameter's exact block, or its diagonal."""
        size = self.job.parameters[name].numel()
        if size > min(_LARGEST_DENSE, self.quantity.max_factor):
            self._sum("plain", name, (1, size)).add_(gradient.moment(SQUARES).flatten())
            return
        for samples in gradient.parts():
            rows = gradient.explicit(samples)
            self._backlog.add(
                self._sum("plain", name, (1, size, size)), rows.reshape(len(rows), 1, size)
            )

    def end(self, piece: Piece) -> None:
        for site, uses in self._uses.items():
            if site.role != "bias":
                counted = [self._counted(piece, site, index, use) for index, use in enumerate(uses)]
                self._add_inputs(piece, site, uses, counted)
        self._uses, self._reached = {}, {}

    def _counted(self, piece: Piece, site: Site, index: int, use: Outer | Lookup) -> Tensor | None:
        """(N, T) the rows that are not padding, or `None` for all.

        A row that the loss depends on is never padding. Where no mask has the rows' shape (a
        slice was taken, a token was added), that alone decides.
        """
        reached = self._reached.get((site, index))
        if reached is None or reached.shape[1] == 1:
            return use.valid
        for mask in piece.masks if use.valid is None else ():
            if mask.shape == reached.shape:
                return reached | (mask.to(reached.device) != 0)
        return reached

    def _add_inputs(
        self, piece: Piece, site: Site, uses: list[Any], counted: list[Tensor | None]
    ) -> None:
        like, total = self.job.like, self._factor("A", site, site.inputs)
        if site.role == "table":  # nor does a lookup of the padding row count
            counted = [
                u.used if m is None else u.used & m for u, m in zip(uses, counted, strict=True)
            ]
        rows, shares = self._rows(piece.samples, uses, counted)
        self._sum("rows", site, ()).add_(rows)
        if site.role == "table":
            total[0] += _lookup_counts(site, uses, counted, shares, like)
            return
        if shares is not None:
            pooled = like.new_zeros(piece.samples, 1, *uses[0].right.shape[2:])
            for samples, inputs in _masked_inputs(uses, counted, like):
                pooled[samples, 0] += inputs.sum(1) * shares[samples, None, None]
            self._add_rows(site, total, pooled)
        elif (
            total.ndim == 3
            and self.quantity.bias == "separate"
            and all(mask is None for mask in counted)
            and all(overlap_pays(use.right) for use in uses)
        ):
            for use in uses:
                is_faster = autocorrelation_pays(use.right)
                add = add_by_autocorrelation if is_faster else add_overlapping_patches
                add(self._backlog.up_to_date(total), use.right)
        else:
            for _, inputs in _masked_inputs(uses, counted, like):
                self._add_rows(site, total, inputs)

    def _rows(
        self, samples: int, uses: list[Any], counted: list[Tensor | None]
    ) -> tuple[Tensor | int, Tensor | None]:
        """How many rows A averages; under `"reduce"` also the (N,) weights of a sample's mean."""
        if self.sharing == "backpack":
            return samples, None
        pairs = list(zip(uses, counted, strict=True))
        unmasked = sum(use.left.shape[1] for use, mask in pairs if mask is None)
        masked = [mask.sum(1) for _, mask in pairs if mask is not None]
        if self.sharing == "expand":
            return sum((counts.sum() for counts in masked), samples * unmasked), None
        counts = sum(masked, self.job.like.new_full((samples,), unmasked))
        return (counts > 0).sum(), 1 / counts.clamp(min=1)

    def _add_rows(self, site: Site, total: Tensor, inputs: Tensor) -> None:
        self._backlog.add(total, inputs)
        if self.quantity.bias == "joint":
            self._sum("input sum", site, tuple(inputs.shape[2:])).add_(inputs.sum((0, 1)))

    def conclude(self, tally: Tally) -> bool:
        clashing = conflicts(self.sums)  # a parameter was used in other ways in other batches
        self.plain |= clashing
        if clashing:
            self._start_over()
        return not clashing

    def scale(self, tally: Tally) -> float:
        return tally.scale * (tally.term_scale if self.quantity.empirical else 1)

    def result(self, tally: Tally) -> KroneckerOperator:
        return assemble(self.sums, self._backlog, self.job, self.quantity, self.scale(tally))


def _masked_inputs(
    uses: list[Outer], counted: list[Tensor | None], like: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """The (n, T, G, I) inputs for some samples at a time, with zeros for padding."""
    for use, mask in zip(uses, counted, strict=True):
        for samples in use.right.parts(like):
            inputs = use.right[samples]
            yield samples, inputs if mask is None else inputs * mask[samples, :, None, None]


def _lookup_counts(
    site: Site,
    uses: list[Lookup],
    counted: list[Any],
    shares: Tensor | None,
    like: Tensor,
) -> Tensor:
    """(I,) the diagonal of Σ aaᵀ for one-hot inputs, or for their mean in each sample."""
    indices = torch.cat([use.indices for use in uses], 1)
    ones = torch.cat(counted, 1).to(like)
    if shares is None:
        return like.new_zeros(site.inputs).index_add_(0, indices.flatten(), ones.flatten())
    table = Place((site.inputs, 1), (1, 0), 0)
    means = Lookup(table, (ones * shares[:, None])[..., None], indices, ones > 0, None)
    return means.squares()[:, 0]
