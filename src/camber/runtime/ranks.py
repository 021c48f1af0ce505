"""The sum over batches and ranks: counts, and one all-reduce that also carries failures."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from camber.autograd.fsdp import is_dtensor
from camber.autograd.tensors import noise_like, rounding, widened
from camber.base.errors import CamberError
from camber.objective.losses.base import BatchLoss

Result = TypeVar("Result")
Sums = dict[Any, Tensor]

_REDUCTIONS = (None, "mean", "sum")
_FIELDS, _SKETCH = 8, 4  # The numbers that a rank reports, and those that stand for its vector.


class EmptyData(CamberError):
    """No rank has a sample."""


class OutOfMemory(CamberError):
    """A pass ran out of memory. With a `group`, all ranks raise it at the end of that pass.

    Attributes:
        samples: How many the rank that failed was running at once.
    """

    def __init__(self, samples: int = 1) -> None:
        super().__init__(
            f"The device ran out of memory with {samples} sample{'s' * (samples != 1)} at once. "
            "Lower `micro_batch` or `memory`, use smaller batches, or free some of its memory."
        )
        self.samples = samples


@dataclass(frozen=True)
class Counts:
    """What a pass has counted.

    Attributes:
        weight: What a mean divides by.
        terms: How many terms of the loss count, such as tokens.
        uses_parameters: Whether the loss depends on some chosen parameter.
        nonlinear: The user's code in a backward pass that was not linear in its cotangent, if any.
    """

    samples: int = 0
    weight: float = 0.0
    terms: float = 0.0
    reduction: str | None = None
    uses_parameters: bool = False
    nonlinear: str | None = None
    is_reduction_known: bool = True

    def plus(self, loss: BatchLoss, uses_parameters: bool = True) -> "Counts":
        if self.reduction not in (None, loss.reduction):
            raise CamberError("The loss is a mean on some batches and a sum on others.")
        counts = (self.samples + loss.samples, self.weight + loss.weight, self.terms + loss.terms)
        return Counts(*counts, loss.reduction, uses_parameters, None, loss.is_reduction_known)

    @property
    def scale(self) -> float:
        """The objective, less its penalty, is this times the summed loss."""
        return 1 / self.weight if self.reduction == "mean" else 1.0

    @property
    def sample_scale(self) -> float:
        """ℓₙ is this times the sample's share of the summed loss."""
        if not self.is_reduction_known:
            raise CamberError(
                "camber cannot tell whether this loss is a mean or a sum, as it does not run alike "
                "on parts of a batch. That sets the scale of per-sample results. Pass `reduction`."
            )
        return self.samples / self.weight if self.reduction == "mean" else 1.0

    @property
    def square_scale(self) -> float:
        """meanₙ gₙ² is this times the sum of the squared gradients of those shares."""
        return self.sample_scale**2 / self.samples

    @property
    def term_scale(self) -> float:
        """`sample_scale`, where each term of the loss counts as a sample."""
        return self.terms / self.weight if self.reduction == "mean" else 1.0

    def require_data(self) -> None:
        if not self.samples:
            raise EmptyData("The data is empty: it gave no sample.")
        if not self.terms or (self.reduction == "mean" and not self.weight):
            raise CamberError("No target counts: all are ignored or have weight zero.")

    def require_linear(self, what: str) -> None:
        if self.nonlinear:
            raise CamberError(
                f"{what} is not defined for this model: {self.nonlinear} changes gradients in a "
                "way that is not linear, as clipping does. Remove it, or use Gradient alone."
            )


def rank(group: Any) -> int:
    return 0 if group is None else dist.get_rank(group)


def world_size(group: Any) -> int:
    return 1 if group is None else dist.get_world_size(group)


def gather(group: Any, item: Any) -> list[Any]:
    """Each rank's small Python object."""
    if group is None:
        return [item]
    items = [None] * world_size(group)
    with communicating():
        dist.all_gather_object(items, item, group)
    return items


def together(group: Any, function: Callable[[], Result]) -> list[Result]:
    """What the function returns on each rank. If it raises on one, all raise."""
    try:
        own = function()
    except Exception as error:
        gather(group, (None, f"{type(error).__name__}: {error}"))
        raise
    answers = gather(group, (own, None))
    for index, (_, failure) in enumerate(answers):
        if failure is not None:
            raise CamberError(f"Rank {index} failed: {failure}")
    return [answer for answer, _ in answers]


@contextmanager
def communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CamberError(
            f"Another rank did not answer. Was it killed, or does it make other calls? {error}"
        ) from error


def checksum(model: nn.Module) -> int:
    """32 bits of the parameters, and of the stored buffers of the modules in evaluation mode."""
    stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    frozen = (b for m in model.modules() if not m.training for b in m.buffers(recurse=False))
    found = 0
    for tensor in (*model.parameters(), *(buffer for buffer in frozen if id(buffer) in stored)):
        if is_dtensor(tensor):  # Each rank has another shard.
            continue
        values = tensor.detach().cpu().to_dense().contiguous().view(-1)
        found = zlib.crc32(values.view(torch.uint8).numpy().data, found)
    return found


