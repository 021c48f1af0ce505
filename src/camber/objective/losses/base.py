"""What camber needs to know of the loss of one batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from camber.autograd.hooks import before_hooks
from camber.base.errors import CamberError

SignedCotangent = tuple[int, Tensor]
"""A sign and a cotangent of the output: one column of a square root of the loss Hessian.

Within each sample, the outer products of all columns, each with its sign, sum to that Hessian.
"""
Factors = Iterator[tuple[Tensor, Tensor]]
"""Pairs of (R, T) scales and (R, T, C) vectors f. A block of the Hessian is Σ scale · f fᵀ."""

_DRAWN_TOGETHER = 2**16  # In entries.


class BatchLoss(ABC):
    """The loss of one batch, before a mean divides it.

    Attributes:
        output: The tensor at which the GGN is split, with rows along axis 0.
        total: The sum of all terms.
        weight: What a mean divides `total` by.
        terms: How many terms count.
        samples: N.
        owner: (R,) the sample of each row of `output`, or `None` if rows are not one sample's.
        shared: Marks the entries of `output` that are a sample's share of a term of all samples.
        bypass: Whether parameters reach `total` other than through `output`.
        coupling: Why the samples affect each other through this loss, if they do.
        is_reduction_known: Whether `reduction` was given or shown. If not, it is "mean".
        as_function: The same loss as a `GeneralLoss`, if it must be checked to add up.
    """

    output: Tensor
    total: Tensor
    weight: float
    terms: float
    reduction: str
    samples: int
    owner: Tensor | None = None
    shared: Tensor | None = None
    bypass = False
    coupling: str | None = None
    is_reduction_known = True
    as_function: Any = None

    @property
    def is_weighed(self) -> bool:
        """Whether its reduction and weight are known. If not, `Weighting` finds them."""
        return hasattr(self, "weight") and self.as_function is None

    def weigh(self, reduction: str, weight: float) -> None:
        self.reduction, self.weight, self.terms = reduction, weight, weight

    @abstractmethod
    def gradient(self) -> Tensor:
        """∂total/∂output, without a graph."""

    @abstractmethod
    def sample_totals(self) -> Tensor:
        """(N,) each sample's share of `total`."""

    @abstractmethod
    def hessian_times(self, tangent: Tensor) -> Tensor:
        """The GGN's loss Hessian times a tensor like `output`."""

    def joint_hessian(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """All that the loss reads as one tensor, and the product with the loss Hessian there."""
        return self.output, self.hessian_times

    @abstractmethod
    def sqrt_hessian(self) -> Iterator[SignedCotangent]:
        """The columns of an exact square root of the loss Hessian."""

    @abstractmethod
    def column_count(self) -> int:
        """How many columns `sqrt_hessian` gives at most."""

    @abstractmethod
    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        """Columns from `count` Monte-Carlo samples, which give the loss Hessian in expectation."""

    @abstractmethod
    def sum_by_term(self, entries: Tensor) -> Tensor:
        """Sums of a tensor like `output` within each term, shaped to broadcast against it."""

    def start(self, *, differentiable: bool = False) -> tuple[Tensor, Tensor]:
        """The tensor and the cotangent from which a backward pass gives ∇total."""
        if self.bypass or differentiable:
            return self.total, torch.ones_like(self.total)
        return self.output, self.gradient()

    @property
    def end(self) -> Tensor:
        """The last tensor that the user's own code computes on the way to the loss."""
        return self.total if self.bypass else self.output

    def require_no_bypass(self) -> None:
        if self.bypass:
            raise CamberError(
                "The loss reads parameters, or tensors that depend on them, other than through "
                "its arguments, so it cannot be split by sample at the output. Move a term of the "
                "parameters alone to `penalty`. Have `forward` return any other such tensor with "
                "the output, expanded to one row for each sample."
            )

    def owners(self) -> Tensor:
        """`owner`, or the refusal of what needs it."""
        if self.owner is None:
            raise CamberError(
                f"The output of shape {tuple(self.output.shape)} has no equal number of rows for "
                f"each of the batch's {self.samples} samples, so nothing can be computed per "
                "sample. Have `forward` return the samples along axis 0, and mask in the loss."
            )
        return self.owner

    def sum_by_sample(self, entries: Tensor) -> Tensor:
        """(N,) sums of a tensor whose rows are those of `output`."""
        owner = self.owners()
        rows = entries.reshape(len(entries), -1).sum(1)
        return rows.new_zeros(self.samples).index_add_(0, owner, rows)

    def spread(self, values: Tensor) -> Tensor:
        """(..., N) values, shaped to broadcast against `output`."""
        by_row = values.to(self.output.device)[..., self.owners()]
        return by_row.reshape(*by_row.shape, *[1] * (self.output.ndim - 1))


class BlockLoss(BatchLoss):
    """A loss whose Hessian in the output has a block of C × C for each row and position.

    A subclass sees the output as (R, T, C) and writes each block as Σⱼ scaleⱼ fⱼ fⱼᵀ.
    """

    @abstractmethod
    def factors(self) -> Factors:
        """The scales and the vectors fⱼ."""

    @abstractmethod
    def rank(self) -> int:
        """How many factors there are."""

    @abstractmethod
    def curved(self) -> Tensor:
        """(R, T) whether a block can be other than zero."""

    def as_output(self, blocks: Tensor) -> Tensor:
        return blocks.reshape(self.output.shape)

    def block_owners(self) -> Tensor:
        """(R,) the sample of each row of blocks."""
        return self.owners()

    @cached_property
    def _turns(self) -> Tensor:
        """(R, T) the place of each curved block among its sample's, or -1."""
        curved, owner = self.curved(), self.block_owners()
        order = owner.argsort(stable=True)
        counts = torch.zeros(self.samples, dtype=torch.long, device=owner.device)
        counts.index_add_(0, owner, curved.sum(1))
        running = torch.empty(curved.shape, dtype=torch.long, device=owner.device)
        running[order] = curved[order].flatten().cumsum(0).view(curved.shape)
        return torch.where(curved, running - 1 - (counts.cumsum(0) - counts)[owner, None], -1)

    def turn_count(self) -> int:
        """The most curved blocks that a sample has."""
        return int(self._turns.max()) + 1

    def column_count(self) -> int:
        return self.rank() * self.turn_count()

    def sqrt_hessian(self) -> Iterator[SignedCotangent]:
        return self.columns(self.factors())

    def columns(self, factors: Factors) -> Iterator[SignedCotangent]:
        """The columns of these `factors`, or of another factorisation of the same blocks."""
        # The blocks of one sample take turns. Those of different samples share a column.
        turns = self.turn_count()
        for scale, vectors in factors:
            for turn in range(turns):
                for sign, root in signed_roots(
                    scale * (self._turns == turn) if turns > 1 else scale
                ):
                    yield sign, self.as_output(root[..., None] * vectors)

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        """Each column adds up all the factors, with random signs."""
        for together in draw_counts(count, self.output):
            sums: dict[int, Tensor] = {}
            for scale, vectors in self.factors():
                bits = torch.randint(2, (together, *scale.shape), generator=generator, device="cpu")
                flips = (2 * bits - 1).to(scale)
                for sign, root in signed_roots(scale / count):
                    sums[sign] = sums.get(sign, 0) + (root * flips)[..., None] * vectors
            for sign, columns in sums.items():
                yield from ((sign, self.as_output(column)) for column in columns)


def draw_counts(count: int, output: Tensor) -> list[int]:
    """How many of `count` columns to draw at a time. Those of a small output share operations."""
    most = max(_DRAWN_TOGETHER // max(output.numel(), 1), 1)
    return [min(most, count - start) for start in range(0, count, most)]


def signed_roots(scale: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The roots of the positive part of `scale` and, if there is one, of the negative part."""
    if scale.numel() and float(scale.min()) < 0:
        yield from ((sign, (sign * scale).clamp_(min=0).sqrt_()) for sign in (1, -1))
    else:
        yield 1, scale.sqrt()


class KnownLoss(BlockLoss):
    """One call of a `torch.nn.functional` loss.

    Args:
        output: The call's input.
        values: Its result under `reduction="none"`.
    """

    def __init__(self, output: Tensor, values: Tensor, weight: float, terms: float) -> None:
        self.output, self.values, self.total = output, values, values.sum()
        self.weight, self.terms = weight, terms

    @staticmethod
    @abstractmethod
    def accepts(input: Tensor, target: Tensor) -> bool:
        """Whether the closed forms cover these shapes."""

    def gradient(self) -> Tensor:
        found = before_hooks(self.total, [get_gradient_edge(self.output)])[0]
        return torch.zeros_like(self.output) if found is None else found

    def sample_totals(self) -> Tensor:
        return self.sum_by_sample(self.values.detach())


def folded_owner(output: Tensor, samples: int) -> Tensor | None:
    """The owners of rows that lie sample by sample, to be read only."""
    if output.ndim == 0 or output.shape[0] == 0 or output.shape[0] % samples:
        return None
    return _in_runs(output.shape[0], samples, output.device)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _in_runs(rows: int, samples: int, device: torch.device) -> Tensor:
    return torch.arange(rows, device=device) // (rows // samples)
