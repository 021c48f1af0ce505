"""Sites: the parts of a parameter that get Kronecker factors of their own."""

import math
from collections.abc import Collection
from itertools import combinations
from typing import NamedTuple

from torch import Tensor

from camber.graph.forms import Form, Lookup, Outer, Shift
from camber.graph.place import Place
from camber.linalg.kronecker.block import Arrangement, Run


class Site(NamedTuple):
    """A run of a parameter that is read as matrices (G, O, …I).

    Attributes:
        role: `"map"`, `"table"` (its inputs are one-hot) or `"bias"` (it has none).
        weight: For a bias, the site of the map whose output factor it shares.
    """

    name: str
    place: Place
    role: str
    weight: "Site | None" = None

    @property
    def run(self) -> Run:
        return Run(self.name, self.place.offset, self.place.offset + self.place.entries)

    @property
    def inputs(self) -> int:
        return math.prod(self.place.size[2:])

    @property
    def _axes(self) -> list[int]:
        """G, O, and then the inputs' axes in the order that the parameter has them."""
        return [0, 1, *(axis for axis in self.place.storage_order if axis > 1)]

    def arrangement(self) -> Arrangement | None:
        stored = self.place.storage_order
        order = tuple(stored.index(axis) for axis in self._axes)
        if [a for a in self._axes if self.place.size[a] > 1] == [
            a for a in stored if self.place.size[a] > 1
        ]:
            return None
        return Arrangement(tuple(self.place.size[axis] for axis in stored), order)

    def in_parameter_order(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """Reorders the last `axes` axes, each over I, from the rule's order to the parameter's."""
        sizes, lead = self.place.size[2:], tensor.ndim - axes
        inner = [lead + i * len(sizes) + axis - 2 for i in range(axes) for axis in self._axes[2:]]
        spread = tensor.reshape(tensor.shape[:lead] + sizes * axes)
        return spread.permute(*range(lead), *inner).reshape(tensor.shape)

    def is_transpose_of(self, other: "Site") -> bool:
        return self._matrix is not None and self._matrix[::-1] == other._matrix

    @property
    def _matrix(self) -> tuple[tuple[int, int], ...] | None:
        if len(self.place.size) != 3 or self.place.size[0] != 1:
            return None
        return tuple(zip(self.place.size[1:], self.place.stride[1:], strict=True))


def site_of(name: str, form: Form) -> Site | None:
    """`None` for a use without Kronecker structure."""
    size, stride, offset = form.place
    if not form.place.is_run:
        return None
    if isinstance(form, Outer):
        return Site(name, form.place, "map")
    if isinstance(form, Lookup) and len(size) == 2:
        return Site(name, Place((1, *size[::-1]), (0, *stride[::-1]), offset), "table")
    if isinstance(form, Shift):
        return Site(name, Place((1, form.place.entries), (0, 1), offset), "bias")
    return None


def compatible(sites: Collection[Site]) -> bool:
    """Whether the sites of one parameter are apart, or read the same run as one matrix."""
    for one, other in combinations(sites, 2):
        apart = one.run.stop <= other.run.start or other.run.stop <= one.run.start
        alike = one.place == other.place or (one.run == other.run and one.is_transpose_of(other))
        if not (apart or (alike and "bias" not in (one.role, other.role))):
            return False
    return True
