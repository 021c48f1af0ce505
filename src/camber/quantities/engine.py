"""Runs reducers on the graph of one micro-batch."""

import time
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from camber.base.progress import progress_bar
from camber.capture.capture import Capture, Gradients
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer
from camber.quantities.sources import Source, SqrtHessian
from camber.runtime.micro_batch import MicroBatch

_MONTE_CARLO = "The Monte-Carlo forms, DiagGGN(samples=1) and KFAC(), take one pass."
_MANY_COTANGENTS = 100


def feed(micro_batch: MicroBatch, job: Job, reducers: Sequence[Reducer]) -> None:
    """Adds one micro-batch to the reducers. Those with one source share its backward passes."""
    capture = cache(partial(Capture, micro_batch, job.parameters, job.workspace))
    by_source: dict[Source, dict[Reducer, frozenset[str]]] = {}
    for reducer in sorted(reducers, key=lambda reducer: not reducer.goes_first):
        names = frozenset(reducer.begin(micro_batch, capture))
        if reducer.source is not None and names:
            by_source.setdefault(reducer.source, {})[reducer] = names
    if sum(source.count(micro_batch) for source in by_source) > 2:
        capture().expect_many_cotangents()
    for source, group in by_source.items():
        _feed_source(capture(), job, source, group)
    with torch.no_grad():
        for reducer in reducers:
            reducer.end(micro_batch)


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
    is_long = count > _MANY_COTANGENTS
    with progress_bar(job.progress if is_long else False, "cotangents", count, "pass") as bar:
        for number, (sign, cotangent) in enumerate(cotangents):
            _feed_cotangent(capture, reducers, cotangent, Column(number, sign))
            if number == 0:  # The first one also pays for what the others reuse.
                started = time.perf_counter()
            elif number == 2 and is_long and source == SqrtHessian():
                job.forecast(micro_batch.samples, started, number, count, _MONTE_CARLO)
            bar.update(1)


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
    capture.backward(cotangent, frozenset().union(*reducers.values()), wanted, deliver)
    with torch.no_grad():
        for reducer, gradients in held.items():
            reducer.update(capture.micro_batch, gradients, column)
