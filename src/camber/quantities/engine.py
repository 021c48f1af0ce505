"""Runs reducers on the graph of one micro-batch."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, islice
from operator import itemgetter

import torch
from torch import Tensor

from camber.base.progress import progress_bar
from camber.capture.capture import Capture, Gradients
from camber.capture.routes import Direct
from camber.objective import batches
from camber.objective.losses.base import SignedCotangent
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer
from camber.quantities.sources import Source, SqrtHessian
from camber.runtime.micro_batch import MicroBatch

_MONTE_CARLO = "The Monte-Carlo forms, DiagGGN(samples=1) and KFAC(), take one pass."
_FEW_COTANGENTS, _MANY_COTANGENTS = 4, 100


def feed(micro_batch: MicroBatch, job: Job, reducers: Sequence[Reducer]) -> None:
    """Adds one micro-batch to the reducers. Those with one source share its backward passes."""
    capture = cache(partial(Capture, micro_batch, job.parameters, job.workspace))
    pooled = cache(partial(Capture, micro_batch, job.parameters, job.workspace, as_one_sample=True))
    groups: dict[tuple[Source, Capture], dict[Reducer, frozenset[str]]] = {}
    for reducer in sorted(reducers, key=lambda reducer: not reducer.goes_first):
        names = frozenset(reducer.begin(micro_batch, capture))
        is_pooled = reducer.needs_rows_alone and _may_share_rows(micro_batch)
        factored = names & _factored(pooled()) if is_pooled else frozenset()
        for own, way in ((factored, pooled), (names - factored, capture)):
            if reducer.source is not None and own:
                groups.setdefault((reducer.source, way()), {})[reducer] = own
    is_many = sum(source.count(micro_batch) for source, _ in groups) > 2
    for (source, found), group in groups.items():
        if is_many:
            found.expect_many_cotangents()
        _feed_source(found, job, source, group)
    with torch.no_grad():
        for reducer in reducers:
            reducer.end(micro_batch)


def _may_share_rows(micro_batch: MicroBatch) -> bool:
    """Whether a row may serve many samples, as a graph's node serves all its neighbours.

    Telling the samples apart then takes as much work as a backward pass for each.
    """
    batch, is_proved = micro_batch.batch, micro_batch.labels is not None
    is_regular = batches.lengths(batch) and batches.is_regular(batch, micro_batch.samples)
    return not (is_proved or micro_batch.notes) and bool(micro_batch.coupling or not is_regular)


def _factored(capture: Capture) -> set[str]:
    return {
        name
        for name, route in capture.router.routes.items()
        if all(isinstance(step, Direct) and step.use.keeps_factors for step in route)
    }


def _in_groups(cotangents: Iterable[SignedCotangent], size: int) -> Iterator[tuple[Column, Tensor]]:
    """The first alone, and then up to `size` of one sign at a time, stacked if they are several."""
    number = 0
    for sign, run in groupby(cotangents, itemgetter(0)):
        columns = map(itemgetter(1), run)
        while group := list(islice(columns, size if number else 1)):
            yield Column(number, sign, len(group)), torch.stack(group) if group[1:] else group[0]
            number += len(group)


def _feed_source(
    capture: Capture, job: Job, source: Source, reducers: dict[Reducer, frozenset[str]]
) -> None:
    micro_batch, started = capture.micro_batch, 0.0
    count = source.count(micro_batch)
    # Where no target counts there is no cotangent, but the inputs still enter Kronecker factors.
    cotangents = (
        source.cotangents(micro_batch)
        if count
        else [(1, torch.zeros_like(micro_batch.loss.output))]
    )
    is_long, names = count > _MANY_COTANGENTS, frozenset().union(*reducers.values())
    is_grouped = count > _FEW_COTANGENTS and all(reducer.takes_groups for reducer in reducers)
    size = capture.group_size(names) if is_grouped else 1
    with progress_bar(job.progress if is_long else False, "cotangents", count, "pass") as bar:
        for step, (column, cotangent) in enumerate(_in_groups(cotangents, size)):
            _feed_cotangent(capture, reducers, cotangent, column)
            if step == 0:  # The first one also pays for what the others reuse.
                started = time.perf_counter()
            elif step == 2 and is_long and source == SqrtHessian():
                done = column.number + column.copies - 1
                job.forecast(micro_batch.samples, started, done, count, _MONTE_CARLO)
            bar.update(column.copies)


def _feed_cotangent(
    capture: Capture, reducers: dict[Reducer, frozenset[str]], cotangent: Tensor, column: Column
) -> None:
    held: dict[Reducer, Gradients] = {reducer: {} for reducer in reducers if not reducer.streams}

    def deliver(gradients: Gradients) -> None:
        for reducer, names in reducers.items():
            own = {name: gradient for name, gradient in gradients.items() if name in names}
            if reducer in held:
                held[reducer] |= own
            elif own:
                reducer.update(capture.micro_batch, own, column)

    wanted = frozenset().union(*(reducer.wanted for reducer in reducers))
    backward = capture.backward if column.copies == 1 else capture.backward_together
    backward(cotangent, frozenset().union(*reducers.values()), wanted, deliver)
    with torch.no_grad():
        for reducer, gradients in held.items():
            reducer.update(capture.micro_batch, gradients, column)
