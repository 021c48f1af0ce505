"""The Gram matrix of the per-sample gradients."""

from collections.abc import Callable, Collection

from torch import Tensor

from camber.base.quantities import SampleGram
from camber.capture.capture import Capture, Gradients
from camber.capture.stacking import Stacker
from camber.per_sample.pairing import Pairing
from camber.quantities.job import Job
from camber.quantities.reducer import Column, Reducer, SumOverRanks, reduces
from camber.quantities.sources import LossGradient
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts


@reduces(SampleGram)
class GramReducer(Reducer):
    """Feeds a `Pairing`, in as many passes over the data as that needs."""

    source = LossGradient()

    def __init__(self, quantity: SampleGram, job: Job) -> None:
        super().__init__(quantity, job)
        self._require_fit(job.expected_samples or 0)
        self._pairing = Pairing(job.workspace)
        self._stacker: Stacker | None = None

    def _require_fit(self, count: int) -> None:
        self.job.require_fit(f"SampleGram of {count:,} samples", count**2, "Use fewer samples.")

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        self._require_fit(micro_batch.offset + micro_batch.samples)
        first = self._pairing.skip(micro_batch.samples, 1)
        if first == micro_batch.samples:
            return ()
        self._stacker = Stacker(capture(), 1, first)
        return self.job.parameters

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        assert self._stacker is not None
        self._stacker.add(0, gradients)

    def end(self, micro_batch: MicroBatch) -> None:
        def again() -> list[Tensor]:
            return [cotangent for _, cotangent in LossGradient().cotangents(micro_batch)]

        stacker, self._stacker = self._stacker, None
        for samples, stacks in stacker.pieces(again, is_fed=True) if stacker else ():
            self._pairing.add(samples, 1, stacks)
            del stacks  # They must be gone before the next are made.

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        super().merge(counts, sum_over_ranks)
        unfinished = {"ranks": self.job.like.new_tensor(not self._pairing.end_pass())}
        if is_unfinished := bool(sum_over_ranks(unfinished)["ranks"]):  # Ranks pass together.
            self._pairing.start_pass()
        return not is_unfinished

    def finalize(self, counts: Counts) -> Tensor:
        return self._pairing.result().mul_(counts.sample_scale**2)
