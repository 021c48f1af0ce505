"""Projects factored gradients. For a linear map, Lᵀ (Σₜ sₜaₜᵀ) R is Σₜ (Lᵀsₜ)(Rᵀaₜ)ᵀ."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from camber.capture.capture import Gradients
from camber.influence.projection import Projection
from camber.linalg.kronecker.block import KroneckerBlock
from camber.per_sample.factored import Factored
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.inputs import ALL
from camber.per_sample.linear import rotated
from camber.per_sample.views import StridedView
from camber.quantities.kronecker.sites import Site, find_sites

Shares = Iterator[tuple[slice, Tensor]]  # Some samples, and (n, G, k, k') to add to their features.


class Features:
    """Adds the projections of one layer after another to an (N, D) tensor."""

    def __init__(self, projection: Projection) -> None:
        self.width = sum(projection.widths)
        self._blocks: dict[str, list[tuple[KroneckerBlock, Tensor, Tensor, slice]]] = {}
        ends = accumulate(projection.widths)
        parts = zip(projection.blocks.parts, projection.sides, projection.widths, ends, strict=True)
        for block, sides, width, end in parts:
            for run in block.runs:
                self._blocks.setdefault(run.name, []).append(
                    (block, *sides, slice(end - width, end))
                )

    def add(self, gradients: Gradients, into: Tensor) -> None:
        sites = find_sites(gradients)
        for name, gradient in gradients.items():
            for block, left, right, columns in self._blocks.get(name, ()):
                if name != block.run.name:
                    shares = _of_bias(gradient, block, left, right)
                else:
                    own = {site: uses for site, uses in sites.items() if site.name == name}
                    without_bias = right if block.bias is None else right[:, :-1]
                    shares = _of_weight(gradient, own, block, left, without_bias)
                for samples, share in shares:
                    into[samples, columns] += share.flatten(1)


def _of_bias(
    gradient: SampleGradient, block: KroneckerBlock, left: Tensor, right: Tensor
) -> Shares:
    """A joint bias is the last column of its block."""
    assert block.bias is not None
    rows = gradient.materialize(ALL).reshape(gradient.samples, -1)
    rows = rows[:, block.bias.start : block.bias.stop].reshape(len(rows), 1, *block.shape[:2])
    yield ALL, rotated(rows, left)[:, 0, :, :, None] * right[:, -1:]


def _of_weight(
    gradient: SampleGradient,
    sites: dict[Site, list[Factored]],
    block: KroneckerBlock,
    left: Tensor,
    right: Tensor,
) -> Shares:
    run, shape = block.run, (*left.shape[:2], right.shape[1])
    inside = {
        s: uses for s, uses in sites.items() if s.run.start < run.stop and run.start < s.run.stop
    }
    turns = {site: _is_turned(site, block, shape) for site in inside}
    if not sites or None in turns.values():
        for chunk in gradient.chunks():
            rows = gradient.materialize(chunk).reshape(chunk.stop - chunk.start, -1)
            rows = rows[:, run.start : run.stop]
            rows = rows if block.arrangement is None else block.arrangement.apply(rows)
            yield chunk, left.mT @ (rows.reshape(-1, *shape) @ right)
        return
    for site, uses in inside.items():
        outputs, inputs = (right, left) if turns[site] else (left, right)
        for use in uses:
            for chunk, share in _of_use(use, site, outputs, inputs):
                yield chunk, share.mT if turns[site] else share


def _is_turned(site: Site, block: KroneckerBlock, shape: tuple[int, ...]) -> bool | None:
    """Whether a site reads the transpose of the block's matrix, or `None` if it reads neither."""

    def fits(own: Site) -> bool:
        is_alike = (own.run, own.arrangement()) == (block.run, block.arrangement)
        return is_alike and (*own.view.size[:2], own.inputs) == shape

    size, stride, offset = site.view
    if site.role == "bias":
        return None
    if fits(site):
        return False
    if len(size) != 3:
        return None
    turned = StridedView((size[0], size[2], size[1]), (stride[0], stride[2], stride[1]), offset)
    return True if fits(site._replace(view=turned)) else None


def _of_use(use: Factored, site: Site, outputs: Tensor, inputs: Tensor) -> Shares:
    if site.role == "table":
        rows = inputs[0][use.inputs][:, :, None]
        yield ALL, torch.einsum("ntgk,ntgl->ngkl", rotated(use.cotangents, outputs), rows)
        return
    # The block's inputs are in the storage's order, and the use's in that of its view.
    order = site.in_parameter_order(torch.arange(site.inputs, device=inputs.device)).argsort()
    inputs = inputs[:, order]
    for chunk in use.inputs.chunks(use.workspace):
        sides = rotated(use.cotangents[chunk], outputs), rotated(use.inputs[chunk], inputs)
        yield chunk, torch.einsum("ntgk,ntgl->ngkl", *sides)
