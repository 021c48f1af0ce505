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
from camber.linalg.algorithms.lanczos import Lanczos
from camber.linalg.algorithms.power import Power
from camber.linalg.algorithms.products import Products, row_norms
from camber.linalg.arrays import detached, finite_scalar
from camber.linalg.layout import Array
from camber.linalg.results import Eigenpairs

_SIDES = {"largest": (1,), "smallest": (-1,), "magnitude": (1, -1)}
_WORK_VECTORS = 6


@at_full_precision
def eigh(
    A: Any,
    k: int = 1,
    *,
    which: Literal["largest", "smallest", "magnitude"] = "largest",
    tol: float | None = None,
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
) -> Eigenpairs:
    """The k extreme eigenpairs of a symmetric matrix, each as often as it occurs.

    Args:
        A: An operator or a dense matrix.
        k: How many.
        which: The end of the spectrum, or `"magnitude"` for the largest |λ|.
        tol: The goal for ‖Av − λv‖ / ‖A‖. Default: 1e-4 in float32 and 1e-8 in float64.
        method: Thick-restart Lanczos (Wu and Simon 2000), or power iteration.
        start: An earlier result, or vectors near the wanted ones: (P,), (P, k) or a dict.
        search: Whether Lanczos ends with a search for missing eigenvalues: further copies of one,
            or any that `start` lacks. After a `start` that costs as much as a run without one, so
            turn it off to follow a matrix that changes slowly.
        max_matvecs: The most products. Default: 2000 + 200 k.
        basis_size: The most vectors that Lanczos keeps. Default: 2 k + 20, and down to k + 8
            where that exceeds the memory budget.
        momentum: For power iteration, in [0, 1): the fraction of the momentum that is best for
            the spectrum seen so far (Xu et al. 2018).
        minibatch: For power iteration: take a step per batch between full products.
        checkpoint: A file that holds the state. If it exists, the run goes on from there.
        checkpoint_every: Products between two writes of that file.
        seed: Fixes the random vectors.

    Warns:
        ConvergenceWarning: If it stops short. The best pairs so far are returned.
    """
    products = Products(A, "eigh", seed=seed)
    require_choice("which", which, _SIDES)
    require_choice("method", method, ("lanczos", "power"))
    require_count("k", k)
    require_count("max_matvecs", max_matvecs, optional=True)
    require_count("basis_size", basis_size, optional=True)
    require_count("checkpoint_every", checkpoint_every)
    k, tol, momentum = int(k), products.tolerance(tol), finite_scalar("momentum", momentum)
    budget = 2000 + 200 * k if max_matvecs is None else max_matvecs
    if k > products.size:
        raise InvalidArgument(f"k={k} exceeds the {products.size} eigenvalues that there are.")
    if not 0 <= momentum < 1:
        raise InvalidArgument(f"momentum must be in [0, 1), not {momentum}.")

    settings: dict[str, Any] = {"k": k, "which": which, "method": method}
    solver: Lanczos | Power
    if method == "lanczos":
        if momentum or minibatch:
            raise InvalidArgument('momentum and minibatch need method="power".')
        settings["basis_size"] = _basis_size(products, k, basis_size)
        solver = Lanczos(products, k, _SIDES[which], tol, settings["basis_size"], search)
        least = k
    else:
        if basis_size is not None or not search:
            raise InvalidArgument('basis_size and search need method="lanczos".')
        solver = Power(products, k, _SIDES[which], tol, momentum, minibatch)
        least = solver.width
    if budget < least:
        raise InvalidArgument(f"max_matvecs must be at least {least} for k={k}, not {budget}.")
    if start is not None:
        solver.begin(_start_rows(products, start))

    with products:
        file = None if checkpoint is None else Checkpoint(checkpoint, products, settings)
        if file and file.state:
            solver.restore(file.state)
            file.state = None  # it is as large as the basis
        elif file:
            file.save(solver.state())  # a path that cannot be written fails now
        for _ in solver.run(budget):
            if file and products.count - file.saved_at >= checkpoint_every:
                file.save(solver.state())
    return _conclude(solver, tol, budget)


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
    lengths = row_norms(products.xp, rows)
    if not (lengths.size and np.isfinite(lengths).all() and lengths.all()):
        raise InvalidArgument("start must hold finite vectors that are not zero.")
    return rows / products.array(lengths[:, None])


def _conclude(solver: Lanczos | Power, tol: float, budget: int) -> Eigenpairs:
    products = solver.products
    values, rows, residuals = solver.result()
    worst = float(residuals.max()) / (solver.scale or 1.0)
    converged = bool(solver.complete and worst <= tol)
    if not converged:
        if solver.complete:
            advice = "The products are not more precise than that: raise tol, or use float64."
        elif isinstance(solver, Lanczos) and products.count < budget:
            advice = "Raise basis_size."
        else:
            advice = "Raise max_matvecs or tol."
        shortfall = (
            f"at a relative residual of {worst:.2g}, above tol={tol:g}"
            if worst > tol
            else "before it could rule out a missing eigenvalue"
        )
        warn(
            f"eigh stopped after {products.count} products, {shortfall}. {advice}",
            ConvergenceWarning,
        )
    return Eigenpairs(
        products.array(values), rows.T, products.array(residuals), products.count, converged
    )
