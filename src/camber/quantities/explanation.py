"""`explain`: how each parameter's per-sample quantities are computed."""

from collections.abc import Iterator
from contextlib import closing

from camber.autograd.graph import kind
from camber.base.explanation import Explanation, Path, summary
from camber.capture.linearity import piecewise_linear
from camber.capture.routes import Direct, Route, Router, Through
from camber.objective.losses.base import KnownLoss
from camber.objective.losses.weighted_sum import WeightedSum
from camber.objective.objective import Objective
from camber.runtime.passes import Pass, Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts


def _labels(route: Route) -> Iterator[str]:
    for step in route:
        if isinstance(step, Direct):
            yield step.use.label
        else:
            first = step.use.label if step.use else kind(step.node)
            yield from (f"{first} → {label}" for label in _labels(step.onward))


def explain(objective: Objective) -> Explanation:
    """Tells, for each parameter, how its per-sample quantities are computed and at what cost.

    It runs the first micro-batch of this process's data.

    Returns:
        A dict from name to an entry with `.fast`, `.rule` and `.cost`. It prints as a table.
    """
    plan = Plan.of(objective, "explain", takes_shards=True, per_sample=True)
    passes = Passes(objective, plan)
    with passes.session(), closing(iter(Pass(passes))) as micro_batches:
        if (micro_batch := next(micro_batches, None)) is None:
            Counts().require_data()
        assert micro_batch is not None
        micro_batch.loss.owners()
        router = Router(micro_batch, plan.parameters)
    linear, explanation = piecewise_linear(router), Explanation()
    for name in plan.parameters:
        diagonal = "DiagHessian " + ("as DiagGGN" if name in linear else "by Hessian products")
        if name in router.slow:
            path = Path(False, router.slow[name], f"a backward pass per sample; {diagonal}")
        elif router.routes.get(name):
            route, cost = router.routes[name], "shares one backward pass"
            if any(isinstance(step, Through) for step in route):
                cost += ", and takes one per sample through the shared nodes"
            path = Path(True, summary(_labels(route)), f"{cost}; {diagonal}")
        else:
            path = Path(True, "unused", "none: its results are zero")
        explanation[name] = path
    notes = [f"Samples run {micro_batch.samples} at a time."]
    if micro_batch.coupling:
        notes.append(f"They affect each other: {micro_batch.coupling}.")
    if isinstance(micro_batch.loss, KnownLoss | WeightedSum):
        notes.append(
            f"An exact GGN quantity takes {micro_batch.loss.column_count():,} backward passes."
        )
    explanation.notes = tuple(notes)
    return explanation
