"""Turns the factors of a model's sites into an operator that covers every parameter."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from array_api_compat import array_namespace

from camber.linalg.arrays import device
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run
from camber.linalg.kronecker.factor import Factor
from camber.linalg.kronecker.operator import KroneckerOperator
from camber.linalg.kronecker.root import Root
from camber.linalg.layout import Array, Layout

LARGEST_DENSE = 1024  # A larger parameter without Kronecker structure gets only a diagonal.


class Site(Protocol):
    """A slice of a parameter that is read as G matrices, each from I inputs to O outputs."""

    @property
    def run(self) -> Run:
        """The slice."""

    @property
    def view(self) -> Any:
        """How it is read. Two sites of one run with unequal views are each other's transposes."""

    @property
    def role(self) -> str:
        """`"map"` for a linear map, `"table"` for an embedding, or `"bias"`."""

    @property
    def weight(self) -> Any:
        """For a bias, the site of the linear map whose output factor it shares, if any."""

    def arrangement(self) -> Arrangement | None:
        """How the run's entries become (G, O, I)."""


def assemble(
    layout: Layout,
    sites: Iterable[Site],
    outputs: Mapping[Any, Array | Root],
    input_factor: Callable[[Any, bool], Array | Root],
    plain: Mapping[str, Array | Root],
    *,
    is_joint: bool,
    like: Array,
) -> KroneckerOperator:
    """The operator. Entries that no site reaches get zeros of the type of `like`.

    Args:
        outputs: B of each site, but for a bias that shares its weight's.
        input_factor: Gives A of a site, with a last row and column for its bias if asked.
        plain: The blocks of the parameters without Kronecker structure.
        is_joint: Whether a bias joins its weight's block.
    """
    by_run: dict[Run, list[Site]] = defaultdict(list)
    for site in sites:
        by_run[site.run].append(site)
    joined = {  # A bias cannot join a tied weight, whose factors are merged from several uses.
        site.weight: site
        for (site, *_) in by_run.values()
        if is_joint and site.weight and by_run[site.weight.run] == [site.weight]
    }
    blocks, reached = [], defaultdict(list)
    for run, own in by_run.items():
        reached[run.name].append(run)
        own.sort(key=lambda site: site.role == "table")  # A linear map sets the orientation.
        site = own[0]
        if site.role == "bias":
            if site not in joined.values():
                output = outputs[site.weight or site]
                blocks.append(KroneckerBlock(run, output, None, arrangement=site.arrangement()))
            continue
        bias = joined.get(site)
        pairs = [(outputs[s], input_factor(s, bias is not None)) for s in own]
        pairs = [p if s.view == site.view else p[::-1] for s, p in zip(own, pairs, strict=True)]
        output, input = pairs[0] if len(pairs) == 1 else nearest_product(pairs)
        blocks.append(
            KroneckerBlock(
                run, output, input, arrangement=site.arrangement(), bias=bias.run if bias else None
            )
        )
    xp = array_namespace(like)
    for name, shape in layout.shapes.items():
        if name in plain:
            blocks.append(KroneckerBlock(Run(name, 0, math.prod(shape)), plain[name], None))
            continue
        for run in _gaps(name, math.prod(shape), reached[name]):
            zeros = xp.zeros((1, run.length), dtype=like.dtype, device=device(like))
            blocks.append(KroneckerBlock(run, zeros, None))
    order = {name: index for index, name in enumerate(layout.shapes)}
    blocks.sort(key=lambda block: (order[block.run.name], block.run.start))
    return KroneckerOperator(layout, blocks)


def with_bias_input(factor: Array | Root, mean: Array | None, widest: int) -> Array:
    """A with one more input, which is always 1.

    Args:
        mean: The (G, I) mean of the inputs. Without it, only a diagonal is returned.
        widest: The same holds if the result would be wider than this.
    """
    side = Factor(factor)
    xp, ones = side.xp, side.xp.ones_like(side.diagonal[:, :1])
    if mean is None or side.width >= widest:
        return xp.concat([side.diagonal, ones], axis=1)
    upper = xp.concat([side.entries(), mean[..., None]], axis=2)
    return xp.concat([upper, xp.concat([mean, ones], axis=1)[:, None, :]], axis=1)


def nearest_product(pairs: list[tuple[Any, ...]]) -> tuple[Array, Array]:
    """One (B, A) for several uses, chosen to have the same partial traces as Σ Bᵢ ⊗ Aᵢ."""
    outputs, inputs = ([Factor(factor) for factor in side] for side in zip(*pairs, strict=True))
    xp = outputs[0].xp
    b, a = ([xp.sum(factor.diagonal) for factor in side] for side in (outputs, inputs))
    whole = sum(x * y for x, y in zip(a, b, strict=True))
    whole, first = (xp.where(x == 0, xp.ones_like(x), x) for x in (whole, a[0]))
    return (
        _weighted_sum(outputs, [x / first for x in a]),
        _weighted_sum(inputs, [x / whole * first for x in b]),
    )


def _weighted_sum(factors: list[Factor], weights: list[Array]) -> Array:
    """It is a diagonal only if all the factors are."""
    terms = [weight * factor.entries() for factor, weight in zip(factors, weights, strict=True)]
    if len({term.ndim for term in terms}) > 1:
        xp, like = factors[0].xp, terms[0]
        unit = xp.eye(factors[0].width, dtype=like.dtype, device=device(like))
        terms = [term if term.ndim == 3 else term[..., None] * unit for term in terms]
    return sum(terms[1:], terms[0])


def _gaps(name: str, size: int, runs: list[Run]) -> list[Run]:
    """The slices of a parameter that no use reaches."""
    ends = sorted({(run.start, run.stop) for run in runs})
    starts, stops = [0, *(stop for _, stop in ends)], [*(start for start, _ in ends), size]
    return [
        Run(name, start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop
    ]
