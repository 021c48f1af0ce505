"""Tells the user early when a backward pass for each output is going to take long."""

import time
from collections.abc import Iterator

from torch import Tensor

from camber.base.progress import progress_bar
from camber.curvature.outputs import column_count, unit_cotangents
from camber.objective.objective import Objective
from camber.quantities.job import Forecast
from camber.runtime.micro_batch import MicroBatch

_MANY_OUTPUTS, _TIMED = 100, 3


class PacedUnits:
    """`unit_cotangents`, with a progress bar and a warning that gives `advice`."""

    def __init__(self, objective: Objective, advice: str) -> None:
        self._samples, self._progress = objective.data.expected_samples(), objective.progress
        self._advice, self._forecast = advice, Forecast()

    def __call__(self, micro_batch: MicroBatch, columns: range) -> Iterator[Tensor]:
        count, samples, started = column_count(micro_batch), micro_batch.samples, 0.0
        shown = self._progress if len(columns) > _MANY_OUTPUTS else False
        with progress_bar(shown, "outputs", len(columns), "pass") as bar:
            for column, unit in zip(columns, unit_cotangents(micro_batch, columns), strict=True):
                yield unit
                bar.update(1)
                if column == 0:  # The first one also pays for what the others reuse.
                    started = time.perf_counter()
                elif column == _TIMED and count > _MANY_OUTPUTS:
                    cost = f"{count:,} backward passes for every {samples} samples"
                    repeats = self._samples and self._samples / samples
                    self._forecast.check(started, _TIMED / count, repeats, cost, self._advice)
