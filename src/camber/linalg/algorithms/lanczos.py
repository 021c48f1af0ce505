"""Thick-restart Lanczos (Wu and Simon 2000) that also finds repeated eigenvalues.

The basis V has two parts: the rows that have been multiplied, and a frontier that has not. With
H = VAVᵀ, the products of the first part are known exactly as H[:, :multiplied]ᵀ V, so that Ritz
pairs and their residuals cost no product. The frontier is one vector, as in plain Lanczos, until
a missing eigenvector is brought in.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from camber.base.errors import CamberError
from camber.linalg.algorithms.basis import Basis
from camber.linalg.algorithms.completeness import find_beyond
from camber.linalg.algorithms.products import Products, dot
from camber.linalg.layout import Array

_ASYMMETRY_REFUSED = 0.05
_FINEST = 0.1


class Ritz(NamedTuple):
    """Ritz pairs, best first. A score is a value's distance towards a wanted end."""

    values: np.ndarray
    scores: np.ndarray
    coordinates: np.ndarray  # (multiplied, multiplied), a pair in each column
    couplings: np.ndarray  # (frontier, multiplied), each residual in the frontier's coordinates
    residuals: np.ndarray


def ranked(projection: np.ndarray, sides: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The eigenvalues of a small matrix, their scores and their vectors, best first."""
    values, vectors = np.linalg.eigh(projection)
    scores = np.max([side * values for side in sides], axis=0)
    order = np.argsort(-scores, kind="stable")
    return values[order], scores[order], vectors[:, order]


def hides_more(
    overlaps: np.ndarray, residuals: np.ndarray, goal: float, floor: float
) -> np.ndarray:
    """Whether a pair's small residual fails to show that nothing lies beyond it.

    A Gaussian start overlaps one eigenvector by about 1, and a crowd of m near-equal ones by √m.
    Beside a crowd, as of a network's flat directions, an outlier shows √m times more faintly.
    """
    return (overlaps > 4) & (residuals * overlaps > 3 * goal) & (residuals > floor)


class Lanczos:
    """The search for k eigenpairs at the upper end (side 1), the lower end (−1) or both.

    Attributes:
        scale: The largest product seen, which estimates ‖A‖ from below.
        noise: How far the products contradict each other. No residual is known below it.
        complete: Whether the search has ended, with no eigenvalue known to be missing.
    """

    def __init__(
        self,
        products: Products,
        k: int,
        sides: tuple[int, ...],
        tol: float,
        capacity: int,
        search: bool,
    ) -> None:
        self.products, self.k, self.sides, self.tol = products, k, sides, tol
        self.basis, self.search = Basis(products, capacity), search
        self.projection = np.zeros((capacity, capacity))
        self.multiplied = self.draws = 0
        self.scale = self.noise = 0.0
        self.warm = self.complete = False

    def begin(self, start: Array) -> None:
        """Start from the sum of some rows, whose Krylov space soon holds each of them."""
        weights = self.products.array(np.random.default_rng(0).uniform(1, 2, start.shape[0]))
        self.basis.extend(weights @ start)
        self.warm = True

    def run(self, max_matvecs: int) -> Iterator[None]:
        """Iterate. It yields wherever `state` is enough to go on."""
        products, basis, settled = self.products, self.basis, False
        while self.multiplied < products.size:
            ritz = self._ritz()
            pending = self._pending(ritz)
            pending = self._crowded(ritz) if pending is None else pending
            direction = None if pending is None else ritz.couplings[:, pending]
            # Where the basis can hold the whole space, finishing it is the cheapest proof.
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
        start, threshold = self.products.normal(self.draws), ritz.scores[self.k - 1] + self.goal
        return find_beyond(self.basis, len(kept), start, float(threshold), limits, max_matvecs)

    @property
    def floor(self) -> float:
        return max(self.noise, self.products.rounding * self.scale)

    @property
    def goal(self) -> float:
        return max(self.tol * self.scale, self.floor)

    def _ritz(self) -> Ritz:
        done, count = self.multiplied, self.basis.count
        values, scores, coordinates = ranked(self.projection[:done, :done], self.sides)
        self.scale = max(self.scale, float(np.abs(values).max(initial=0)))
        couplings = self.projection[done:count, :done] @ coordinates
        return Ritz(values, scores, coordinates, couplings, np.linalg.norm(couplings, axis=0))

    def _pending(self, ritz: Ritz) -> int | None:
        """The best pair that needs more work."""
        # A neighbour at a distance d hides behind a residual ρ with probability about ρ / d.
        # Small eigenvalues tend to lie closer together, so they are converged further.
        sizes = np.maximum(np.abs(ritz.values), _FINEST * self.scale)
        k, unconverged = self.k, ritz.residuals > np.maximum(self.tol * sizes, self.floor)
        watched = list(range(min(k, self.multiplied)))
        if len(self.sides) == 2 and self.multiplied > k:
            # The next pair at either end may still overtake the last wanted one.
            rivals = (k + int(np.argmax(side * ritz.values[k:])) for side in self.sides)
            watched += [
                i for i in rivals if ritz.scores[i] + ritz.residuals[i] > ritz.scores[k - 1]
            ]
        return next((i for i in watched if unconverged[i]), None)

    def _crowded(self, ritz: Ritz) -> int | None:
        """A converged pair that may yet hide a better one: see `hides_more`."""
        products, wanted = self.products, min(self.k, self.multiplied)
        # After so many steps, a value 3·tol further out has shown itself in any spectrum.
        enough = math.log(100 * products.size**0.5) / (2 * math.sqrt(3 * self.tol))
        if self.warm or not wanted or products.count >= enough:
            return None
        coordinates = self.basis.coefficients(products.normal(1), self.multiplied)
        overlaps = np.abs(coordinates @ ritz.coordinates[:, :wanted])
        hiding = hides_more(overlaps, ritz.residuals[:wanted], self.goal, self.floor)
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
        known = np.append(known, dot(basis.xp, vector, product))
        rest = basis.subtract(product, known[first:], first)
        column = basis.extend(rest, 0.1 * self.products.rounding * self.scale)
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
        """Restart if the basis cannot take more rows. False if even that does not help."""
        basis = self.basis
        frontier = max(basis.count - self.multiplied, 1)
        if min(self.multiplied + frontier + rows, self.products.size) <= basis.capacity:
            return True
        spare = basis.capacity - frontier - rows - self.k
        if spare < 0:
            return False
        self._restart(self._ritz(), list(range(self.k + spare // 2)))
        return True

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
        """Plan the search for missing eigenvalues: the pairs to remove, and each side's limit.

        A random start meets every eigenspace, so what is missing is a copy of a value μ that was
        found, and it matters only if μ beats the last wanted value. After a warm start anything
        may be missing. Removing an unwanted pair (θ, ρ) widens the gap below μ, which shortens
        the search, but may lower the copy by ρ² / (μ − θ).
        """
        k, last = self.k, ritz.scores[self.k - 1]
        kept, limits = list(range(k)), {}
        for side in self.sides:
            values = side * ritz.values
            copies = (values - ritz.residuals)[:k][values[:k] > last + 2 * self.goal]
            if not (self.warm or copies.size):
                continue
            target = limit = last + 2 * self.goal if self.warm else copies.min()
            others = [i for i in range(k, len(values)) if values[i] == ritz.scores[i]]
            for i, following in pairwise(others):
                loss = ritz.residuals[i] ** 2 / (target - values[i]) if target > values[i] else 0
                if limit - loss < last + self.goal or loss > values[i] - values[following]:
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
        self.projection = state["H"]
        for row in state["rows"]:
            self.basis.append(self.products.array(row))


_SCALARS = ("multiplied", "draws", "scale", "noise", "warm")
