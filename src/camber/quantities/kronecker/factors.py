"""Accumulates Kronecker factors: A from the inputs of each site, and B from its cotangents."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camber.base.quantities import KFAC, KFLR
from camber.capture.capture import Gradients
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.assembly import LARGEST_DENSE
from camber.per_sample.factored import Factored
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.input_factor import InputFactor
from camber.per_sample.moments import SecondMoment
from camber.quantities.gauss_newton import require_convex
from camber.quantities.job import Job
from camber.quantities.kronecker.assembly import assemble, conflicts
from camber.quantities.kronecker.sites import Site, find_sites
from camber.quantities.reducer import Column, Reducer, SumOverRanks, reduces
from camber.quantities.sources import LossGradient, SqrtHessian
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts


@dataclass
class _Rows:
    """The inputs of one use of a weight. A row is the input at one of a sample's T positions.

    Attributes:
        valid: (N, T) which rows the weight acts on, or `None` for all.
        is_routed: Whether they are the tokens of one expert, which no mask describes.
        reached: (N, T) which rows have had a nonzero cotangent, if some may not count.
    """

    inputs: Any
    valid: Tensor | None
    is_routed: bool
    reached: Tensor | None = None

    def counted(self, masks: list[Tensor]) -> Tensor | None:
        """(N, T) the rows that are not padding, or `None` for all.

        A row counts if the attention mask keeps it, or if the loss depends on it. Where the model
        has sliced the sequence or added a token, no mask fits, and the second test alone decides.
        """
        reached = self.reached
        if self.is_routed:
            return reached
        if reached is None or reached.shape[1] == 1:
            return self.valid
        mask = next((mask for mask in masks if mask.shape == reached.shape), None)
        counted = reached if mask is None else reached | (mask.to(reached.device) != 0)
        return counted if self.valid is None else counted & self.valid


@reduces(KFAC, KFLR)
class FactorReducer(Reducer):
    """Sums the Kronecker factors of each site over the micro-batches.

    The keys of `sums` are pairs. ("A", site), ("rows", site) and ("input sum", site) are the sums
    of an `InputFactor`. ("B", site) sums the cotangents' outer products. ("shared", site) marks a
    bias that has its weight's B. ("plain", name) is the block of a parameter without factors.

    Args:
        sharing: Default: the quantity's. With `"backpack"`, B is as under `"reduce"`, and A is
            summed over the positions and averaged over the samples.
    """

    def __init__(self, quantity: Any, job: Job, sharing: str | None = None) -> None:
        super().__init__(quantity, job)
        samples = getattr(quantity, "samples", None)
        self.source = LossGradient() if quantity.empirical else SqrtHessian(samples)
        self._sharing: str = sharing or quantity.sharing
        # The draws of different samples are independent, so their products vanish in the mean.
        is_drawn = isinstance(quantity, KFAC) and not quantity.empirical
        self.takes_groups, self.needs_rows_alone = True, is_drawn and self._sharing == "expand"
        self.unstructured: set[str] = set()
        self._rows: dict[Site, list[_Rows]] = {}
        self._finished: set[Site] = set()
        self._has_one_column = quantity.empirical or samples == 1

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
            # Ranks add up their `sums`, so no rows may then be buffered outside of those.
            is_shared = self.job.is_distributed
            self._moments[key] = SecondMoment.zeros(self.job.like, shape, may_buffer=not is_shared)
            self.sums[key] = self._moments[key].matrix() if is_shared else self.job.like
        return self._moments[key]

    def _factor(self, side: str, site: Site, width: int) -> SecondMoment:
        is_dense = width <= self.quantity.max_factor and (side, site.role) != ("A", "table")
        return self._moment((side, site), site.view.size[0], width, is_dense)

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        require_convex(column, "Kronecker factors")
        sites = self._sites({n: g for n, g in gradients.items() if n not in self.unstructured})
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
            if site.role != "bias" and site not in self._finished:
                self._note_rows(site, uses, has_padding=bool(micro_batch.notes))
                # No inputs need be held, unless later cotangents may reach more of the rows.
                if self._has_one_column or self._rows[site][0].reached is None:
                    self._add_inputs(site, micro_batch)

    def _sites(self, gradients: Gradients) -> dict[Site, list[Factored]]:
        return find_sites(gradients)

    def _conflicts(self) -> set[str]:
        return conflicts(self.sums)

    def _note_rows(self, site: Site, uses: list[Factored], *, has_padding: bool) -> None:
        parameter = self.job.parameters[site.name]
        is_routed = parameter.ndim == 3 and site.view.entries < parameter.numel()
        noted = self._rows.setdefault(site, [_Rows(u.inputs, u.valid, is_routed) for u in uses])
        for rows, use in zip(noted, uses, strict=True) if has_padding or is_routed else ():
            # Several cotangents may come together, each with its own copy of the samples.
            reached = use.cotangents.flatten(2).any(2).view(-1, *rows.inputs.shape[:2]).any(0)
            rows.reached = reached if rows.reached is None else reached | rows.reached

    def _add_plain(self, name: str, gradient: SampleGradient) -> None:
        """Adds to the exact block, or the diagonal, of a parameter without Kronecker structure."""
        size = self.job.parameters[name].numel()
        is_dense = size <= min(LARGEST_DENSE, self.quantity.max_factor)
        moment = self._moment(("plain", name), 1, size, is_dense)
        if not is_dense:
            moment.matrix().add_(gradient.squares().flatten())
        for chunk in gradient.chunks() if is_dense else ():
            moment.add(gradient.materialize(chunk).reshape(-1, 1, size))

    def _add_inputs(self, site: Site, micro_batch: MicroBatch) -> None:
        uses = [(x.inputs, x.counted(micro_batch.notes or [])) for x in self._rows.pop(site)]
        shape = (site.view.size[0], site.inputs)
        total = self._sum(("input sum", site), shape) if self.quantity.bias == "joint" else None
        moment, count = self._factor("A", site, site.inputs), self._sum(("rows", site), ())
        InputFactor(moment, count, total).add(uses, self._sharing, self.job.workspace)
        self._finished.add(site)

    def end(self, micro_batch: MicroBatch) -> None:
        for site in list(self._rows):
            self._add_inputs(site, micro_batch)
        self._finished.clear()

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        """Asks for a new pass if batches used a parameter in ways that share no structure."""
        super().merge(counts, sum_over_ranks)
        if clashing := self._conflicts():
            self.unstructured |= clashing
            self.reset()
        elif self.job.is_distributed:
            self._moments = {key: SecondMoment(x) for key, x in self.sums.items()}
        return not clashing

    def scale(self, counts: Counts) -> float:
        return counts.scale * (counts.term_scale if self.quantity.empirical else 1)

    def finalize(self, counts: Counts) -> KroneckerOperator:
        return assemble(self.sums, self._moments, self.job, self.quantity, self.scale(counts))
