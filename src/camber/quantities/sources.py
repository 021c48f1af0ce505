"""Sources of output cotangents. Quantities with the same source share its backward passes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from camber.objective.evaluation import Piece
from camber.objective.losses.base import Column


@dataclass(frozen=True)
class Source(ABC):
    @abstractmethod
    def columns(self, piece: Piece) -> Iterator[Column]:
        """Signed cotangents, on the scale of the piece's total."""

    @abstractmethod
    def count(self, piece: Piece) -> int:
        """About how many there are."""


@dataclass(frozen=True)
class LossGradient(Source):
    def columns(self, piece: Piece) -> Iterator[Column]:
        piece.loss.require_no_bypass()
        yield 1, piece.loss.gradient()

    def count(self, piece: Piece) -> int:
        return 1


@dataclass(frozen=True)
class Roots(Source):
    """The columns of a square root of the loss Hessian."""

    def columns(self, piece: Piece) -> Iterator[Column]:
        return piece.loss.roots()

    def count(self, piece: Piece) -> int:
        return piece.loss.root_count()


@dataclass(frozen=True)
class RootsAlongGradient(Roots):
    """A root whose first column also gives the gradient, which saves that its backward pass."""

    def columns(self, piece: Piece) -> Iterator[Column]:
        return piece.loss.roots_along_gradient() if piece.scales_by_sample else piece.loss.roots()


@dataclass(frozen=True)
class Draws(Source):
    """Monte-Carlo columns: those of `GGN(objective, samples)`."""

    samples: int

    def columns(self, piece: Piece) -> Iterator[Column]:
        return piece.loss.draws(self.samples, piece.generator())

    def count(self, piece: Piece) -> int:
        return self.samples


def loss_hessian(samples: int | None) -> Source:
    return Roots() if samples is None else Draws(samples)
