"""Takes the measurements of a report, one after the other."""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor

from camber.base.errors import CamberWarning, ConvergenceWarning
from camber.base.quantities import Gradient, Loss
from camber.curvature.hessian import Hessian
from camber.linalg.algorithms.eigen import eigh
from camber.linalg.algorithms.estimators import trace
from camber.linalg.algorithms.quadrature import density
from camber.objective.objective import Objective
from camber.quantities.collection import collect
from camber.report.effort import EFFORTS, Effort
from camber.report.findings import Extremes, Quadrature, Report, Trace
from camber.report.slices import Origin
from camber.report.statistics import gather_statistics, take_census
from camber.report.subject import Subject
from camber.runtime import ranks
from camber.runtime.plan import Plan

Announce = Callable[[str], None]


def measure(subject: Subject, effort: str, announce: Announce = lambda stage: None) -> Report:
    """Measures an objective and leaves its model as it was. With a group, all ranks must call it.

    Args:
        effort: A key of `EFFORTS`.
        announce: Is told each stage as it begins.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CamberWarning)
        # The report itself says which eigenvalues did not converge.
        warnings.simplefilter("ignore", ConvergenceWarning)
        report = _measure(subject, effort, announce)
    own = [
        *subject.notes,
        *_caveats(subject.objective),
        *(str(warning.message) for warning in caught),
    ]
    notes = [note for part in ranks.gather(subject.objective.group, own) for note in part]
    return replace(report, notes=list(dict.fromkeys(notes)))


def _caveats(objective: Objective) -> Iterator[str]:
    if objective.coupled == "approximate":
        yield "If samples affect each other, results by layer and by sample are approximate."
    if any(p.element_size() < 4 for p in Plan.of(objective, "report", takes_shards=True).leaves):
        yield "In half precision, rounding distorts the loss along a direction. Prefer float32."


def _measure(subject: Subject, effort_name: str, announce: Announce) -> Report:
    objective, effort, started = subject.objective, EFFORTS[effort_name], time.perf_counter()
    announce("[1/7] Loss and gradient")
    census = take_census(objective)
    loss, gradient = collect(objective, Loss(), Gradient())
    hessian, seed = Hessian(objective), objective.seed % 2**32
    layout = hessian.column_layout
    origin = Origin(objective, layout, float(loss), layout.flatten(gradient))
    del gradient

    announce("[2/7] Density")
    spread = density(hessian, effort.probes, effort.steps, seed=seed)
    announce("[3/7] Largest eigenvalues")
    largest, top = _extremes(hessian, "largest", effort, seed, float(spread.nodes[-1]))
    announce("[4/7] Smallest eigenvalues")
    smallest = _extremes(hessian, "smallest", effort, seed, float(spread.nodes[0]))[0]
    announce("[5/7] Trace")
    total = trace(hessian, effort.trace_matvecs, seed=seed)
    random = origin.random_direction()
    random_curvature = layout.space.dot(random, hessian @ random)
    del hessian  # and the graphs that it keeps

    announce("[6/7] Layers and samples")
    statistics = gather_statistics(subject, census, effort, layout.unflatten(top))
    announce("[7/7] Loss along two directions")
    sharpness = largest.values[0]
    along_top = origin.walk(top, sharpness, effort.points)
    along_random = origin.walk(random, random_curvature, effort.points)

    first = next(objective.model.parameters())
    return Report(
        title=subject.title,
        credit=subject.credit,
        model=type(objective.model).__name__,
        parameters=objective.layout.size,
        samples=census.samples,
        reduction=census.reduction,
        dtype=str(first.dtype).removeprefix("torch."),
        device=str(first.device),
        ranks=ranks.world_size(objective.group),
        seed=objective.seed,
        effort=effort_name,
        seconds=time.perf_counter() - started,
        loss=origin.loss,
        gradient_norm=layout.space.norm(origin.gradient),
        largest=largest,
        smallest=smallest,
        stable_step=2 / sharpness if sharpness > largest.residuals[0] else None,
        trace=Trace(float(total.value), float(total.stderr), total.matvecs),
        density=Quadrature(spread.nodes.tolist(), spread.weights.tolist(), spread.matvecs),
        along_top=along_top,
        along_random=along_random,
        **vars(statistics),
    )


def _extremes(
    hessian: Any, which: Literal["largest", "smallest"], effort: Effort, seed: int, node: float
) -> tuple[Extremes, Tensor]:
    """One end of the spectrum, and the (P,) vector of its outermost eigenvalue.

    Args:
        node: The density's outermost node at that end. Some eigenvalue is at least that far out.
    """
    k = min(getattr(effort, which), hessian.shape[0])
    pairs = eigh(hessian, k, which=which, tol=effort.tol, max_matvecs=effort.max_matvecs, seed=seed)
    values, residuals = pairs.values.tolist(), pairs.residuals.tolist()
    shortfall = node - values[0] if which == "largest" else values[0] - node
    is_outermost = shortfall <= 4 * residuals[0] + effort.tol * abs(values[0])
    found = Extremes(values, residuals, pairs.converged and is_outermost, pairs.matvecs)
    return found, hessian.space.accept(pairs.vectors)[:, 0].clone()
