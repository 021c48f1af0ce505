"""Extreme eigenvalues and their vectors."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal

import numpy as np

from camber.base.errors import (
    ConvergenceWarning,
    InvalidArgument,
    require_choice,
    require_count,
    warn,
)
from camber.base.float32 import at_full_precision
from camber.linalg.algorithms.checkpoint import Checkpoint
from camber.linalg.algorithms.convergence import Goal
from camber.linalg.algorithms.lanczos import Lanczos
from camber.linalg.algorithms.power import Power
from camber.linalg.algorithms.products import Products, checked_tolerance
from camber.linalg.arrays import detached, finite_scalar
from camber.linalg.derivatives import first_order_only, refusing_gradient, with_gradient_of
from camber.linalg.layout import Array
from camber.linalg.results import Eigenpairs

_SIDES = {"largest": (1,), "smallest": (-1,), "magnitude": (1, -1)}
_WORK_VECTORS = 6
_LARGEST_BASIS = 256  # each step decomposes a dense matrix of this size
_LARGEST_NOISE = 100  # in units of product_eps · ‖A‖: more asymmetry than this is not rounding


@at_full_precision
def eigh(
    A: Any,
    k: int = 1,
    *,
    which: Literal["largest", "smallest", "magnitude"] = "largest",
    tol: float | None = None,
    atol: float = 0.0,
    method: Literal["lanczos", "power"] = "lanczos",
    start: Any = None,
    search: bool = True,
    max_matvecs: int | None = None,
    basis_size: int | None = None,
    momentum: float = 0.0,
    minibatch: bool = False,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: int = 10,
    seed: int = 0,
    create_graph: bool = False,
) -> Eigenpairs:
    """The k extreme eigenpairs of a symmetric matrix, each as often as it occurs.

    Args:
        A: An operator or a dense matrix.
        k: How many.
        which: The end of the spectrum, or `"magnitude"` for the largest |λ|.
        tol: The goal for ‖Av − λv‖ / |λ|. Default: 1e-4 in float32, 1e-8 in float64 and 2e-2 in
            half precision. An eigenvalue too small for that is found to within the rounding error
            of the products, `A.product_eps` · ‖A‖.
        atol: A residual ‖Av − λv‖ that is small enough for any eigenvalue.
        method: Thick-restart Lanczos (Wu and Simon 2000), or power iteration.
        start: An earlier result, or vectors near the wanted ones: (P,), (P, k) or a dict.
        search: Whether Lanczos ends with a search for missing eigenvalues: further copies of one,
            or any that `start` lacks. With a `start`, this search costs as much as a run from
            scratch, so turn it off to follow a matrix that changes slowly.
        max_matvecs: The most products. Default: 2000 + 200 k.
        basis_size: The most vectors that Lanczos keeps. Default: 2 k + 20, and down to k + 8
            where that exceeds the memory budget. A slow run raises it to at most 256, within a
            quarter of the budget.
        momentum: For power iteration, in [0, 1): the fraction of the momentum that is best for
            the spectrum seen so far (Xu et al. 2018).
        minibatch: For power iteration: take a step per batch between full products.
        checkpoint: A file that holds the state. If it exists, the run goes on from there.
        checkpoint_every: Products between two writes of that file.
        seed: Fixes the random vectors.
        create_graph: Make the values differentiable, once, in the model's parameters.

    Warns:
        ConvergenceWarning: If it stops short. The best pairs so far are returned.
    """
    products = Products(A, "eigh", seed=seed, create_graph=create_graph)
    require_choice("which", which, _SIDES)
    require_choice("method", method, ("lanczos", "power"))
    require_count("k", k)
    require_count("max_matvecs", max_matvecs, optional=True)
    require_count("basis_size", basis_size, optional=True)
    require_count("checkpoint_every", checkpoint_every)
    k, atol, momentum = int(k), finite_scalar("atol", atol), finite_scalar("momentum", momentum)
    budget = 2000 + 200 * k if max_matvecs is None else max_matvecs
    if k > products.size:
        raise InvalidArgument(f"k={k} exceeds the {products.size} eigenvalues that there are.")
    if not 0 <= momentum < 1:
        raise InvalidArgument(f"momentum must be in [0, 1), not {momentum}.")
    if atol < 0:
        raise InvalidArgument(f"atol must be at least 0, not {atol}.")

    goal = Goal(products, checked_tolerance(tol), atol, budget)
    settings: dict[str, Any] = {"k": k, "which": which, "method": method}
    solver: Lanczos | Power
    if method == "lanczos":
        if momentum or minibatch:
            raise InvalidArgument('momentum and minibatch need method="power".')
        settings["basis_size"] = first = largest = _basis_size(products, k, basis_size)
        if basis_size is None:
            largest = min(_LARGEST_BASIS, products.affordable // 4, products.size)
        solver = Lanczos(products, k, _SIDES[which], goal, first, largest, search)
        least = k
    else:
        if basis_size is not None or not search:
            raise InvalidArgument('basis_size and search need method="lanczos".')
        products.operator._require_whole('method="power"')
        solver = Power(products, k, _SIDES[which], goal, momentum, minibatch)
        least = solver.width
    if budget < least:
        raise InvalidArgument(f"max_matvecs must be at least {least} for k={k}, not {budget}.")
    if start is not None:
        solver.begin(_start_rows(products, start))

    def state() -> dict[str, Any]:
        return {**solver.state(), "deadline": goal.deadline}

    with products:
        file = None if checkpoint is None else Checkpoint(checkpoint, products, settings)
        if file and file.state:
            solver.restore(file.state)
            goal.deadline = file.state.get("deadline")
            file.state = None  # it is as large as the basis
        elif file:
            file.save(state())  # a path that cannot be written fails now
        for _ in solver.run():
            if file and products.count - file.saved_at >= checkpoint_every:
                file.save(state())
        return _conclude(solver)


def _basis_size(products: Products, k: int, chosen: int | None) -> int:
    if chosen is None:
        chosen = max(k + 8, min(2 * k + 20, products.affordable - k - _WORK_VECTORS))
    elif chosen < min(k + 3, products.size):
        raise InvalidArgument(f"basis_size must be at least k + 3 = {k + 3}, not {chosen}.")
    size = min(int(chosen), products.size)
    products.require_room(
        size + k + _WORK_VECTORS, "Lower k or basis_size, or choose fewer parameters."
    )
    return size


def _start_rows(products: Products, start: Any) -> Array:
    A = products.operator
    vectors = start.vectors if isinstance(start, Eigenpairs) else start
    flat = A._flatten(vectors) if isinstance(vectors, Mapping) else vectors
    rows = detached(A._columns(flat, products.dtype)).T
    lengths = np.array(list(map(products.space.norm, rows)))
    if not (lengths.size and np.isfinite(lengths).all() and lengths.all()):
        raise InvalidArgument("start must hold finite vectors that are not zero.")
    return rows / products.array(lengths[:, None])


def _conclude(solver: Lanczos | Power) -> Eigenpairs:
    products, goal = solver.products, solver.goal
    values, rows, residuals = solver.result()
    # The solver also stops at the error of the products. That is good enough only if the error is
    # rounding, and if `tol` can be met at least for an eigenvalue as large as ‖A‖.
    accepted = min(goal.tol, _LARGEST_NOISE * products.rounding) * solver.scale
    goals = goal.residuals(values, accepted)
    converged = bool(solver.complete and (residuals <= goals).all())
    if not converged:
        warn(_shortfall(solver, values, residuals, goals), ConvergenceWarning)
    found, vectors = products.array(values), products.space.publish(rows.T)
    if products.tracked:
        # The derivative of an eigenvalue is that of vᵀAv with its eigenvector v held fixed.
        quotients = products.space.total(products.xp.sum(rows * products.with_graph(rows), axis=1))
        found = first_order_only(with_gradient_of(found, quotients), "An eigenvalue from eigh")
        message = "The eigenvectors from eigh are not differentiable. Detach them, or use .values."
        vectors = refusing_gradient(vectors, quotients, message)
    return Eigenpairs(found, vectors, products.array(residuals), products.count, converged)


def _shortfall(
    solver: Lanczos | Power, values: np.ndarray, residuals: np.ndarray, goals: np.ndarray
) -> str:
    count, goal = solver.products.count, solver.goal
    if solver.complete:
        advice = "The products are not more precise than that: raise tol or atol, or use float64."
    elif isinstance(solver, Lanczos) and count < goal.max_matvecs:
        advice = "Raise basis_size."
    else:
        advice = "Raise max_matvecs, tol or atol."
    worst = int(np.argmax(residuals - goals))
    where = (
        f"with a residual of {residuals[worst]:.2g} for the eigenvalue {values[worst]:.3g}, which "
        f"misses tol={goal.tol:g}"
        if residuals[worst] > goals[worst]
        else "before it could rule out a missing eigenvalue"
    )
    return f"eigh stopped after {count} products, {where}. {advice}"
