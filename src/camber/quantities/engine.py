"""The core: runs reducers on one graph that exists already."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import cache

import torch

from camber.base.progress import progress_bar
from camber.graph.chunking import chunks_within
from camber.graph.reader import Reader
from camber.objective.evaluation import Piece
from camber.quantities.reducer import Job, Reducer
from camber.quantities.sources import Roots, Source

_MONTE_CARLO = "The Monte-Carlo forms, DiagGGN(samples=1) and KFAC(), take one pass."
_MANY_COLUMNS = 100


def feed(piece: Piece, job: Job, reducers: Sequence[Reducer]) -> None:
    """Adds one piece to the reducers. Its graph stays usable."""
    with chunks_within(job.memory):
        _feed(piece, job, reducers)


def _feed(piece: Piece, job: Job, reducers: Sequence[Reducer]) -> None:
    @cache
    def reader() -> Reader:
        return Reader(piece, job.parameters, job.like, job.memory // 4)

    groups: dict[Source, list[Reducer]] = {}
    names: dict[Source, set[str]] = {}
    for reducer in sorted(reducers, key=lambda reducer: not reducer.first):
        needed = reducer.begin(piece, reader)
        if reducer.source is not None and needed:
            groups.setdefault(reducer.source, []).append(reducer)
            names.setdefault(reducer.source, set()).update(needed)
    if sum(source.count(piece) for source in groups) > 2:
        reader().expect_many_cotangents()
    for source, group in groups.items():
        _feed_columns(piece, job, reader(), source, group, names[source])
    with torch.no_grad():
        for reducer in reducers:
            reducer.end(piece)


def _feed_columns(
    piece: Piece, job: Job, reader: Reader, source: Source, reducers: list[Reducer], names: set[str]
) -> None:
    wanted = Counter(moment for reducer in reducers for moment in reducer.wanted)
    count, started = source.count(piece), 0.0
    at_once = reader.columns_at_once if count > 1 else 1
    # Where no target counts there is no column, but the inputs still enter Kronecker factors.
    columns = source.columns(piece) if count else [(1, torch.zeros_like(piece.loss.output))]
    with progress_bar(
        job.progress if count > _MANY_COLUMNS else False, "columns", count, "pass"
    ) as bar:
        for done, (sign, gradients) in enumerate(reader.read(iter(columns), names, at_once)):
            for gradient in gradients.values():
                gradient.wanted = wanted
            with torch.no_grad():
                for reducer in reducers:
                    reducer.add(piece, gradients, sign)
            if done == 0:  # the first column also pays for what the others reuse
                started = time.perf_counter()
            elif done == 2 * at_once and isinstance(source, Roots) and count > _MANY_COLUMNS:
                job.forecast(piece, started, done, count, _MONTE_CARLO)
            bar.update(1)
