"""The Gram matrix of the per-sample gradients."""

from torch import Tensor

from camber.base.quantities import SampleGram
from camber.capture.capture import Gradients
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer, SumOverRanks, reduces
from camber.quantities.sources import LossGradient
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts


@reduces(SampleGram)
class GramReducer(Reducer):
    """Holds as many samples as fit, in factored form, and pairs them with all that follow.

    Further passes do the same for the samples that did not fit.
    """

    source, streams = LossGradient(), False

    def __init__(self, quantity: SampleGram, job: Job) -> None:
        super().__init__(quantity, job)
        self._require_fit(job.expected_samples or 0)
        self._blocks: list[tuple[int, int, Tensor]] = []  # Each has its first row and column.
        self._held: dict[int, Gradients] = {}  # By the position of their first sample.
        self._samples = self._held_entries = 0
        self._next = 0  # The first sample that has not been held yet.

    def _require_fit(self, count: int) -> None:
        self.job.require_fit(f"SampleGram of {count:,} samples", count**2, "Use fewer samples.")

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        offset, samples = micro_batch.offset, micro_batch.samples
        self._samples = max(self._samples, offset + samples)
        self._require_fit(self._samples)
        if (
            offset <= self._next < offset + samples
            and self._hold(micro_batch, gradients) == samples
        ):
            gradients = self._held[offset]
        for start, held in self._held.items():
            if shared := [name for name in gradients if name in held]:
                terms = (held[name].inner(gradients[name]) for name in shared)
                self._blocks.append((start, offset, sum(terms, next(terms))))

    def _hold(self, micro_batch: MicroBatch, gradients: Gradients) -> int:
        """Keeps the next samples that fit, at least one in a pass, and returns how many."""
        first = self._next - micro_batch.offset
        each = max(sum(gradient.compact_entries for gradient in gradients.values()), 1)
        room = self.job.workspace.memory // (2 * self.job.like.element_size()) - self._held_entries
        count = min(max(room // each, 0 if self._held else 1), micro_batch.samples - first)
        if count:
            chosen = slice(first, first + count)
            self._held[self._next] = {name: g.compact(chosen) for name, g in gradients.items()}
            self._next, self._held_entries = self._next + count, self._held_entries + count * each
        return count

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        super().merge(counts, sum_over_ranks)
        self._held, self._held_entries = {}, 0
        left = {"samples": self.job.like.new_tensor(self._samples - self._next)}
        return not sum_over_ranks(left)["samples"]  # The ranks make their passes together.

    def finalize(self, counts: Counts) -> Tensor:
        gram = self.job.like.new_zeros(self._samples, self._samples)
        for row, column, block in self._blocks:
            rows, columns = slice(row, row + len(block)), slice(column, column + block.shape[1])
            gram[rows, columns], gram[columns, rows] = block, block.T
            if column <= row:  # Samples have met themselves, and the two sides round differently.
                gram[rows, rows] = (gram[rows, rows] + gram[rows, rows].T) / 2
        return gram.mul_(counts.sample_scale**2)
