"""The test for eigenvalues that a Krylov space has missed."""

import math

from camber.linalg.basis import Basis
from camber.linalg.layout import Array
from camber.linalg.products import dot, norm

# A missing eigenvector escapes only if a random vector has less than this fraction of the usual
# component along it, which happens with probability 0.8 times this.
_ESCAPE = 2e-3


def find_beyond(
    basis: Basis, known: int, start: Array, limits: dict[int, float], max_matvecs: int
) -> Array | bool:
    """Look for an eigenvalue λ with side · λ ≥ limit, outside the first `known` rows of a basis.

    Lanczos from `start` gives the polynomials pⱼ that are orthonormal under its spectral measure.
    While all pⱼ(limit) are positive, that measure has at most 1 / Σ pⱼ(limit)² beyond the limit
    (the Chebyshev-Markov-Stieltjes inequality). Once this is far below the 1 / P that a random
    vector gives to any eigenvector, none is there. If a sign changes instead, Σ pⱼ(limit) qⱼ has
    its Rayleigh quotient beyond the limit. Neither needs the Lanczos vectors qⱼ to be kept.

    Returns:
        Such a vector; or True if there is none; or False if the products ran out.
    """
    products, xp = basis.products, basis.xp
    current = basis.project_out(basis.project_out(start, known), known)
    current = current / norm(xp, current)
    previous, beta = xp.zeros_like(current), 0.0
    enough = (products.size - known) / _ESCAPE**2
    sides = {side: (0.0, 1.0, 1.0, current) for side in limits}
    while products.count < max_matvecs:
        following = products(current) - beta * previous
        alpha = dot(xp, current, following)
        following = basis.project_out(following - alpha * current, known)
        old_beta, beta = beta, norm(xp, following)
        previous, current = current, following / beta if beta else following
        for side, (older, old, squares, witness) in list(sides.items()):
            scaled = (side * limits[side] - alpha) * old - old_beta * older
            if side * scaled * old < 0:
                return witness
            if abs(scaled) >= beta * math.sqrt(enough - squares):
                del sides[side]
            else:
                new = scaled / beta
                sides[side] = (old, new, squares + new**2, witness + new * current)
        if not sides:
            return True
    return False
