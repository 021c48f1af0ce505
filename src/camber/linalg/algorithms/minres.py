"""MINRES for symmetric systems that may be indefinite (Paige and Saunders 1975)."""

from typing import Any

import numpy as np

from camber.linalg.algorithms.conjugate_gradients import (
    Function,
    Iterate,
    Systems,
    current_tolerance,
    preconditioned,
    ratio,
)
from camber.linalg.arrays import epsilon
from camber.linalg.layout import Array
from camber.linalg.space import Space

_STEPS_PER_CHECK = 10


def minres(
    multiply: Function,
    b: Array,
    *,
    tol: Any,
    max_steps: int,
    precondition: Function | None = None,
    space: Space | None = None,
) -> Iterate:
    """Solve A x = b for each row of b, with the arguments of `conjugate_gradients`.

    Lanczos makes A tridiagonal, and one Givens rotation per step keeps the QR factors of that.
    """
    systems = Systems(b, space=space)
    times, rounding = systems.times, epsilon(systems.xp, b.dtype)
    lengths = systems.norms(b)
    following = times(ratio(1.0, lengths), b)
    z, squares = preconditioned(systems, precondition, following)
    beta = remainder = initial = np.sqrt(squares)
    active = (beta > 0) & (current_tolerance(tol) < 1)
    x = current = direction = older_direction = systems.xp.zeros_like(b)
    cosine = older_cosine = np.ones_like(beta)
    sine = older_sine = above = scale = size = np.zeros_like(beta)
    steps = 0
    while active.any() and steps < max_steps:
        inverse = ratio(1.0, beta, active)
        previous, current = current, times(inverse, following)
        v = current if precondition is None else times(inverse, z)
        product = multiply(v)
        following = product - times(above, previous)
        alpha = systems.dots(v, following)
        following = following - times(alpha, current)
        z, squares = preconditioned(systems, precondition, following)
        beta = np.sqrt(squares)
        scale = np.maximum(scale, np.hypot(alpha, beta))

        # The new column (above, alpha, beta) passes through the last two rotations.
        far, near = older_sine * above, older_cosine * above
        near, pivot = cosine * near + sine * alpha, cosine * alpha - sine * near
        diagonal = np.hypot(pivot, beta)
        active &= diagonal > 10 * rounding * scale  # otherwise A is singular here
        older_cosine, older_sine = cosine, sine
        cosine, sine = ratio(pivot, diagonal, active), ratio(beta, diagonal, active)

        update = v - times(near, direction) - times(far, older_direction)
        older_direction, direction = direction, times(ratio(1.0, diagonal, active), update)
        x = x + times(cosine * remainder, direction)
        remainder, above = -sine * remainder, beta
        active &= np.abs(remainder) > current_tolerance(tol) * initial
        if steps % _STEPS_PER_CHECK == 0:
            # Once the rounding error of A x exceeds the residual, further steps gain nothing.
            size = np.maximum(size, ratio(systems.norms(product), systems.norms(v)))
            active &= rounding * size * systems.norms(x) < np.abs(ratio(remainder, initial))
        steps += 1
    return Iterate(times(lengths, x), steps, np.zeros_like(active))
