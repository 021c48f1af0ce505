"""Thick-restart Lanczos (Wu and Simon 2000) that also finds repeated eigenvalues.

The orthonormal basis V has two parts: the rows that have been multiplied by A, and a *frontier* of
rows that have not. With H = VAVᵀ, the products of the first part are H[:, :multiplied]ᵀ V, so the
Ritz pairs (the approximate eigenpairs within V) and their residuals cost no further product. The
frontier is one vector, as in plain Lanczos, until the search for missing eigenvalues adds another.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from camber.base.errors import CamberError
from camber.linalg.algorithms.basis import Basis
from camber.linalg.algorithms.completeness import find_beyond
from camber.linalg.algorithms.convergence import Goal, may_hide_outlier, ranked
from camber.linalg.algorithms.products import Products
from camber.linalg.layout import Array

_ASYMMETRY_REFUSED = 0.05
_STEPS_BELOW_ROUNDING = 30
_CYCLES_BEFORE_GROWTH, _GROWTH = 3, 4


class Ritz(NamedTuple):
    """Ritz pairs, the most wanted first. `ranked` defines the scores."""

    values: np.ndarray
    scores: np.ndarray
    coordinates: np.ndarray  # (multiplied, multiplied), a pair in each column
    couplings: np.ndarray  # (frontier, multiplied), each residual in the frontier's coordinates
    residuals: np.ndarray


class Lanczos:
    """The search for k eigenpairs at the upper end (side 1), the lower end (−1) or both.

    Args:
        capacity: The vectors that the basis holds at first.
        largest_capacity: What it may grow to if convergence is slow.

    Attributes:
        scale: The largest product seen, which estimates ‖A‖ from below.
        noise: The largest asymmetry seen, ⟨u, Av⟩ − ⟨Au, v⟩. It measures the products' error.
        complete: Whether the search has ended, with no eigenvalue known to be missing.
    """

    def __init__(
        self,
        products: Products,
        k: int,
        sides: tuple[int, ...],
        goal: Goal,
        capacity: int,
        largest_capacity: int,
        search: bool,
    ) -> None:
        self.products, self.k, self.sides, self.goal = products, k, sides, goal
        self.basis, self.search = Basis(products, capacity), search
        self.largest_capacity = largest_capacity
        self.projection = np.zeros((capacity, capacity))
        self.multiplied = self.draws = 0
        self.scale = self.noise = 0.0
        self.warm = self.complete = False

    def begin(self, start: Array) -> None:
        """Start from the sum of some rows, whose Krylov space soon holds each of them."""
        weights = self.products.array(np.random.default_rng(0).uniform(1, 2, start.shape[0]))
        self.basis.extend(weights @ start)
        self.warm = True

    def run(self) -> Iterator[None]:
        """Iterate, and yield at each point from which `state` could resume the run."""
        max_matvecs = self.goal.max_matvecs
        products, basis, settled = self.products, self.basis, False
        while self.multiplied < products.size:
            ritz = self._ritz()
            pending = self._pending(ritz)
            pending = self._in_cluster(ritz) if pending is None else pending
            direction = None if pending is None else ritz.couplings[:, pending]
            # If the basis can hold the whole space, completing it is cheaper than a search.
            if pending is not None or self.multiplied < self.k or basis.capacity == products.size:
                settled = False
            elif self.search and (plan := self._deflation(ritz))[1]:
                found = self._search(ritz, *plan, max_matvecs)
                if found is True:
                    break
                if found is False or not self._make_room(2):
                    return
                direction, settled = basis.extend(found)[self.multiplied :], False
            elif settled or self.multiplied == basis.count:
                break
            else:
                settled = True  # one step more, as a lone outlier may appear only in that
            if products.count >= max_matvecs or not self._make_room(1):
                return
            self._step(direction)
            if not settled:
                yield
        self.complete = True

    def _search(
        self, ritz: Ritz, kept: list[int], limits: dict[int, float], max_matvecs: int
    ) -> Array | bool:
        self._restart(ritz, kept)
        self.draws += 1
        start = self.products.normal(self.draws)
        threshold = ritz.scores[self.k - 1] + self._margin(ritz)
        return find_beyond(self.basis, len(kept), start, float(threshold), limits, max_matvecs)

    @property
    def floor(self) -> float:
        """The rounding error of a product with a unit vector."""
        return max(self.noise, self.products.rounding * self.scale)

    def _margin(self, ritz: Ritz) -> float:
        """How far beyond the last wanted eigenvalue another must be, to count as missing."""
        return float(self.goal.residuals(ritz.values[self.k - 1], self.floor))

    def _ritz(self) -> Ritz:
        done, count = self.multiplied, self.basis.count
        values, scores, coordinates = ranked(self.projection[:done, :done], self.sides)
        self.scale = max(self.scale, float(np.abs(values).max(initial=0)))
        couplings = self.projection[done:count, :done] @ coordinates
        return Ritz(values, scores, coordinates, couplings, np.linalg.norm(couplings, axis=0))

    def _pending(self, ritz: Ritz) -> int | None:
        """The first of the wanted pairs that has not converged."""
        k = self.k
        watched = list(range(min(k, self.multiplied)))
        if len(self.sides) == 2 and self.multiplied > k:
            # The next pair at either end may still overtake the last wanted one.
            rivals = (k + int(np.argmax(side * ritz.values[k:])) for side in self.sides)
            watched += [
                i for i in rivals if ritz.scores[i] + ritz.residuals[i] > ritz.scores[k - 1]
            ]
        unmet = self.goal.unmet(
            ritz.values[watched], ritz.residuals[watched], self.floor, _STEPS_BELOW_ROUNDING + 2 * k
        )
        return watched[int(np.argmax(unmet))] if unmet.any() else None

    def _in_cluster(self, ritz: Ritz) -> int | None:
        """A converged pair that needs more work all the same: see `may_hide_outlier`."""
        products, wanted = self.products, min(self.k, self.multiplied)
        if self.warm or not wanted or not self.scale:
            return None
        goals = self.goal.residuals(ritz.values[:wanted], self.floor)
        # After so many steps, an eigenvalue three goals further out has appeared in any spectrum.
        enough = math.log(100 * products.size**0.5) / (2 * math.sqrt(3 * goals.min() / self.scale))
        if products.count >= enough:
            return None
        coordinates = self.basis.coefficients(products.normal(1), self.multiplied)
        overlaps = np.abs(coordinates @ ritz.coordinates[:, :wanted])
        hiding = may_hide_outlier(overlaps, ritz.residuals[:wanted], goals, self.floor)
        return int(np.argmax(hiding)) if hiding.any() else None

    def _step(self, direction: np.ndarray | None) -> None:
        """Multiply one vector of the frontier: the given combination, or else the first."""
        basis, H, j = self.basis, self.projection, self.multiplied
        while basis.count == j:  # the space so far is invariant
            self.draws += 1
            basis.extend(self.products.normal(self.draws))
        count = basis.count
        if direction is not None and count - j > 1:
            turn = np.linalg.qr(direction[:, None], mode="complete")[0].T
            basis.rotate(turn, first=j)
            H[j:count, :j] = turn @ H[j:count, :j]
        vector, known = basis[j], H[j, :j].copy()
        product = self.products(vector)
        # With the known terms taken off first, one pass of Gram-Schmidt is nearly always enough.
        first = int(np.argmax(np.append(known, 1) != 0))
        known = np.append(known, self.products.space.dot(vector, product))
        rest = basis.subtract(product, known[first:], first)
        column = basis.extend(rest, 0.1 * self.products.rounding * math.hypot(*known))
        self.noise = max(self.noise, math.hypot(*column[:j]))
        column[j] += known[j]
        self.scale = max(self.scale, math.hypot(*known[:j], *column[j:]))
        if self.noise > _ASYMMETRY_REFUSED * self.scale:
            raise CamberError(
                f"The products of {self.products.operator!r} do not come from one symmetric "
                "matrix. Check that its function is linear, symmetric and free of random draws."
            )
        H[:j, j] = known[:j]
        H[j : len(column), j] = column[j:]
        self.multiplied += 1

    def _make_room(self, rows: int) -> bool:
        """Grow or restart the basis if it cannot take more rows. False if that does not help."""
        basis = self.basis
        frontier = max(basis.count - self.multiplied, 1)
        if min(self.multiplied + frontier + rows, self.products.size) <= basis.capacity:
            return True
        # Restarts slow down the search in a dense part of the spectrum, as near zero in a GGN.
        is_slow = self.products.count >= _CYCLES_BEFORE_GROWTH * basis.capacity
        if is_slow and basis.capacity < self.largest_capacity:
            self._grow(min(_GROWTH * basis.capacity, self.largest_capacity))
            return self._make_room(rows)
        spare = basis.capacity - frontier - rows - self.k
        if spare < 0:
            return False
        self._restart(self._ritz(), list(range(self.k + spare // 2)))
        return True

    def _grow(self, capacity: int) -> None:
        added = capacity - self.basis.capacity
        self.products.require_room(self.products.held_vectors + added, "Pass a basis_size.")
        self.basis.grow(capacity)
        self.projection = np.pad(self.projection, (0, added))

    def _restart(self, ritz: Ritz, kept: list[int]) -> None:
        """Keep some Ritz vectors, and the frontier."""
        done, frontier, size = self.multiplied, ritz.couplings.shape[0], len(kept)
        turn = np.zeros((size + frontier, done + frontier))
        turn[:size, :done], turn[size:, done:] = ritz.coordinates[:, kept].T, np.eye(frontier)
        self.basis.rotate(turn)
        self.projection[:] = 0
        self.projection[:size, :size] = np.diag(ritz.values[kept])
        self.projection[size : size + frontier, :size] = ritz.couplings[:, kept]
        self.multiplied = size

    def _deflation(self, ritz: Ritz) -> tuple[list[int], dict[int, float]]:
        """Plan the search for missing eigenvalues: which pairs to project out, and where to look.

        A random starting vector meets every eigenspace. So only a further copy of a value μ that
        was found can be missing, and it matters only if μ is beyond the last wanted value. After
        a user's `start`, any eigenvalue may be missing.

        The wanted pairs are always projected out. Projecting out an unwanted pair (θ, residual ρ)
        too widens the gap below μ and so shortens the search, but may lower the copy by
        ρ² / (μ − θ).

        Returns:
            The indices of those pairs, and for each side the least score of a missing eigenvalue.
        """
        k, last, margin = self.k, ritz.scores[self.k - 1], self._margin(ritz)
        kept, limits = list(range(k)), {}
        for side in self.sides:
            values = side * ritz.values
            copies = (values - ritz.residuals)[:k][values[:k] > last + 2 * margin]
            if not (self.warm or copies.size):
                continue
            target = limit = last + 2 * margin if self.warm else copies.min()
            others = [i for i in range(k, len(values)) if values[i] == ritz.scores[i]]
            for i, following in pairwise(others):
                loss = ritz.residuals[i] ** 2 / (target - values[i]) if target > values[i] else 0
                if limit - loss < last + margin or loss > values[i] - values[following]:
                    break
                limit -= loss
                kept.append(i)
            limits[side] = float(limit)
        return sorted(set(kept)), limits

    def result(self) -> tuple[np.ndarray, Array, np.ndarray]:
        """The values, the (k, P) vectors and the residuals."""
        ritz, k = self._ritz(), self.k
        vectors = self.basis.combine(ritz.coordinates[:, :k].T)
        return ritz.values[:k], vectors, np.maximum(ritz.residuals[:k], self.floor)

    def state(self) -> dict[str, Any]:
        scalars = {name: getattr(self, name) for name in _SCALARS}
        return {**scalars, "H": self.projection, "rows": self.basis.rows(0, self.basis.count)}

    def restore(self, state: dict[str, Any]) -> None:
        for name in _SCALARS:
            setattr(self, name, state[name])
        if len(state["H"]) > self.basis.capacity:
            self._grow(len(state["H"]))
        self.projection = np.pad(state["H"], (0, self.basis.capacity - len(state["H"])))
        for row in state["rows"]:
            self.basis.append(self.products.array(row))


_SCALARS = ("multiplied", "draws", "scale", "noise", "warm")
