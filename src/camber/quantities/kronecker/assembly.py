"""Turns the accumulated sums into an operator that covers every parameter."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from camber.base.quantities import KroneckerQuantity
from camber.linalg.kronecker import KroneckerOperator, assembly
from camber.linalg.kronecker.root import Root
from camber.per_sample.input_factor import InputFactor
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

    def input_factor(site: Site, with_bias: bool) -> Tensor | Root:
        own = InputFactor(moments["A", site], sums["rows", site], sums.get(("input sum", site)))
        widest = quantity.max_factor
        return own.finish(with_bias=with_bias, widest=widest, reorder=site.in_parameter_order)

    def finished(kind: str) -> dict[Any, Tensor | Root]:
        return {key: moments[what, key].finish(scale) for what, key in sums if what == kind}

    return assembly.assemble(
        job.layout,
        [site for own in sites_by_name(sums).values() for site in own],
        finished("B"),
        input_factor,
        finished("plain"),
        is_joint=quantity.bias == "joint",
        like=job.like,
    )
