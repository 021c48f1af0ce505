"""Two-sided projections Lᵀ G R of each layer's gradient G (Choe et al. 2024).

With a Kronecker curvature, L and R are the factors' leading eigenvectors, so an index gives the
exact scores within their span. A diagonal one has no such directions. L and R are then random
signs, which keep inner products in expectation.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from camber.base.float32 import at_full_precision
from camber.influence.inverse import Inverse, Stacks
from camber.linalg.arrays import convert, to_numpy
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock
from camber.linalg.layout import Array


@dataclass(frozen=True)
class Projection:
    """For each block, a pair of (G, O, k) and (G, I, k') matrices.

    Attributes:
        blocks: Its parts say how the parameters' entries form (G, O, I) matrices. Their factors
            are not used.
    """

    blocks: KroneckerOperator
    sides: list[tuple[Array, Array]]

    @staticmethod
    def of(inverse: Inverse, rank: int) -> "Projection":
        K, generator = inverse.blocks, np.random.default_rng(0)
        parts, sides = [], []
        for part in K.parts:
            if part.kind == "diagonal":
                part = _as_matrix(part, K.layout.shapes[part.run.name], rank)
            ranks = (rank, rank) if part.shape[2] > 1 else (rank**2, 1)
            pair = [
                _random(part, axis, own, generator)
                if inverse.is_diagonal
                else _leading(part, axis, own)
                for axis, own in zip((1, 2), ranks, strict=True)
            ]
            left, right = (convert(side, K.xp, K.dtype, K.device) for side in pair)
            sides.append((left, right))
            groups, rows, columns = part.shape
            ones = [K.xp.ones((groups, n), dtype=K.dtype, device=K.device) for n in (rows, columns)]
            options: Any = {"arrangement": part.arrangement, "bias": part.bias}
            parts.append(KroneckerBlock(part.run, *ones, **options))
        return Projection(KroneckerOperator(K.layout, parts), sides)

    def like(self, like: Array) -> "Projection":
        """The same in the type and on the device of an array."""
        K = self.blocks.like(like)
        pairs = ([convert(side, K.xp, K.dtype, K.device) for side in pair] for pair in self.sides)
        return Projection(K, [(left, right) for left, right in pairs])

    @property
    def widths(self) -> list[int]:
        """How many numbers each block gives."""
        return [left.shape[0] * left.shape[2] * right.shape[2] for left, right in self.sides]

    @at_full_precision
    def __call__(self, stacks: Stacks) -> Array:
        """(Q, …) arrays by name as (Q, D) features."""
        xp, features = self.blocks.xp, []
        for part, (left, right) in zip(self.blocks.parts, self.sides, strict=True):
            rows = (xp.reshape(stacks[r.name], (stacks[r.name].shape[0], -1)) for r in part.runs)
            runs = (x[:, run.start : run.stop] for x, run in zip(rows, part.runs, strict=True))
            projected = left.mT @ (part.to_matrices(*runs) @ right)
            features.append(xp.reshape(projected, (projected.shape[0], -1)))
        return xp.concat(features, axis=1)


def _as_matrix(part: KroneckerBlock, shape: tuple[int, ...], rank: int) -> KroneckerBlock:
    """A long diagonal as the eigenvalues of a matrix, so that both sides stay small."""
    size, xp = part.run.length, part.xp
    if size <= rank:
        return part
    if len(shape) > 1 and size == math.prod(shape):
        rows = shape[0]
    else:
        rows = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    values = xp.reshape(part.output.array, (1, rows, size // rows))
    return KroneckerBlock(part.run, values[:, :, 0], values[:, 0, :]).with_eigenvalues(values)


def _leading(part: KroneckerBlock, axis: int, rank: int) -> np.ndarray:
    """The eigenvectors of one side whose eigenvalues in the block have the largest sums."""
    sums = to_numpy(part.xp.sum(part.xp.abs(part.spectrum()), axis=3 - axis))
    chosen = np.argsort(-sums, axis=1, kind="stable")[:, None, :rank]
    if (basis := part.eigenbases()[axis - 1]) is None:
        return (np.arange(sums.shape[1])[:, None] == chosen).astype(sums.dtype)
    return np.take_along_axis(to_numpy(basis), chosen, axis=2)


def _random(
    part: KroneckerBlock, axis: int, rank: int, generator: np.random.Generator
) -> np.ndarray:
    width = part.shape[axis]
    if width <= rank:
        return np.eye(width)[None]
    return generator.choice([-1.0, 1.0], (1, width, rank)) / math.sqrt(rank)
