"""Which entries of a parameter a traced value holds, and how a use reads them as matrices."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax

from camber.jax.tracing.graph import Op
from camber.jax.trees import is_real
from camber.linalg.kronecker.block import Arrangement, Run

Axes = tuple[tuple[int, int], ...]  # The size and the stride of each axis.

COPIES = ("convert_element_type", "copy", "device_put", "name", "reshard", "sharding_constraint")


def size_of(axes: Axes) -> int:
    return math.prod(size for size, _ in axes)


def merged(axes: Iterable[tuple[int, int]]) -> Axes:
    """The same entries in the same order, on as few axes as possible."""
    result: list[tuple[int, int]] = []
    for size, stride in axes:
        if result and result[-1][1] == size * stride and size > 1:
            result[-1] = result[-1][0] * size, stride
        elif size > 1:
            result.append((size, stride))
    return tuple(result)


class View(NamedTuple):
    """A strided view of the parameter with the number `leaf`. A broadcast axis has stride 0.

    Attributes:
        loops: The `scan`s that the value lies in, from the outside. The stride is that by which
            each step moves on in a stack of weights, or 0 if all steps share them.
    """

    leaf: int
    offset: int
    axes: Axes
    loops: Axes = ()

    @classmethod
    def whole(cls, leaf: int, shape: Sequence[int]) -> "View":
        return cls(leaf, 0, tuple((n, math.prod(shape[a + 1 :])) for a, n in enumerate(shape)))

    @property
    def is_broadcast(self) -> bool:
        return any(size > 1 and not stride for size, stride in self.axes)

    def by_stride(self, axes: Iterable[int]) -> list[int]:
        """Some of the axes, in the order in which the parameter has them."""
        return sorted(axes, key=lambda axis: -self.axes[axis][1])

    def after(self, op: Op, types: Sequence[Any]) -> "list[View] | None":
        """The results of an operation on this value alone, or `None` if they are no views."""
        name, params = op.name, op.params
        if len(op.inputs) != 1 or not op.outputs or not is_real(types[op.outputs[0]]):
            return None
        shape = types[op.outputs[0]].shape
        if name in COPIES:
            return [self]
        if name == "transpose":
            return [self._replace(axes=tuple(self.axes[a] for a in params["permutation"]))]
        if name == "broadcast_in_dim":
            own = dict(zip(params["broadcast_dimensions"], self.axes, strict=True))
            strides = {axis: stride for axis, (size, stride) in own.items() if size > 1}
            return [self._replace(axes=tuple((n, strides.get(a, 0)) for a, n in enumerate(shape)))]
        if name == "slice" and set(params["strides"] or (1,)) == {1}:
            return [self._part(dict(enumerate(params["start_indices"])), shape)]
        if name == "split":
            starts = zip(accumulate(params["sizes"], initial=0), op.outputs, strict=False)
            return [self._part({params["axis"]: at}, types[i].shape) for at, i in starts]
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            reshaped = self._reshaped(shape)
            return None if reshaped is None else [reshaped]
        return None

    def _part(self, starts: dict[int, int], shape: Sequence[int]) -> "View":
        offset = self.offset + sum(int(at) * self.axes[axis][1] for axis, at in starts.items())
        axes = tuple((size, stride) for size, (_, stride) in zip(shape, self.axes, strict=True))
        return self._replace(offset=offset, axes=axes)

    def _reshaped(self, shape: Sequence[int]) -> "View | None":
        remaining, axes = list(merged(self.axes)), []
        for size in shape:
            if size == 1:
                axes.append((1, 0))
                continue
            if not size or not remaining or remaining[0][0] % size:
                return None
            length, stride = remaining.pop(0)
            axes.append((size, stride * length // size))
            if length > size:
                remaining.insert(0, (length // size, stride))
        return self._replace(axes=tuple(axes))

    def in_loop(self, length: int, *, is_stacked: bool) -> "View":
        """The value inside a `scan` that runs along its first axis, or else reads it whole."""
        stride = self.axes[0][1] if is_stacked and length > 1 else 0
        return self._replace(axes=self.axes[is_stacked:], loops=(*self.loops, (length, stride)))


class Site(NamedTuple):
    """A slice of a parameter that is read as G matrices, each from I inputs to O outputs.

    Attributes:
        name: The parameter's number or, outside of compiled code, its name.
        view: The axes of G, those of O and those of I.
        role: `"map"`, `"table"`, `"bias"`, or `"plain"` for entries without structure.
        weight: For a bias, the site of the linear map whose cotangents it shares. Else empty.
    """

    name: Any
    offset: int
    view: tuple[Axes, Axes, Axes]
    role: str
    weight: Any = ()

    @classmethod
    def plain(cls, run: Run) -> "Site":
        return cls(run.name, run.start, ((), merged([(run.length, 1)]), ()), "plain")

    @property
    def shape(self) -> tuple[int, ...]:
        """(G, O, I)."""
        return tuple(map(size_of, self.view))

    @property
    def run(self) -> Run:
        return Run(self.name, self.offset, self.offset + math.prod(self.shape))

    @property
    def _stored(self) -> list[tuple[int, int]]:
        return sorted(sum(self.view, ()), key=lambda axis: -axis[1])

    @property
    def is_slice(self) -> bool:
        """Whether it holds each entry between its first and its last, once."""
        return merged(self._stored) == merged([(self.run.length, 1)])

    def arrangement(self) -> Arrangement | None:
        stored = self._stored
        order = tuple(map(stored.index, sum(self.view, ())))
        if list(order) == sorted(order):
            return None
        return Arrangement(tuple(size for size, _ in stored), order)

    def to_matrices(self, flat: jax.Array) -> jax.Array:
        """(…, run length) as (…, G, O, I)."""
        arranged = own.apply(flat) if (own := self.arrangement()) else flat
        return arranged.reshape(*flat.shape[:-1], *self.shape)

    def to_flat(self, matrices: jax.Array) -> jax.Array:
        """(…, G, O, I) as (…, run length)."""
        stored = own.undo(matrices) if (own := self.arrangement()) else matrices
        return stored.reshape(*matrices.shape[:-3], self.run.length)
