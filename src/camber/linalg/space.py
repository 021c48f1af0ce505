"""Where the entries of an operator's vectors are: all here, or spread over several processes."""

import math
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from camber.base import storage

Array = Any


class Space:
    """Vectors of P entries that this process holds whole. A sharded model has a subclass.

    Algorithms work on the entries that they hold, and reach the others through these methods.

    Attributes:
        size: P.
        length: The entries that this process holds.
        longest: The most that any process holds.
    """

    is_sharded = False

    def __init__(self, size: int) -> None:
        self.size = self.length = self.longest = size

    def total(self, part: Array) -> Array:
        """The sum over the processes of a small array."""
        return part

    def own(self, read: Callable[[int], np.ndarray]) -> np.ndarray:
        """This process's entries of a vector, of which `read(n)` gives the next n."""
        return read(self.size)

    def publish(self, entries: Array) -> Array:
        """What users get for this process's (length, …) entries."""
        return entries

    def accept(self, given: Any) -> Any:
        """The inverse of `publish`. Anything else is returned as it is."""
        return given

    def write(self, path: str | PathLike[str], content: dict[str, Any]) -> None:
        """Stores a nested dict, in which vectors lie along the last axis of their arrays."""
        storage.write(path, content)

    def read(self, path: str | PathLike[str]) -> Any:
        """What `write` has stored, or `None` if there is no such file."""
        return storage.read(path) if Path(path).exists() else None

    def dot(self, u: Array, v: Array) -> float:
        """⟨u, v⟩ by pairwise summation, which stays accurate over millions of float32 entries."""
        return float(self.total(array_namespace(u).sum(u * v)))

    def norm(self, vector: Array) -> float:
        """The Euclidean norm, also where the squares would overflow or underflow."""
        xp = array_namespace(vector)
        with np.errstate(over="ignore", under="ignore"):
            squared = self.dot(vector, vector)
            if 1e-20 < squared < 1e36:
                return math.sqrt(squared)
            own = xp.max(xp.abs(vector)) if self.length else xp.sum(vector)
            largest = float(self.total(own))
            if largest < 1e4 * float(xp.finfo(vector.dtype).smallest_normal):
                return 0.0
            scaled = vector / largest
            return largest * math.sqrt(self.dot(scaled, scaled))
