"""Power iteration on a block of vectors, each deflated by those before it.

Momentum follows Xu et al. (2018), and the mini-batch mode Shamir (2015).
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from camber.linalg.algorithms.convergence import Goal, may_hide_outlier, ranked
from camber.linalg.algorithms.products import Products, host
from camber.linalg.layout import Array

# Guards are vectors beyond the k wanted ones. They separate λ from −λ, and show where the unwanted
# eigenvalues begin.
_GUARDS = 2
_STEPS_BELOW_ROUNDING = 30
_SCALARS = ("scale", "far_end", "rate", "best", "batches")


class Power:
    """The search for k eigenpairs, with the interface of `Lanczos`.

    Attributes:
        scale: The largest |λ| seen, which estimates ‖A‖ from below.
        far_end: The lowest score seen, which estimates the unwanted end of the spectrum.
        rate: The step size of the mini-batch mode.
    """

    def __init__(
        self,
        products: Products,
        k: int,
        sides: tuple[int, ...],
        goal: Goal,
        momentum: float,
        minibatch: bool,
    ) -> None:
        self.products, self.k, self.sides, self.goal = products, k, sides, goal
        self.momentum, self.minibatch = momentum, minibatch
        self.width = min(k + _GUARDS, products.size)
        products.require_room(7 * self.width, 'Lower k, or use method="lanczos".')
        self.scale, self.rate, self.batches = 0.0, 0.6, 0
        self.far_end, self.best = math.inf, -math.inf
        self.complete = False
        self.begin(None)

    def begin(self, start: Array | None) -> None:
        """Start from random rows, or from given ones with enough noise to reveal what they lack."""
        xp, size = self.products.xp, self.products.size
        rows = xp.stack([self.products.normal(i) for i in range(self.width)]) / math.sqrt(size)
        if start is not None:
            count = min(start.shape[0], self.k)
            rows = xp.concat([start[:count] + 0.1 * rows[:count], rows[count:]])
        self.rows = xp.linalg.qr(rows.T)[0].T
        self.previous = xp.zeros_like(self.rows)

    @property
    def floor(self) -> float:
        """The rounding error of a computed residual."""
        rounding = self.products.rounding
        return min(4 * rounding, max(rounding, self.goal.tol)) * self.scale

    def run(self) -> Iterator[None]:
        """Iterate, and yield at each point from which `state` could resume the run."""
        products, settled = self.products, False
        while True:
            images = self._rayleigh_ritz()
            extra = _STEPS_BELOW_ROUNDING * self.width
            unmet = self.goal.unmet(self.values[: self.k], self.residuals, self.floor, extra)
            converged = not (unmet.any() or self._in_cluster())
            # One converged step proves little: a lone outlier may appear only in the next.
            self.complete = converged and (settled or self.width == products.size)
            settled = converged
            spent = products.count + self.width * (2 if self.minibatch else 1)
            if self.complete or spent > self.goal.max_matvecs:
                return
            anchor = self.rows
            self._advance(images, 1.0)
            if self.minibatch and not settled:
                self._epoch(anchor, images)
            if not settled:
                yield

    def _in_cluster(self) -> bool:
        starts = (self.products.normal(i) for i in range(self.width))
        overlaps = np.sqrt(np.mean([host(self.rows[: self.k] @ x) ** 2 for x in starts], axis=0))
        goals = self.goal.residuals(self.values[: self.k], self.floor)
        return bool(may_hide_outlier(overlaps, self.residuals, goals, self.floor).any())

    def _rayleigh_ritz(self) -> Array:
        """Turn the rows into Ritz vectors, best first, and return their products."""
        products, k = self.products, self.k
        images = products(self.rows)
        projection = host(images @ self.rows.T)
        self.values, scores, coordinates = ranked((projection + projection.T) / 2, self.sides)
        turn = products.array(coordinates.T)
        self.rows, self.previous, images = turn @ self.rows, turn @ self.previous, turn @ images
        errors = images[:k] - products.array(self.values[:k, None]) * self.rows[:k]
        self.residuals = np.array(list(map(products.space.norm, errors)))
        self.scale = max(self.scale, float(np.abs(self.values).max()))
        # If the last guard mixes both ends of the unwanted eigenvalues, its residual is about half
        # their distance.
        spread = products.space.norm(images[-1] - float(self.values[-1]) * self.rows[-1])
        mixed = spread > scores[-1] - self.far_end
        self.far_end = min(self.far_end, float(scores[-1]) - (spread if mixed else 0.0))
        if scores[:k].sum() < self.best - self.floor:  # the batches were too noisy for this rate
            self.rate /= 2
        self.best = float(scores[:k].sum())
        return images

    def _advance(self, images: Array, rate: float) -> None:
        """One step with A − c·I, for c among the unwanted eigenvalues, so the wanted dominate."""
        products, last = self.products, float(self.values[-1])
        # c is a little past their middle, so that the guards converge to those next to the wanted.
        centre = 0.0 if len(self.sides) == 2 else 0.4 * last + 0.6 * self.sides[0] * self.far_end
        unit = self.scale or 1.0
        drag = self.momentum * ((last - centre) / unit) ** 2 / 4
        rows = (images - centre * self.rows) / unit - drag * self.previous
        if rate < 1:
            resting = (1 - rate) * (self.values[:, None] - centre) / unit
            rows = rate * rows + products.array(resting) * self.rows
        orthonormal, triangle = products.xp.linalg.qr(rows.T)
        if self.momentum:
            self.previous = products.array(np.linalg.pinv(host(triangle).T, 1e-4)) @ self.rows
        self.rows = orthonormal.T

    def _epoch(self, anchor: Array, anchor_images: Array) -> None:
        """One step per batch, with variance reduction.

        `anchor_images` are the exact products of the rows `anchor`. A batch multiplies only the
        part of each row that is orthogonal to them.
        """
        for seen, batch in enumerate(self.products.operator._minibatches(), 1):
            self.batches = max(self.batches, seen)  # their noise adds up like a random walk
            overlap = self.rows @ anchor.T
            news = self.products.uncounted(batch, self.rows - overlap @ anchor)
            self._advance(overlap @ anchor_images + news, self.rate / math.sqrt(self.batches))
        self.products.add(self.width)

    def result(self) -> tuple[np.ndarray, Array, np.ndarray]:
        """The values, the (k, P) vectors and the residuals."""
        return self.values[: self.k], self.rows[: self.k], self.residuals

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_SCALARS, "rows", "previous")}

    def restore(self, state: dict[str, Any]) -> None:
        for name in _SCALARS:
            setattr(self, name, state[name])
        self.rows, self.previous = map(self.products.array, (state["rows"], state["previous"]))
