"""`collect`: runs reducers over an objective's data."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from camber.autograd.second_order import recording_gradients
from camber.autograd.tensors import first_not_finite
from camber.base.autocast import without_autocast
from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import in_full_float32, torch_float32
from camber.base.quantities import KFRA, ClippedGradient, Gradient, KroneckerQuantity, Quantity
from camber.hbp.kfra import kfra
from camber.linalg.kronecker import KroneckerOperator
from camber.objective.objective import Objective
from camber.objective.sums import ObjectiveSum
from camber.per_sample.workspace import Workspace
from camber.quantities import gram, hessian_diagonal, sharded, statistics  # noqa: F401 (they register)
from camber.quantities.differentiable import require_differentiable, with_graphs
from camber.quantities.engine import feed
from camber.quantities.job import Job
from camber.quantities.kronecker import eigenvalues  # noqa: F401 (it registers)
from camber.quantities.reducer import REDUCERS, Reducer
from camber.quantities.sources import LossGradient
from camber.quantities.sums import collect_sum
from camber.quantities.values import GradientReducer
from camber.runtime import ranks
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.padding import attention_masks
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts, EmptyData, Ranks, Sums
from camber.runtime.retry import retrying


@in_full_float32
def collect(
    objective: Objective | ObjectiveSum, *quantities: Quantity, create_graph: bool = False
) -> Any:
    """Computes quantities together, in as few passes over the data as they allow.

    Results are snapshots, in float32 at least. Per-sample ones are in the order of one iteration
    of the data and, with a `group`, hold this rank's samples.

    Args:
        create_graph: Make first-order results differentiable in the parameters, and in any other
            tensor that requires grad. The graphs of all the data are then held.

    Returns:
        The result of a single quantity, or else a tuple with one for each.
    """
    if isinstance(objective, ObjectiveSum):
        _check(quantities)
        return collect_sum(objective, quantities, partial(collect, create_graph=create_graph))
    plan = Plan.of(
        objective, "create_graph" if create_graph else "collect", takes_shards=not create_graph
    )
    _check(quantities)
    require_differentiable(quantities if create_graph else ())
    sharded.require_support(quantities if plan.shards else ())
    with recording_gradients():
        reduced = [quantity for quantity in quantities if not isinstance(quantity, KFRA)]
        found = iter(retrying(objective, plan, lambda plan: _reduce(objective, plan, reduced)))
    results = tuple(kfra(objective, q) if isinstance(q, KFRA) else next(found) for q in quantities)
    if create_graph:
        results = with_graphs(objective, plan, quantities, results)
    return results[0] if len(results) == 1 else results


def _check(quantities: tuple[Any, ...]) -> None:
    if not quantities:
        raise InvalidArgument("collect needs at least one quantity, such as camber.Gradient().")
    for quantity in quantities:
        if isinstance(quantity, type) and issubclass(quantity, Quantity):
            raise InvalidArgument(f"Pass an instance, {quantity.__name__}(), and not the class.")
        if type(quantity) not in (*REDUCERS, KFRA):
            raise InvalidArgument(f"{quantity!r} is not a quantity, such as camber.Gradient().")


def _reduce(objective: Objective, plan: Plan, quantities: list[Quantity]) -> list[Any]:
    if not quantities:
        return []
    job = Job(
        plan.parameters,
        objective.layout,
        Workspace(plan.like, plan.memory),
        objective.data.expected_samples(),
        objective.progress,
        is_distributed=objective.group is not None,
        tolerates_coupling=objective.is_training_step,
        shards=plan.shards,
    )
    with Ranks(objective.group, objective.model, plan.like).failing_together():
        reducers = active = _reducers(quantities, job)
    plan = replace(
        plan,
        order=max(reducer.order for reducer in reducers),
        per_sample=any(reducer.per_sample or reducer.order > 1 for reducer in reducers),
        record=attention_masks
        if any(isinstance(q, KroneckerQuantity) for q in quantities)
        else None,
    )
    while active:
        passes = Passes(objective, plan)
        try:
            counts = _one_pass(passes, job, active)
        except EmptyData:
            if not all(isinstance(quantity, ClippedGradient) for quantity in quantities):
                raise
            counts = Counts()
            break
        active = [reducer for reducer in active if not reducer.merge(counts, passes.ranks.total)]
        plan = replace(plan, ordered=True)
    with without_autocast(plan.like.device.type):
        results = _with_penalty(
            passes, reducers, [reducer.finalize(counts) for reducer in reducers]
        )
    if plan.shards is None:
        return list(map(_finite, results, quantities))
    ranks.together(objective.group, lambda: bool(list(map(_finite, results, quantities))))
    return [sharded.published(*pair, job) for pair in zip(results, quantities, strict=True)]


def _reducers(quantities: list[Quantity], job: Job) -> list[Reducer]:
    others = {
        i: ((job.shards and sharded.REDUCERS.get(type(q))) or REDUCERS[type(q)])(q, job)
        for i, q in enumerate(quantities)
        if type(q) is not Gradient
    }
    shares_pass = any(reducer.source == LossGradient() for reducer in others.values())
    return [
        GradientReducer(quantity, job, shares_pass=shares_pass)
        if type(quantity) is Gradient
        else others[i]
        for i, quantity in enumerate(quantities)
    ]


def _one_pass(passes: Passes, job: Job, reducers: list[Reducer]) -> Counts:
    checks = DerivativeChecks(passes.evaluator)

    def work(data: Iterable[MicroBatch]) -> Sums:
        for micro_batch in data:
            if any(reducer.per_sample for reducer in reducers):
                micro_batch.require_separate_samples(passes.objective.coupled)
            if any(reducer.order > 1 for reducer in reducers):
                checks.hessian(micro_batch)
            with torch_float32(passes.plan.precision):
                feed(micro_batch, job, reducers)
            del micro_batch  # Its graph must be gone before the next is built.
        return {(i, key): value for i, r in enumerate(reducers) for key, value in r.sums.items()}

    sums, counts = passes.run(work)
    for index, reducer in enumerate(reducers):
        reducer.sums = {key: value for (owner, key), value in sums.items() if owner == index}
        reducer.sums |= job.shards.exchange.withdraw(reducer.account) if job.shards else {}
    return counts


def _with_penalty(passes: Passes, reducers: list[Reducer], results: list[Any]) -> list[Any]:
    if passes.objective.penalty is None:
        return results

    @cache
    def penalty() -> Any:
        if passes.plan.order > 1:
            return DerivativeChecks(passes.evaluator).penalty()
        return passes.evaluator.penalty()

    with passes.session():
        return [r.add_penalty(result, penalty) for r, result in zip(reducers, results, strict=True)]


def _telling_entries(result: Any) -> list[tuple[str, Tensor]]:
    """Named tensors that are finite if the result is. A factor's diagonal bounds its entries."""
    if not isinstance(result, KroneckerOperator):
        return list(result.items()) if isinstance(result, dict) else [("the parameters", result)]
    named = [(part.run.name, side.diagonal) for part in result.parts for side in part.sides]
    return named + [(p.run.name, p.eigenvalues) for p in result.parts if p.eigenvalues is not None]


def _finite(result: Any, quantity: Quantity) -> Any:
    has_numbers = isinstance(result, dict | Tensor | KroneckerOperator)
    if has_numbers and (name := first_not_finite(_telling_entries(result))) is not None:
        raise CamberError(
            f"{type(quantity).__name__} is not finite for {name}, although the loss is. Some "
            "operation has no finite derivative here (a root or a norm at zero), or overflows."
        )
    return result
