"""The search for eigenvalues that Lanczos has missed, such as further copies of one."""

import math

from camber.linalg.algorithms.basis import Basis
from camber.linalg.layout import Array

# A missing eigenvector escapes only if a random vector has less than this fraction of the usual
# component along it, which happens with probability 0.8 times this.
_ESCAPE = 2e-3


class _Polynomials:
    """The Lanczos polynomials pⱼ at one point."""

    def __init__(self, point: float) -> None:
        self.point, self.previous, self.value, self.squares = point, 0.0, 1.0, 1.0

    def following(self, alpha: float, old_beta: float) -> float:
        """The next value, times the next β."""
        return (self.point - alpha) * self.value - old_beta * self.previous

    def push(self, value: float) -> None:
        self.previous, self.value = self.value, value
        self.squares += value**2


def find_beyond(
    basis: Basis,
    known: int,
    start: Array,
    threshold: float,
    limits: dict[int, float],
    max_matvecs: int,
) -> Array | bool:
    """Look for large eigenvalues of side · A outside the first `known` rows of a basis.

    Lanczos from `start` gives the polynomials pⱼ that are orthonormal under its spectral measure.
    Beyond a point t that no Ritz value has reached, that measure is at most 1 / Σ pⱼ(t)² (the
    Chebyshev-Markov-Stieltjes inequality). Once this is far below the 1 / P that a random vector
    gives to any eigenvector, none is there. When a Ritz value does pass t, the signs of the pⱼ(t)
    show it, and Σ pⱼ(t) qⱼ has its Rayleigh quotient beyond t. Neither needs the Lanczos vectors
    qⱼ to be kept.

    Returns:
        A vector whose Rayleigh quotient passes the threshold; or True if nothing is beyond a
        side's limit, which is no less than the threshold; or False if the products ran out.
    """
    products, xp = basis.products, basis.xp
    current = basis.project_out(basis.project_out(start, known), known)
    current = current / products.space.norm(current)
    previous, beta = xp.zeros_like(current), 0.0
    enough = (products.size - known) / _ESCAPE**2
    sides = {s: (_Polynomials(s * threshold), _Polynomials(s * t)) for s, t in limits.items()}
    witnesses = dict.fromkeys(sides, current)
    while sides and products.count < max_matvecs:
        following = products(current) - beta * previous
        alpha = products.space.dot(current, following)
        following = basis.project_out(following - alpha * current, known)
        old_beta, beta = beta, products.space.norm(following)
        previous, current = current, following / beta if beta else following
        for side, (near, far) in list(sides.items()):
            at_threshold, at_limit = near.following(alpha, old_beta), far.following(alpha, old_beta)
            if side * at_threshold * near.value < 0:
                return witnesses[side]
            if abs(at_limit) >= beta * math.sqrt(max(enough - far.squares, 0)):
                del sides[side]
            else:
                near.push(at_threshold / beta)
                far.push(at_limit / beta)
                witnesses[side] = witnesses[side] + near.value * current
    return not sides
