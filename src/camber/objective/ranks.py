"""The sum over batches and ranks: counts, and one all-reduce that also carries failures."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from camber.base.errors import CamberError
from camber.objective.losses.base import BatchLoss

Sums = dict[Any, Tensor]

_LIMB = 4096  # counts travel in two parts, so that float32 sums them exactly


@dataclass(frozen=True)
class Tally:
    """How many samples and terms there are, and what a mean divides by."""

    samples: int = 0
    weight: float = 0.0
    terms: float = 0.0
    reduction: str | None = None

    def plus(self, loss: BatchLoss) -> "Tally":
        if self.reduction not in (None, loss.reduction):
            raise CamberError("The loss is a mean on some batches and a sum on others.")
        counts = (self.samples + loss.samples, self.weight + loss.weight, self.terms + loss.terms)
        return Tally(*counts, loss.reduction)

    @property
    def scale(self) -> float:
        """The objective, less its penalty, is this times the sum of all totals."""
        return 1 / self.weight if self.reduction == "mean" else 1.0

    @property
    def sample_scale(self) -> float:
        """ℓₙ is this times the sample's total."""
        return self.samples / self.weight if self.reduction == "mean" else 1.0

    @property
    def square_scale(self) -> float:
        """The mean of the squares of the ∇ℓₙ is this times the sum of those of the totals."""
        return self.sample_scale**2 / self.samples

    @property
    def term_scale(self) -> float:
        """The loss of a term that counts as a sample is this times the term."""
        return self.terms / self.weight if self.reduction == "mean" else 1.0

    def require_data(self) -> None:
        if not self.samples:
            raise CamberError("The data is empty: it gave no sample.")
        if not self.terms or (self.reduction == "mean" and not self.weight):
            raise CamberError("No target counts: all are ignored or have weight zero.")


def rank(group: Any) -> int:
    return 0 if group is None else dist.get_rank(group)


def world_size(group: Any) -> int:
    return 1 if group is None else dist.get_world_size(group)


def gather(group: Any, item: Any) -> list[Any]:
    """Each rank's small Python object."""
    if group is None:
        return [item]
    items = [None] * world_size(group)
    dist.all_gather_object(items, item, group)
    return items


def checksum(tensors: list[Tensor]) -> int:
    """One byte that ranks with the same values agree on."""
    bits = (t.detach().flatten().view(torch.int16).sum(dtype=torch.int32) for t in tensors)
    return sum(map(int, bits)) % 251


def complete(group: Any, sums: Sums, failure: str | None, device: torch.device) -> Sums:
    """The same keys in the same order on each rank, with zeros where one has seen none."""
    forms = {key: (tuple(value.shape), value.dtype) for key, value in sums.items()}
    answers = gather(group, (forms, failure))
    for index, (_, message) in enumerate(answers):
        if message is not None and failure is None:
            raise CamberError(f"Rank {index} failed: {message}")
    everywhere = {key: form for forms, _ in answers for key, form in forms.items()}
    return {
        key: sums[key] if key in sums else torch.zeros(shape, dtype=dtype, device=device)
        for key, (shape, dtype) in everywhere.items()
    }


def all_reduce(
    group: Any, sums: Sums, tally: Tally, failed: bool, mark: int, like: Tensor
) -> tuple[Sums, Tally]:
    """Sums tensors and tallies over the ranks, in the type and on the device of `like`.

    Args:
        failed: Whether this rank's work raised. The other ranks then raise too.
        mark: The `checksum` of the parameters, which all ranks must share.
    """
    flags = [failed, tally.reduction == "mean", tally.reduction == "sum", mark, mark**2]
    header = like.new_tensor([*flags, *divmod(tally.samples, _LIMB), tally.weight, tally.terms])
    packed = torch.cat([header, *(value.flatten().to(like) for value in sums.values())])
    dist.all_reduce(packed, group=group)
    header, *parts = packed.split([len(header), *(value.numel() for value in sums.values())])
    failures, means, totals, marks, squares, high, low, weight, terms = header.tolist()
    if not failed:
        if failures:
            raise CamberError("Another rank failed; its own error names the cause.")
        if squares * world_size(group) != marks**2:
            raise CamberError("The ranks hold different parameter values. Broadcast them first.")
        if means and totals:
            raise CamberError("The loss is a mean on some ranks and a sum on others.")
    summed = {k: p.view(v.shape).to(v) for (k, v), p in zip(sums.items(), parts, strict=True)}
    tally = Tally(int(high) * _LIMB + int(low), weight, terms)
    return summed, replace(tally, reduction="mean" if means else "sum")
