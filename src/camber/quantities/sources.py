"""Sources of cotangents for the output. Quantities with one source share its backward passes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from camber.objective.losses.base import SignedCotangent
from camber.runtime.micro_batch import MicroBatch


@dataclass(frozen=True)
class Source(ABC):
    @abstractmethod
    def cotangents(self, micro_batch: MicroBatch) -> Iterator[SignedCotangent]:
        """On the scale of the summed loss."""

    @abstractmethod
    def count(self, micro_batch: MicroBatch) -> int:
        """About how many there are."""


@dataclass(frozen=True)
class LossGradient(Source):
    def cotangents(self, micro_batch: MicroBatch) -> Iterator[SignedCotangent]:
        micro_batch.loss.require_no_bypass()
        yield 1, micro_batch.loss.gradient()

    def count(self, micro_batch: MicroBatch) -> int:
        return 1


@dataclass(frozen=True)
class SqrtHessian(Source):
    """The columns of a square root of the loss Hessian: exact, or from Monte-Carlo `samples`."""

    samples: int | None = None

    def cotangents(self, micro_batch: MicroBatch) -> Iterator[SignedCotangent]:
        if self.samples is None:
            return micro_batch.loss.sqrt_hessian()
        return micro_batch.loss.sampled_sqrt_hessian(self.samples, micro_batch.generator())

    def count(self, micro_batch: MicroBatch) -> int:
        return self.samples or micro_batch.loss.column_count()
