"""Orthonormal vectors in one buffer."""

import math
import sys
from collections.abc import Callable
from functools import cache

import numpy as np
from array_api_compat import is_jax_namespace

from camber.linalg.algorithms.products import Products, host
from camber.linalg.layout import Array

_ROTATED_COLUMNS = 2**14  # so many columns of the buffer stay in the processor's cache
_MOST_PIECES = 256  # thousands of small products would be slow on a GPU


class Basis:
    """Up to `capacity` orthonormal rows of length P. Adding one copies no other.

    JAX compiles each operation for its shapes, so there the whole buffer takes part in every
    operation, and the small coefficient arrays are padded with zeros.
    """

    def __init__(self, products: Products, capacity: int) -> None:
        self.products, self.xp = products, products.xp
        self.capacity, self.count = capacity, 0
        self._padded = is_jax_namespace(self.xp)
        self._rows = self._allocate(capacity)

    def _allocate(self, rows: int) -> Array:
        products, allocate = self.products, self.xp.zeros if self._padded else self.xp.empty
        return allocate((rows, products.space.length), dtype=products.dtype, device=products.device)

    def grow(self, capacity: int) -> None:
        """Move the rows into a larger buffer."""
        old, self._rows, self.capacity = self._rows, self._allocate(capacity), capacity
        if self._padded:
            self._rows = self._rows.at[: old.shape[0]].set(old)
        else:
            self._rows[: self.count] = old[: self.count]

    def __getitem__(self, index: int) -> Array:
        return _jax_access()[0](self._rows, index) if self._padded else self._rows[index]

    def append(self, vector: Array) -> None:
        """Add a unit vector that is orthogonal to the others."""
        if self._padded:
            self._rows = _jax_access()[1](self._rows, self.count, vector)
        else:
            self._rows[self.count] = vector
        self.count += 1

    def coefficients(self, vectors: Array, count: int | None = None) -> np.ndarray:
        """The inner products of a (P,) vector or (k, P) rows with the first `count` rows."""
        count = self.count if count is None else count
        rows = self._rows if self._padded else self._rows[:count]
        own = rows @ vectors if vectors.ndim == 1 else vectors @ rows.T
        return host(self.products.space.total(own))[..., :count]

    def combine(self, weights: np.ndarray, first: int = 0) -> Array:
        """Σᵢ weights[…, i] · row[first + i]."""
        last = first + weights.shape[-1]
        if not self._padded:
            return self.products.array(weights) @ self._rows[first:last]
        padding = [(0, 0)] * (weights.ndim - 1) + [(first, self.capacity - last)]
        return self.products.array(np.pad(weights, padding)) @ self._rows

    def project_out(self, vectors: Array, count: int | None = None) -> Array:
        """The vectors minus their projection on the first `count` rows."""
        return self.subtract(vectors, self.coefficients(vectors, count))

    def subtract(self, vectors: Array, weights: np.ndarray, first: int = 0) -> Array:
        """The vectors minus `combine(weights, first)`, with one new array instead of two."""
        if not weights.size:
            return vectors
        rest = self.combine(-weights, first)
        rest += vectors
        return rest

    def extend(self, vector: Array, negligible: float = 0.0) -> np.ndarray:
        """Add the part of a vector that is orthogonal to the basis; return all its coordinates.

        Gram-Schmidt is repeated while it cancels (Daniel, Gragg, Kaufman and Stewart 1976).
        Nothing is added if no more than `negligible` is left, or only rounding errors.
        """
        coordinates = np.zeros(self.count)
        for _ in range(3):
            weights = self.coefficients(vector)
            vector = self.subtract(vector, weights)
            coordinates += weights
            length = self.products.space.norm(vector)
            if length <= negligible or self.count == self.products.size:
                break
            if length >= math.hypot(*weights):
                self.append(vector / length)
                return np.append(coordinates, length)
        return coordinates

    def rotate(self, matrix: np.ndarray, first: int = 0) -> None:
        """Replace the rows from `first` on by `matrix` times them. It may have fewer rows."""
        last = first + matrix.shape[0]
        if self._padded:
            whole = np.zeros((self.capacity, self.capacity))
            whole[:first, :first] = np.eye(first)
            whole[first:last, first : self.count] = matrix
            self._rows = self.combine(whole)
        else:
            weights = self.products.array(matrix)
            step = max(_ROTATED_COLUMNS, self._rows.shape[1] // _MOST_PIECES)
            for start in range(0, self._rows.shape[1], step):
                span = slice(start, start + step)
                self._rows[first:last, span] = weights @ self._rows[first : self.count, span]
        self.count = last

    def rows(self, first: int, last: int) -> Array:
        """Some rows as one array, which is valid until the basis changes."""
        return self._rows[first:last]


@cache
def _jax_access() -> tuple[Callable[..., Array], Callable[..., Array]]:
    """Read and write a row, compiled once for all indices. Writing reuses the buffer."""
    jit = sys.modules["jax"].jit
    return (
        jit(lambda rows, index: rows[index]),
        jit(lambda rows, index, vector: rows.at[index].set(vector), donate_argnums=0),
    )
