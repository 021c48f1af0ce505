"""Conjugate gradients for many independent systems at once (Hestenes and Stiefel 1952)."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError, InvalidArgument
from camber.linalg.algorithms.products import host
from camber.linalg.arrays import convert, device, epsilon
from camber.linalg.layout import Array
from camber.linalg.space import Space

Function = Callable[[Array], Array]


class Systems:
    """Several independent linear systems in one array, with their scalars in NumPy.

    Each row of the array is a system. With `runs`, the sizes of the diagonal blocks of the matrix,
    each block of each row is one.
    """

    def __init__(
        self, like: Array, runs: Sequence[int] | None = None, space: Space | None = None
    ) -> None:
        self._space = space or Space(like.shape[-1])
        self.xp: Any = array_namespace(like)
        self._kind = (self.xp, like.dtype, device(like))
        runs = [like.shape[-1]] if runs is None else runs
        if sum(runs) != like.shape[-1]:
            raise InvalidArgument(f"The runs cover {sum(runs)} entries, not {like.shape[-1]}.")
        self._groups = [(len(list(same)), length) for length, same in groupby(runs)]
        self._single = len(runs) == 1

    def _split(self, array: Array) -> list[Array]:
        """Views of shape (…, runs, length), one for each group of equally long runs."""
        pieces, start = [], 0
        for count, length in self._groups:
            piece = array[..., start : start + count * length]
            pieces.append(self.xp.reshape(piece, (*array.shape[:-1], count, length)))
            start += count * length
        return pieces

    def dots(self, u: Array, v: Array) -> np.ndarray:
        """The inner product within each system, of shape (…, runs)."""
        sums = [self.xp.sum(piece, axis=-1) for piece in self._split(u * v)]
        dots = host(self._space.total(self.xp.concat(sums, axis=-1)))
        if not np.isfinite(dots).all():
            raise CamberError(
                "The linear system holds NaN or infinity. Look for them in the right-hand side, "
                "the matrix and the preconditioner."
            )
        return dots

    def times(self, factors: np.ndarray, array: Array) -> Array:
        """Each system's entries times its own factor."""
        xp, weights = self.xp, convert(factors, *self._kind)
        if self._single:
            return weights * array
        pieces, first = [], 0
        for (count, length), piece in zip(self._groups, self._split(array), strict=True):
            scaled = weights[..., first : first + count, None] * piece
            pieces.append(xp.reshape(scaled, (*array.shape[:-1], count * length)))
            first += count
        return xp.concat(pieces, axis=-1)

    def norms(self, array: Array) -> np.ndarray:
        """The norm of each system's entries, with no overflow or underflow in the squares."""
        sums = self.dots(self.xp.abs(array), self.xp.ones_like(array))
        scaled = self.times(ratio(1.0, sums), array)
        return sums * np.sqrt(self.dots(scaled, scaled))


def ratio(top: Any, bottom: np.ndarray, where: Any = True) -> np.ndarray:
    """top / bottom, and zero where the bottom is zero or `where` is false."""
    return np.divide(top, bottom, out=np.zeros_like(bottom), where=where & (bottom != 0))


def preconditioned(
    systems: Systems, precondition: Function | None, residual: Array
) -> tuple[Array, np.ndarray]:
    """z = M⁻¹r and ⟨r, z⟩."""
    z = residual if precondition is None else precondition(residual)
    squares = systems.dots(residual, z)
    if (squares < 0).any():
        raise InvalidArgument("The preconditioner is not positive definite. Damp it more.")
    return z, squares


def current_tolerance(tol: Any) -> Any:
    """`tol`, or its present value if it is a function."""
    return tol() if callable(tol) else tol


class Iterate(NamedTuple):
    """Where an iteration stopped. `indefinite` marks the systems that met curvature ≤ 0."""

    x: Array
    steps: int
    indefinite: np.ndarray


def conjugate_gradients(
    multiply: Function,
    b: Array,
    *,
    tol: Any,
    max_steps: int,
    atol: float = 0.0,
    runs: Sequence[int] | None = None,
    precondition: Function | None = None,
    space: Space | None = None,
) -> Iterate:
    """Solve A x = b from x = 0, with one product per step for all systems together.

    A system that meets curvature ≤ 0 stops with the iterate before it, or with its first search
    direction if there is none yet (Nocedal and Wright 2006, algorithm 7.1). So ⟨b, x⟩ > 0 always.
    It also stops at a direction whose curvature is lost in rounding, as A is singular there.

    Args:
        multiply: The product with A, on arrays of the shape of `b`.
        b: A (P,) vector, or (k, P) rows.
        tol: A system stops once its residual is within max(tol · ‖b‖, atol). It may be a
            function, as an operator may know its precision only after its first product.
        max_steps: The most products.
        atol: See `tol`.
        runs: The sizes of the diagonal blocks of A, if they are to take their own steps.
        precondition: Applies an approximate inverse, which has the same blocks.
        space: Where the vectors' other entries are, if they are sharded.
    """
    systems = Systems(b, runs, space)
    lengths = systems.norms(b)
    least = ratio(atol, lengths)
    active = (lengths > 0) & (np.maximum(current_tolerance(tol), least) < 1)
    indefinite = np.zeros_like(active)
    x, residual = systems.xp.zeros_like(b), systems.times(ratio(1.0, lengths, active), b)
    direction, squares = preconditioned(systems, precondition, residual)
    # For the direction d and the preconditioner M: ⟨d, M d⟩, and the largest ⟨d, A d⟩ / ⟨d, M d⟩.
    extent, steepest = squares, np.zeros_like(squares)
    steps, noise = 0, 10 * epsilon(systems.xp, b.dtype)
    while active.any() and steps < max_steps:
        product = multiply(direction)
        curvature = systems.dots(direction, product)
        failed = active & (curvature <= 0)
        indefinite, steepest = indefinite | failed, np.maximum(steepest, ratio(curvature, extent))
        active &= curvature > noise * steepest * extent
        step = ratio(squares, curvature, active)
        x = x + systems.times(np.where(failed & (steps == 0), 1.0, step), direction)
        residual = residual - systems.times(step, product)
        previous, (z, squares) = squares, preconditioned(systems, precondition, residual)
        goal = np.maximum(current_tolerance(tol), least)
        active &= (squares if precondition is None else systems.dots(residual, residual)) > goal**2
        kept = ratio(squares, previous, active)
        direction, extent = z + systems.times(kept, direction), squares + kept**2 * extent
        steps += 1
    return Iterate(systems.times(lengths, x), steps, indefinite)
