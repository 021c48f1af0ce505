"""Sites: the parts of a parameter that get Kronecker factors of their own."""

import math
from collections.abc import Collection
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from camber.capture.capture import Gradients
from camber.linalg.kronecker.block import Arrangement, Run
from camber.per_sample.factored import Factored
from camber.per_sample.views import StridedView


class Site(NamedTuple):
    """A slice of a parameter that is read as G matrices, each from I inputs to O outputs.

    Attributes:
        view: Its shape is (G, O, …), where the last axes together have I entries.
        role: `"map"` for a linear map, `"table"` for an embedding, or `"bias"`.
        weight: For a bias, the site of the linear map whose output factor it shares.
    """

    name: str
    view: StridedView
    role: str
    weight: "Site | None" = None

    @property
    def run(self) -> Run:
        return Run(self.name, self.view.offset, self.view.offset + self.view.entries)

    @property
    def inputs(self) -> int:
        return math.prod(self.view.size[2:])

    @property
    def _axes(self) -> list[int]:
        """G, O, and then the inputs' axes in the order that the parameter has them."""
        return [0, 1, *(axis for axis in self.view.storage_order if axis > 1)]

    def arrangement(self) -> Arrangement | None:
        stored = self.view.storage_order
        order = tuple(stored.index(axis) for axis in self._axes)
        if [a for a in self._axes if self.view.size[a] > 1] == [
            a for a in stored if self.view.size[a] > 1
        ]:
            return None
        return Arrangement(tuple(self.view.size[axis] for axis in stored), order)

    def in_parameter_order(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """Reorders the last `axes` axes, each of size I, from the view's order to the storage's."""
        sizes, lead = self.view.size[2:], tensor.ndim - axes
        inner = [lead + i * len(sizes) + axis - 2 for i in range(axes) for axis in self._axes[2:]]
        spread = tensor.reshape(tensor.shape[:lead] + sizes * axes)
        return spread.permute(*range(lead), *inner).reshape(tensor.shape)

    def is_transpose_of(self, other: "Site") -> bool:
        return self._matrix is not None and self._matrix[::-1] == other._matrix

    @property
    def _matrix(self) -> tuple[tuple[int, int], ...] | None:
        if len(self.view.size) != 3 or self.view.size[0] != 1:
            return None
        return tuple(zip(self.view.size[1:], self.view.stride[1:], strict=True))


def _site_of(name: str, use: Factored) -> Site | None:
    """The site of one use of a parameter, or `None` if the use has no Kronecker structure."""
    size, stride, offset = view = use.view
    if use.role is None or not view.is_slice or (use.role == "table" and len(size) != 2):
        return None
    if use.role == "table":
        view = StridedView((1, *size[::-1]), (0, *stride[::-1]), offset)
    elif use.role == "bias":
        view = StridedView((1, view.entries), (0, 1), offset)
    return Site(name, view, use.role)


def find_sites(gradients: Gradients) -> dict[Site, list[Factored]]:
    """The uses at each site, for the parameters whose every use has Kronecker structure."""
    found: dict[Site, list[Factored]] = {}
    for name, gradient in gradients.items():
        own: dict[Any, list[Factored]] = {}
        for use in gradient.uses:
            own.setdefault(_site_of(name, use), []).append(use)
        if None not in own and compatible(own):
            found |= own
    anchors = {site: frozenset(use.anchor for use in uses) for site, uses in found.items()}
    maps = {
        anchors[site]: site for site in found if site.role == "map" and None not in anchors[site]
    }

    def with_weight(site: Site) -> Site:
        weight = maps.get(anchors[site]) if site.role == "bias" else None
        fits = weight is not None and math.prod(weight.view.size[:2]) == site.view.entries
        return site._replace(weight=weight) if fits else site

    return {with_weight(site): uses for site, uses in found.items()}


def compatible(sites: Collection[Site]) -> bool:
    """Whether any two sites of a parameter are disjoint, or the same matrix up to a transpose."""
    for one, other in pairwise(sorted(sites, key=lambda site: site.view.offset)):
        apart = one.run.stop <= other.run.start
        alike = one.view == other.view or (one.run == other.run and one.is_transpose_of(other))
        if not (apart or (alike and "bias" not in (one.role, other.role))):
            return False
    return True
