"""The preconditioned queries (C + δ)⁻¹ ∇m, in groups that fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from camber.base.float32 import at_full_precision
from camber.influence.inverse import Inverse, Stacks
from camber.influence.source import Source
from camber.linalg.arrays import device, itemsize
from camber.linalg.layout import Array


@dataclass(frozen=True)
class LowRank:
    """Q matrices left · rightᵀ, from (Q, O, r) and (Q, I, r) factors.

    A parameter's first axis is O, and its others together are I.
    """

    left: Array
    right: Array

    @staticmethod
    def saves_memory(shape: tuple[int, ...], rank: int | None) -> bool:
        return rank is not None and len(shape) > 1 and rank < min(shape[0], math.prod(shape[1:]))

    @staticmethod
    @at_full_precision
    def nearest(stack: Array, rank: int) -> "LowRank":
        """The truncated SVD of each of (Q, O, …), from the Gram matrix of its smaller side."""
        xp = array_namespace(stack)
        matrices = xp.reshape(stack, (*stack.shape[:2], -1))
        is_tall = matrices.shape[1] > matrices.shape[2]
        wide = matrices.mT if is_tall else matrices
        size = xp.max(xp.abs(wide), axis=(1, 2), keepdims=True)
        unit = wide / xp.where(size > 0, size, xp.ones_like(size))  # Its square cannot underflow.
        vectors = xp.linalg.eigh(unit @ unit.mT)[1]
        basis = xp.asarray(vectors[..., -rank:], device=device(vectors), copy=True)
        other = wide.mT @ basis
        return LowRank(other, basis) if is_tall else LowRank(basis, other)


@dataclass(frozen=True)
class Directions:
    """Q vectors in parameter space.

    Attributes:
        parts: By parameter name, a (Q, …) array or a `LowRank`.
    """

    count: int
    parts: dict[str, Any]


class Queries:
    """Iterating gives the preconditioned queries, in the order in which they are computed."""

    def __init__(self, source: Source, inverse: Inverse, memory: int, rank: int | None) -> None:
        self._source, self._inverse, self._memory, self._rank = source, inverse, memory, rank
        self._places: list[tuple[np.ndarray, np.ndarray]] = []

    def __iter__(self) -> Iterator[Directions]:
        """A group takes half of the memory, and leaves the rest to the training data's graphs."""
        shapes, entry = self._source.layout.shapes, itemsize(self._source.like.dtype)
        room, dense = self._memory // 2, self._source.layout.size * entry
        kept = entry * sum(
            (self._rank or 0) * (shape[0] + math.prod(shape[1:]))
            if LowRank.saves_memory(shape, self._rank)
            else math.prod(shape)
            for shape in shapes.values()
        )
        # Whole gradients that are yet to be truncated share the room with the group so far.
        most = max((room if self._rank is None else room // 4) // dense, 1)
        fitting = most if self._rank is None else max(3 * room // 4 // kept, most)
        # The ranks of a sharded model hold parts of different sizes, and must form the same groups.
        most, fitting = map(min, zip(*self._source.together(lambda: (most, fitting)), strict=True))
        pieces: list[dict[str, Any]] = []
        count = 0
        for own in self.stacks(most):
            pieces += own
            count += len(self._places[-1][0])
            del own
            if count + most > fitting:
                yield Directions(count, _joined(pieces))
                count = 0
        if count:
            yield Directions(count, _joined(pieces))

    def stacks(self, most: int) -> Iterator[list[dict[str, Any]]]:
        """About `most` preconditioned queries at a time, in pieces."""
        width = self._inverse.width(self._memory)
        for ranks, positions, gradients in self._source.gradients(most):
            self._places.append((ranks, positions))
            pieces = [
                self._truncated(self._inverse({n: x[i : i + width] for n, x in gradients.items()}))
                for i in range(0, len(positions), width)
            ]
            gradients.clear()
            yield pieces
            pieces.clear()

    def _truncated(self, stacks: Stacks) -> dict[str, Any]:
        rank = self._rank or 0
        return {
            name: LowRank.nearest(x, rank) if LowRank.saves_memory(x.shape[1:], self._rank) else x
            for name, x in stacks.items()
        }

    def in_order(self, rows: list[Array]) -> Array:
        """Joins the results of all groups, with a row for each query in the order of its data."""
        starts = np.array(self._source.together(lambda: self._source.totals.start))
        ranks, positions = map(np.concatenate, zip(*self._places, strict=True))
        return take(array_namespace(*rows).concat(rows), np.argsort(starts[ranks] + positions), 0)


def take(array: Array, indices: np.ndarray, axis: int) -> Array:
    """`xp.take` for indices on the host. It copies nothing if they are all in order."""
    if np.array_equal(indices, np.arange(array.shape[axis])):
        return array
    return array[(slice(None),) * axis + (indices,)]


def _joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    """Empties the pieces as it goes, so that only one parameter is ever held twice."""

    def join(arrays: list[Any]) -> Any:
        if isinstance(arrays[0], LowRank):
            return LowRank(join([x.left for x in arrays]), join([x.right for x in arrays]))
        return arrays[0] if len(arrays) == 1 else array_namespace(*arrays).concat(arrays)

    parts = {name: join([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
    pieces.clear()
    return parts
