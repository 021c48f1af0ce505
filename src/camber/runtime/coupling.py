"""Whether the samples of a micro-batch affect each other.

No number depends on the answer. Where the trace proves nothing, the owners of rows are found by an
exact probe, and any parameter whose rows mix takes the slow path. The answer decides whether
per-sample results are refused, and guards that the output's rows are in the order of the samples.
"""

import torch
from torch import Tensor, nn

from camber.autograd.modules import uses_batch_statistics
from camber.autograd.tensors import identical, widened
from camber.objective import batches
from camber.runtime.evaluation import Evaluator
from camber.runtime.forward_pass import ForwardPass, Samples
from camber.tracing.labels import Mixed

_UNEXPLAINED = (
    "the output for one sample changes with the others, or its rows are not in sample order"
)


def batch_statistics(model: nn.Module) -> str:
    """The cause to name where a batch norm has run over the samples."""
    named = (
        f"{type(m).__name__} {n!r}" for n, m in model.named_modules() if uses_batch_statistics(m)
    )
    return (
        f"{next(named, 'a batch norm')} normalises with the statistics of the batch "
        "(BatchNorm in training mode; model.eval() ends that)"
    )


def find_coupling(evaluator: Evaluator, forward: ForwardPass, mixing: Mixed | None) -> str | None:
    """Why the samples affect each other, if they do. `mixing` is what the trace has found."""
    trace, count, batch = forward.trace, forward.count(), forward.samples.batch
    assert trace is not None
    if trace.has_batch_statistics and count > 1:
        return batch_statistics(evaluator.objective.model)
    # Camber cannot take the samples of an irregular batch apart, such as the graphs in one.
    if mixing is None or not batches.lengths(batch) or not batches.is_regular(batch, count):
        return None
    # A longer array may be a table that only happens to have a multiple of N rows.
    if mixing.is_certain and set(batches.lengths(batch)) <= {1, count}:
        return mixing.cause
    is_separate = _Probe(evaluator, forward, Samples(batch, count)).passes()
    return None if is_separate else _UNEXPLAINED


class _Probe:
    """Runs the model on this very batch with some samples replaced, and compares the others."""

    def __init__(self, evaluator: Evaluator, forward: ForwardPass, samples: Samples) -> None:
        assert samples.count is not None
        self.evaluator = evaluator
        self.forward = forward
        self.samples = samples
        self.count = samples.count
        self.original = evaluator.forward(samples, forward.seed, order=0, is_probe=True)

    def passes(self) -> bool:
        numbers, middle = range(self.count), self.count // 2
        # Both replacements keep any sorting of the batch, which packed sequences need.
        halves = [min(n, middle - 1) for n in numbers], [max(n, middle) for n in numbers]
        return all(map(self._keeps_others, halves)) and self._follows_rotation()

    def _run(self, order: list[int]) -> ForwardPass | None:
        """`None` if the model does not take these samples, which shows nothing."""
        try:
            return self.evaluator.forward(
                self.samples.take(order), self.forward.seed, order=0, is_probe=True
            )
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None

    def _rows(self, forward: ForwardPass, chosen: list[int]) -> list[Tensor]:
        return batches.take(batches.detached(forward.loss_inputs()), self.count, chosen)

    def _keeps_others(self, order: list[int]) -> bool:
        if (changed := self._run(order)) is None:
            return True
        kept = [n for n, source in enumerate(order) if n == source]
        before, after = self._rows(self.original, kept), self._rows(changed, kept)
        if len(before) != len(after):  # A mask has left no row for one of the model's losses.
            return True
        if batches.lengths(before) != batches.lengths(after):
            return False
        # Where rows move or shapes change, kernels round differently, and bits show nothing.
        assert self.forward.trace is not None
        if self.forward.trace.is_routed or changed.size != self.original.size:
            return True
        return all(map(identical, before, after))

    def _follows_rotation(self) -> bool:
        """Rotates the samples. The rows must then resemble the rotated rows more than the old."""
        numbers = list(range(self.count))
        order = [*numbers[1:], 0]
        if self.forward.run.is_random or (rotated := self._run(order)) is None:
            return True
        rows = (
            self._rows(rotated, numbers),
            self._rows(self.original, order),
            self._rows(self.original, numbers),
        )
        return all(
            _distance(found, moved) <= _distance(found, unmoved)
            for found, moved, unmoved in zip(*rows, strict=True)
            if found.shape == moved.shape
        )


def _distance(first: Tensor, second: Tensor) -> float:
    difference = widened(first.to_dense() + 0.0) - widened(second.to_dense() + 0.0)
    return float(difference.nan_to_num(0, 0, 0).abs().sum())
