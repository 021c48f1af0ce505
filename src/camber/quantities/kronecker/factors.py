"""Accumulates Kronecker factors: A from the inputs of each site, and B from its cotangents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camber.base.quantities import KFAC, KFLR
from camber.capture.capture import Gradients
from camber.linalg.kronecker import KroneckerOperator
from camber.per_sample.factored import Factored
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.lookup import Lookup
from camber.per_sample.views import StridedView
from camber.quantities.gauss_newton import require_convex
from camber.quantities.job import Job
from camber.quantities.kronecker.assembly import assemble, conflicts
from camber.quantities.kronecker.moments import SecondMoment, add_overlapping_patches, overlap_pays
from camber.quantities.kronecker.sites import Site, find_sites
from camber.quantities.reducer import Column, Reducer, SumOverRanks, reduces
from camber.quantities.sources import LossGradient, SqrtHessian
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts

_LARGEST_DENSE = 1024  # The entries of a parameter without factors that still gets a dense block.


@dataclass
class _Rows:
    """The inputs of one use, without its cotangents.

    Attributes:
        reached: (N, T) which rows have had a nonzero cotangent, if the batch has padding.
    """

    inputs: Any
    valid: Tensor | None
    reached: Tensor | None = None

    def counted(self, masks: list[Tensor]) -> Tensor | None:
        """(N, T) the rows that are not padding, or `None` for all.

        A row that the loss depends on is never padding. That alone decides where no mask has the
        rows' shape, because the model took a slice or added a token.
        """
        reached = self.reached
        if reached is None or reached.shape[1] == 1:
            return self.valid
        mask = next((mask for mask in masks if mask.shape == reached.shape), None)
        counted = reached if mask is None else reached | (mask.to(reached.device) != 0)
        return counted if self.valid is None else counted & self.valid


@reduces(KFAC, KFLR)
class FactorReducer(Reducer):
    """The keys of `sums` are pairs.

    ("A", site) and ("B", site) are the factors' sums. ("rows", site) counts the rows in A, and
    ("input sum", site) adds them up for a joint bias. ("shared", site) marks a bias that has its
    weight's B. ("plain", name) is the block of a parameter without Kronecker structure.

    Args:
        sharing: Default: the quantity's. With `"backpack"`, B is as under `"reduce"`, and A is
            summed over the positions and averaged over the samples.
    """

    def __init__(self, quantity: Any, job: Job, sharing: str | None = None) -> None:
        super().__init__(quantity, job)
        samples = getattr(quantity, "samples", None)
        self.source = LossGradient() if quantity.empirical else SqrtHessian(samples)
        self._sharing: str = sharing or quantity.sharing
        self.unstructured: set[str] = set()
        self._rows: dict[Site, list[_Rows]] = {}

    def reset(self) -> None:
        super().reset()
        self._moments: dict[Any, SecondMoment] = {}

    def _sum(self, key: tuple[str, Any], shape: tuple[int, ...]) -> Tensor:
        if key not in self.sums:
            self.sums[key] = self.job.like.new_zeros(shape)
        return self.sums[key]

    def _moment(
        self, key: tuple[str, Any], groups: int, width: int, is_dense: bool
    ) -> SecondMoment:
        if key not in self._moments:
            name = key[1].name if isinstance(key[1], Site) else key[1]
            shape = (groups, width, width) if is_dense else (groups, width)
            entries = torch.Size(shape).numel()
            self.job.require_fit(f"A Kronecker factor of {name}", entries, "Lower `max_factor`.")
            # Ranks add up their `sums`, which must then hold everything.
            is_shared = self.job.is_distributed
            self._moments[key] = SecondMoment.of_nothing(
                self.job.like, shape, may_wait=not is_shared
            )
            self.sums[key] = self._moments[key].matrix() if is_shared else self.job.like
        return self._moments[key]

    def _factor(self, side: str, site: Site, width: int) -> SecondMoment:
        is_dense = width <= self.quantity.max_factor and (side, site.role) != ("A", "table")
        return self._moment((side, site), site.view.size[0], width, is_dense)

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        require_convex(column, "Kronecker factors")
        sites = find_sites({n: g for n, g in gradients.items() if n not in self.unstructured})
        structured = {site.name for site in sites}
        for name, gradient in gradients.items():
            if name not in structured and 0 not in gradient.shape:
                self._add_plain(name, gradient)
        for site, uses in sites.items():
            if site.weight is not None:
                self._sum(("shared", site), ())
                continue
            rows = [use.cotangents for use in uses]
            if self._sharing != "expand":
                rows = [torch.stack([own.sum(1, keepdim=True) for own in rows]).sum(0)]
            self._factor("B", site, site.view.size[1]).add(
                rows[0] if len(rows) == 1 else torch.cat(rows, 1)
            )
            if site.role != "bias":
                self._note_rows(site, uses, has_padding=bool(micro_batch.notes))

    def _note_rows(self, site: Site, uses: list[Factored], *, has_padding: bool) -> None:
        noted = self._rows.setdefault(site, [_Rows(use.inputs, use.valid) for use in uses])
        for rows, use in zip(noted, uses, strict=True) if has_padding else ():
            reached = use.cotangents.flatten(2).any(2)
            rows.reached = reached if rows.reached is None else reached | rows.reached

    def _add_plain(self, name: str, gradient: SampleGradient) -> None:
        """The parameter's exact block, or its diagonal."""
        size = self.job.parameters[name].numel()
        is_dense = size <= min(_LARGEST_DENSE, self.quantity.max_factor)
        moment = self._moment(("plain", name), 1, size, is_dense)
        if not is_dense:
            moment.matrix().add_(gradient.squares().flatten())
        for chunk in gradient.chunks() if is_dense else ():
            moment.add(gradient.materialize(chunk).reshape(-1, 1, size))

    def end(self, micro_batch: MicroBatch) -> None:
        for site, noted in self._rows.items():
            uses = [(rows.inputs, rows.counted(micro_batch.notes or [])) for rows in noted]
            self._add_inputs(site, uses, micro_batch.samples)
        self._rows = {}

    def _add_inputs(self, site: Site, uses: list[tuple[Any, Tensor | None]], samples: int) -> None:
        """Takes the inputs of each use, with the (N, T) rows that count or `None` for all."""
        moment, workspace = self._factor("A", site, site.inputs), self.job.workspace
        count, shares = self._count_rows(uses, samples)
        self._sum(("rows", site), ()).add_(count)
        if site.role == "table":
            moment.matrix()[0] += self._lookup_counts(site, uses, shares)
        elif shares is not None:
            means = self.job.like.new_zeros(samples, 1, *uses[0][0].shape[2:])
            for chunk, rows in self._masked(uses):
                means[chunk, 0] += rows.sum(1) * shares[chunk, None, None]
            self._add_rows(site, moment, means)
        elif (
            site.inputs <= self.quantity.max_factor
            and self.quantity.bias == "separate"
            and all(
                mask is None and inputs.overlap and overlap_pays(inputs) for inputs, mask in uses
            )
        ):
            for patches, _ in uses:
                add_overlapping_patches(moment.matrix(), patches, workspace)
        else:
            for _, rows in self._masked(uses):
                self._add_rows(site, moment, rows)

    def _count_rows(
        self, uses: list[tuple[Any, Tensor | None]], samples: int
    ) -> tuple[Tensor | int, Tensor | None]:
        """How many rows A averages. Under `"reduce"`, also the (N,) weights of a sample's mean."""
        if self._sharing == "backpack":
            return samples, None
        unmasked = sum(inputs.shape[1] for inputs, mask in uses if mask is None)
        masked = [mask.sum(1) for _, mask in uses if mask is not None]
        if self._sharing == "expand":
            return sum((counts.sum() for counts in masked), samples * unmasked), None
        counts = sum(masked, self.job.like.new_full((samples,), unmasked))
        return (counts > 0).sum(), 1 / counts.clamp(min=1)

    def _masked(self, uses: list[tuple[Any, Tensor | None]]) -> Iterator[tuple[slice, Tensor]]:
        """The (n, T, G, I) inputs of some samples at a time, with zeros for padding."""
        for inputs, mask in uses:
            for chunk in inputs.chunks(self.job.workspace):
                yield (
                    chunk,
                    inputs[chunk] if mask is None else inputs[chunk] * mask[chunk, :, None, None],
                )

    def _add_rows(self, site: Site, moment: SecondMoment, rows: Tensor) -> None:
        moment.add(rows)
        if self.quantity.bias == "joint":
            self._sum(("input sum", site), tuple(rows.shape[2:])).add_(rows.sum((0, 1)))

    def _lookup_counts(
        self, site: Site, uses: list[tuple[Tensor, Tensor | None]], shares: Tensor | None
    ) -> Tensor:
        """(I,) the diagonal of Σ a aᵀ for one-hot inputs, or for their mean in each sample."""
        like, indices = self.job.like, torch.cat([own for own, _ in uses], 1)
        ones = torch.cat([torch.ones_like(own) if m is None else m for own, m in uses], 1).to(like)
        if shares is None:
            return like.new_zeros(site.inputs).index_add_(0, indices.flatten(), ones.flatten())
        view, weights = StridedView.whole((site.inputs, 1)), (ones * shares[:, None])[..., None]
        return Lookup(view, self.job.workspace, weights, indices).squares()[:, 0]

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        """If a parameter was used in different ways in different batches, it starts over."""
        super().merge(counts, sum_over_ranks)
        if clashing := conflicts(self.sums):
            self.unstructured |= clashing
            self.reset()
        elif self.job.is_distributed:
            self._moments = {key: SecondMoment(x, may_wait=False) for key, x in self.sums.items()}
        return not clashing

    def scale(self, counts: Counts) -> float:
        return counts.scale * (counts.term_scale if self.quantity.empirical else 1)

    def finalize(self, counts: Counts) -> KroneckerOperator:
        return assemble(self.sums, self._moments, self.job, self.quantity, self.scale(counts))