class Ranks:
    """The processes that share one job. Without a `group`, every method does nothing.

    Args:
        like: A tensor of the type and on the device in which sums travel.
    """

    def __init__(self, group: Any, model: nn.Module, like: Tensor) -> None:
        self.group, self._model, self._like = group, model, like

    @cached_property
    def _checksum(self) -> int:
        return checksum(self._model)

    @contextmanager
    def failing_together(self, zeros: Callable[[], Sums] | None = None) -> Iterator[None]:
        """Passes an error on to the other ranks, in the call that they wait in for this one.

        That is `sum` if the sums have known shapes, which `zeros` then gives, and else `complete`.
        """
        try:
            yield
        except Exception as error:
            code = error.samples if isinstance(error, OutOfMemory) else -1
            if self.group is not None and zeros is not None:
                self._exchange(zeros(), [1.0] + [0.0] * (_FIELDS + _SKETCH - 1))
            answers = gather(self.group, ({}, code, f"{type(error).__name__}: {error}"))
            if code > 0 and self.group is not None:
                _raise_for(answers)  # The ranks try again only if all do, and in the same way.
            raise

    def complete(self, sums: Sums) -> Sums:
        """The same keys in the same order on each rank, with zeros where one has seen none."""
        if self.group is None:
            return sums
        shapes = {key: (tuple(value.shape), value.dtype) for key, value in sums.items()}
        answers = gather(self.group, (shapes, 0, None))
        _raise_for(answers)
        return {
            key: sums[key] if key in sums else self._like.new_zeros(shape, dtype=dtype)
            for shapes, *_ in answers
            for key, (shape, dtype) in shapes.items()
        }

    def total(self, sums: Sums) -> Sums:
        """A further sum over the ranks, after a pass. All must give the same keys and shapes."""
        return self.sum(sums, Counts())[0]

    def sum(self, sums: Sums, counts: Counts, vector: Tensor | None = None) -> tuple[Sums, Counts]:
        """Sums tensors and counts. The ranks must hold the same model, and the same `vector`."""
        if self.group is None:
            return sums, counts
        flags = [
            _REDUCTIONS.index(counts.reduction),
            counts.uses_parameters,
            bool(counts.nonlinear),
        ]
        own = [0, self._checksum, counts.samples, counts.weight, counts.terms, *flags]
        sums, reports = self._exchange(sums, [*own, *_sketch(vector)])
        failed, checksums, samples, weights, terms, reductions, used, nonlinear = reports.T[
            :_FIELDS
        ]
        sketches, kinds = reports[:, _FIELDS:], {int(code) for code in reductions} - {0}
        if failed.any():
            _raise_for(gather(self.group, ({}, 0, None)))
        if len(set(checksums)) > 1:
            raise CamberError(
                "The ranks hold different parameter values or buffers. Broadcast them first."
            )
        # Processors may round one computation differently, which does no harm.
        if np.ptp(sketches, 0).max() > rounding(torch.float32) * np.abs(sketches).max():
            raise CamberError(
                "The ranks multiply different vectors. Broadcast one, or seed them alike."
            )
        if len(kinds) > 1:
            raise CamberError("The loss is a mean on some ranks and a sum on others.")
        fault = counts.nonlinear or ("a hook or a custom backward" if nonlinear.any() else None)
        totals = int(samples.sum()), float(weights.sum()), float(terms.sum())
        return sums, Counts(*totals, _REDUCTIONS[max(kinds, default=0)], bool(used.any()), fault)

    def _exchange(self, sums: Sums, report: list[float]) -> tuple[Sums, np.ndarray]:
        """One all-reduce. Each rank's report has its own row, and travels in 16-bit parts."""
        rows = np.zeros((world_size(self.group), len(report)))
        rows[rank(self.group)] = report
        header = self._like.new_tensor(rows.view(np.uint16).ravel().tolist())
        packed = torch.cat([header, *(value.flatten().to(self._like) for value in sums.values())])
        with communicating():
            dist.all_reduce(packed, group=self.group)
        header, *parts = packed.split([len(header), *(value.numel() for value in sums.values())])
        summed = {k: p.view(v.shape).to(v) for (k, v), p in zip(sums.items(), parts, strict=True)}
        return summed, np.array(header.tolist(), np.uint16).view(np.float64).reshape(rows.shape)


def _raise_for(answers: list[tuple[Any, int, str | None]]) -> None:
    """A rank's code is 0, or the samples at which it ran out of memory, or -1 for another error."""
    for index, (_, code, message) in enumerate(answers):
        if code < 0:
            raise CamberError(f"Rank {index} failed: {message}")
    if samples := max(code for _, code, _ in answers):
        raise OutOfMemory(samples)


def _sketch(vector: Tensor | None) -> list[float]:
    """A few random projections, which differ if two vectors do."""
    if vector is None:
        return [0.0] * _SKETCH
    flat = widened(vector.detach().flatten())
    rows = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH)
    return (rows * noise_like(rows)).sum(0).tolist()
