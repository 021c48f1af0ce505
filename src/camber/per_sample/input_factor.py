"""The input factor A of a Kronecker product, for KFAC, KFLR, EKFAC, KFRA and averaged Hessians.

A linear map sees N samples at T positions. Each position has G groups of I inputs. A *row* is the
input a at one position of one sample, and A is a mean of the outer products a aᵀ.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from camber.linalg.kronecker.assembly import with_bias_input
from camber.linalg.kronecker.root import Root
from camber.per_sample.lookup import Lookup
from camber.per_sample.moments import SecondMoment, add_overlapping_patches, overlap_pays
from camber.per_sample.views import StridedView
from camber.per_sample.workspace import Workspace

Use = tuple[Any, Tensor | None]
"""One call of the map: its inputs, and an (N, T) mask of the rows that count or `None` for all.

The inputs are (N, T, G, I) `Inputs` or, for an embedding, the (N, T) indices.
"""


@dataclass(frozen=True)
class InputFactor:
    """The running sums behind A. They are updated in place.

    Attributes:
        moment: Σ a aᵀ.
        count: () the number that A divides that sum by.
        total: (G, I) Σ a, if a bias may join the weight's block. A bias's input is always 1.
    """

    moment: SecondMoment
    count: Tensor
    total: Tensor | None = None

    def add(self, uses: Sequence[Use], sharing: str, workspace: Workspace) -> None:
        """Adds one micro-batch.

        Args:
            sharing: How positions count. `"expand"`: each is a row of its own. `"reduce"`: a
                sample's mean over them is one row. `"backpack"`: their outer products are summed,
                and the sum is divided by N alone.
        """
        first = uses[0][0]
        count, shares = _count_rows(uses, sharing, workspace.like)
        self.count.add_(count)
        if isinstance(first, Tensor):
            self._add_lookups(uses, shares, workspace)
        elif shares is not None:
            means = workspace.like.new_zeros(first.shape[0], 1, *first.shape[2:])
            for chunk, rows in _masked(uses, workspace):
                means[chunk, 0] += rows.sum(1) * shares[chunk, None, None]
            self._add_rows(means)
        elif self.moment.is_dense and self.total is None and all(map(_overlaps, uses)):
            for patches, _ in uses:
                add_overlapping_patches(self.moment.matrix(), patches, workspace)
        else:
            for _, rows in _masked(uses, workspace):
                self._add_rows(rows)

    def _add_rows(self, rows: Tensor) -> None:
        self.moment.add(rows)
        if self.total is not None:
            self.total.add_(rows.sum((0, 1)))

    def _add_lookups(
        self, uses: Sequence[Use], shares: Tensor | None, workspace: Workspace
    ) -> None:
        """An embedding's inputs are one-hot, and only the diagonal of their A is kept."""
        diagonal, indices = self.moment.matrix()[0], torch.cat([own for own, _ in uses], 1)
        ones = torch.cat([torch.ones_like(own) if m is None else m for own, m in uses], 1)
        if shares is None:
            # Counting from zero keeps each increment of 1 above the rounding of a large total.
            counts = torch.zeros_like(diagonal)
            diagonal += counts.index_add_(0, indices.flatten(), ones.flatten().to(diagonal))
        else:
            view, weights = StridedView.whole((len(diagonal), 1)), ones * shares[:, None]
            diagonal += Lookup(view, workspace, weights[..., None], indices).squares()[:, 0]

    def merge(self, other: "InputFactor") -> None:
        """Adds the sums of another micro-batch."""
        self.moment.merge(other.moment)
        self.count.add_(other.count)
        if self.total is not None and other.total is not None:
            self.total.add_(other.total)

    def finish(
        self,
        *,
        with_bias: bool,
        widest: int,
        reorder: Callable[[Tensor, int], Tensor] = lambda tensor, axes: tensor,
    ) -> Tensor | Root:
        """A, as (G, I, I) matrices, their (G, I) diagonals or a low-rank root. It uses the sums up.

        Args:
            with_bias: Append a row and a column for the bias.
            widest: If that makes A wider than this, only its diagonal is returned.
            reorder: Permutes the given number of last axes into the order of the weight's entries.
        """
        count = self.count.clamp(min=1)
        factor = self.moment.finish(1 / count)
        if isinstance(factor, Root):
            factor = replace(factor, rows=reorder(factor.rows, 1))
        else:
            factor = reorder(factor, factor.ndim - 1)
        if not with_bias:
            return factor
        mean = None if self.total is None else reorder(self.total, 1) / count
        return with_bias_input(factor, mean, widest)


def _count_rows(
    uses: Sequence[Use], sharing: str, like: Tensor
) -> tuple[Tensor | int, Tensor | None]:
    """How many rows A averages. Under `"reduce"`, also 1 / each sample's number of rows, (N,)."""
    samples = uses[0][0].shape[0]
    if sharing == "backpack":
        return samples, None
    unmasked = sum(inputs.shape[1] for inputs, mask in uses if mask is None)
    masked = [mask.sum(1) for _, mask in uses if mask is not None]
    if sharing == "expand":
        return sum((counts.sum() for counts in masked), samples * unmasked), None
    counts = sum(masked, like.new_full((samples,), unmasked))
    return (counts > 0).sum(), 1 / counts.clamp(min=1)


def _overlaps(use: Use) -> bool:
    inputs, mask = use
    return mask is None and inputs.overlap and overlap_pays(inputs)


def _masked(uses: Sequence[Use], workspace: Workspace) -> Iterator[tuple[slice, Tensor]]:
    """The (n, T, G, I) inputs of n samples at a time, with zeros for padding."""
    for inputs, mask in uses:
        for chunk in inputs.chunks(workspace):
            rows = inputs[chunk]
            yield chunk, rows if mask is None else rows * mask[chunk, :, None, None]
