"""`collect`: the loop of the engine over an objective's data."""

from typing import Any

from torch import Tensor

from camber.base.autocast import without_autocast
from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import in_full_float32
from camber.base.quantities import KFRA, Loss, Quantity, SampleLosses
from camber.hbp.kfra import kfra
from camber.objective.isolation import recording_gradients
from camber.objective.losses.given import refuse_curvature
from camber.objective.objective import Objective
from camber.objective.precision import first_not_finite
from camber.objective.ranks import Sums
from camber.objective.sweep import Sweep
from camber.quantities import gram, hessian_diagonal, statistics  # noqa: F401 (they register)
from camber.quantities.engine import feed
from camber.quantities.gauss_newton import RootReducer
from camber.quantities.kronecker import eigenvalues  # noqa: F401 (it registers)
from camber.quantities.kronecker.factors import FactorReducer
from camber.quantities.objective_values import GradientReducer, RootGradientReducer
from camber.quantities.reducer import REDUCERS, Job, Reducer
from camber.quantities.sources import LossGradient, Roots, RootsAlongGradient


def start_job(sweep: Sweep) -> Job:
    objective = sweep.objective
    memory, samples = objective.budget(sweep.device), objective.data.expected_samples()
    return Job(sweep.parameters, sweep.like, memory, samples, sweep, objective.progress)


@in_full_float32
def collect(objective: Objective, *quantities: Quantity) -> Any:
    """Computes quantities together, in as few passes over the data as they allow.

    Results are snapshots, in float32 at least. Per-sample ones are in the order of one iteration
    of the data and, with a `group`, hold this rank's samples.

    Returns:
        The result of a single quantity, or else a tuple with one for each.
    """
    sweep = Sweep(objective, "collect")
    _check(quantities)
    job, distinct = start_job(sweep), [q for q in quantities if not isinstance(q, KFRA)]
    with recording_gradients():
        with sweep.failing_together():
            reducers = [REDUCERS[type(quantity)](quantity, job) for quantity in distinct]
        _prepare(sweep, reducers)
        active = reducers
        while active:
            _one_pass(sweep, job, active)
            active = [reducer for reducer in active if not reducer.conclude(sweep.tally)]
            sweep.needs_order = True
        with without_autocast(sweep.device.type):
            found = iter([_finite(r.result(sweep.tally), r.quantity) for r in reducers])
    results = tuple(kfra(objective, q) if isinstance(q, KFRA) else next(found) for q in quantities)
    return results[0] if len(results) == 1 else results


def _check(quantities: tuple[Any, ...]) -> None:
    if not quantities:
        raise InvalidArgument("collect needs at least one quantity, such as camber.Gradient().")
    for quantity in quantities:
        if isinstance(quantity, type) and issubclass(quantity, Quantity):
            raise InvalidArgument(f"Pass an instance, {quantity.__name__}(), and not the class.")
        if type(quantity) not in (*REDUCERS, KFRA):
            raise InvalidArgument(f"{quantity!r} is not a quantity, such as camber.Gradient().")


def _prepare(sweep: Sweep, reducers: list[Reducer]) -> None:
    sweep.twice = any(reducer.twice for reducer in reducers)
    sweep.per_sample = sweep.twice or any(reducer.per_sample for reducer in reducers)
    sweep.finds_masks = any(isinstance(reducer, FactorReducer) for reducer in reducers)
    sources = {reducer.source for reducer in reducers if not reducer.twice}
    if sweep.objective.loss is None and sources - {None, LossGradient()}:
        refuse_curvature()
    riders = [reducer for reducer in reducers if isinstance(reducer, GradientReducer)]
    if LossGradient() in sources:
        for rider in riders:
            rider.source = LossGradient()
    # SqrtGGN shows its columns, which must not depend on what is collected beside it.
    elif riders and Roots() in sources and not any(isinstance(r, RootReducer) for r in reducers):
        for index, reducer in enumerate(reducers):
            if reducer in riders:
                reducers[index] = RootGradientReducer(reducer.quantity, reducer.job)
            elif reducer.source == Roots():
                reducer.source = RootsAlongGradient()


def _one_pass(sweep: Sweep, job: Job, reducers: list[Reducer]) -> None:
    values_only = all(isinstance(reducer.quantity, Loss | SampleLosses) for reducer in reducers)

    def work() -> Sums:
        sweep.builds_graphs = not values_only
        for piece in sweep.pieces():
            if any(reducer.per_sample for reducer in reducers):
                sweep.require_samples(piece)
            feed(piece, job, reducers)
            del piece
        return {(i, key): value for i, r in enumerate(reducers) for key, value in r.sums.items()}

    sums = sweep.run(work)
    for index, reducer in enumerate(reducers):
        reducer.sums = {key: value for (owner, key), value in sums.items() if owner == index}


def _telling_entries(result: Any) -> list[tuple[str, Tensor]]:
    """Named tensors that are finite if the result is. A factor's diagonal bounds its entries."""
    if isinstance(result, dict | Tensor):
        return list(result.items()) if isinstance(result, dict) else [("the parameters", result)]
    named = [(part.run.name, side.diagonal) for part in result.parts for side in part.sides]
    return named + [(p.run.name, p.eigenvalues) for p in result.parts if p.eigenvalues is not None]


def _finite(result: Any, quantity: Quantity) -> Any:
    if (name := first_not_finite(_telling_entries(result))) is not None:
        raise CamberError(
            f"{type(quantity).__name__} is not finite for {name}, although the loss is. Some "
            "operation has no finite derivative here (a root or a norm at zero), or overflows."
        )
    return result
