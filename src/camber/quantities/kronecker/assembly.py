"""Turns the accumulated sums into an operator that covers every parameter."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from camber.base.quantities import KroneckerQuantity
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.linalg.kronecker.root import Root
from camber.per_sample.input_factor import InputFactor, diagonal_of, entries
from camber.per_sample.moments import SecondMoment
from camber.quantities.job import Job
from camber.quantities.kronecker.sites import Site, compatible
from camber.runtime.ranks import Sums

Moments = dict[Any, SecondMoment]


def sites_by_name(sums: Sums) -> dict[str, list[Site]]:
    sites = defaultdict(list)
    for what, site in sums:
        if what in ("B", "shared"):
            sites[site.name].append(site)
    return sites


def conflicts(sums: Sums) -> set[str]:
    """The parameters whose sites, from different batches, do not fit together."""
    sites = sites_by_name(sums)
    return {name for name, own in sites.items() if ("plain", name) in sums or not compatible(own)}


def assemble(
    sums: Sums, moments: Moments, job: Job, quantity: KroneckerQuantity, scale: float
) -> KroneckerOperator:
    """The operator. B is multiplied by `scale`, the loss's normaliser. It uses the sums up."""
    sites = sites_by_name(sums)
    outputs = {site: moments[what, site].finish(scale) for what, site in sums if what == "B"}
    by_run: dict[Run, list[Site]] = defaultdict(list)
    for site in (site for own in sites.values() for site in own):
        by_run[site.run].append(site)
    joined = {  # A bias cannot join a tied weight, whose factors are merged from several uses.
        site.weight: site
        for (site, *_) in by_run.values()
        if quantity.bias == "joint" and site.weight and by_run[site.weight.run] == [site.weight]
    }
    blocks = []
    for run, own in by_run.items():
        site = min(own, key=lambda site: site.role == "table")
        if site.role == "bias":
            if site not in joined.values():
                blocks.append(KroneckerBlock(run, outputs[site.weight or site], None))
            continue
        bias = joined.get(site)
        pairs = [
            (outputs[s], _input_factor(sums, moments, s, bias is not None, quantity.max_factor))
            for s in own
        ]
        pairs = [p if s.view == site.view else p[::-1] for s, p in zip(own, pairs, strict=True)]
        output, input = (
            pairs[0]
            if len(pairs) == 1
            else nearest_product([(entries(b), entries(a)) for b, a in pairs])
        )
        blocks.append(
            KroneckerBlock(
                run, output, input, arrangement=site.arrangement(), bias=bias and bias.run
            )
        )
    for name, parameter in job.parameters.items():
        if ("plain", name) in sums:
            block = moments["plain", name].finish(scale)
            blocks.append(KroneckerBlock(Run(name, 0, parameter.numel()), block, None))
        else:
            unused = _gaps(name, parameter.numel(), [site.run for site in sites.get(name, ())])
            blocks += [
                KroneckerBlock(run, job.like.new_zeros(1, run.length), None) for run in unused
            ]
    order = {name: index for index, name in enumerate(job.parameters)}
    blocks.sort(key=lambda block: (order[block.run.name], block.run.start))
    return KroneckerOperator(job.layout, blocks)


def _input_factor(
    sums: Sums, moments: Moments, site: Site, with_bias: bool, widest: int
) -> Tensor | Root:
    factor = InputFactor(moments["A", site], sums["rows", site], sums.get(("input sum", site)))
    return factor.finish(with_bias=with_bias, widest=widest, reorder=site.in_parameter_order)


def nearest_product(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One (B, A) for several uses, chosen to have the same partial traces as Σ Bᵢ ⊗ Aᵢ."""
    traces = [[float(diagonal_of(factor).sum()) for factor in pair] for pair in pairs]
    sides = []
    for side in (0, 1):
        total = torch.zeros_like(max((pair[side] for pair in pairs), key=Tensor.dim))
        for pair, trace in zip(pairs, traces, strict=True):
            target = total if pair[side].ndim == total.ndim else diagonal_of(total)
            target.add_(pair[side], alpha=trace[1 - side])
        sides.append(total)
    whole, inputs = sum(b * a for b, a in traces) or 1, traces[0][1] or 1
    return sides[0].div_(inputs), sides[1].mul_(inputs / whole)


def _gaps(name: str, size: int, runs: list[Run]) -> list[Run]:
    """The slices of a parameter that no use reaches."""
    ends = sorted({(run.start, run.stop) for run in runs})
    starts, stops = [0, *(stop for _, stop in ends)], [*(start for start, _ in ends), size]
    return [
        Run(name, start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop
    ]
