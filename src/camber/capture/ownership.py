"""Which rows of a node's output belong to which sample: the row-to-sample map.

A trace that has proved the samples apart gives the answer. Otherwise it is found by an exact probe
on this very graph. A cotangent is sent back for each of a few subsets of the samples, with zeros
for the others. A row that belongs to one sample is then nonzero for just the subsets that hold it.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import (
    BATCH_NORMS,
    Consumers,
    Node,
    downstream,
    is_custom,
    kind,
    output_shape,
)
from camber.autograd.hooks import OwnHook, hooked_nodes
from camber.autograd.tensors import noise_like
from camber.capture.backward import visit_cotangents
from camber.runtime.micro_batch import MicroBatch
from camber.tracing.codes import separating_subsets
from camber.tracing.labels import Axis, One

Rows = tuple[Node, tuple[int, ...]]
"""A node, and the axes of its output that run over rows."""


@dataclass(frozen=True, eq=False)
class RowOwners:
    """Row r belongs to sample (r // inner) % N, unless an `index` lists each sample's rows.

    Attributes:
        index: (N, T) row numbers, filled up with zeros where `valid` is false.
        is_certain: Whether it also holds for the rows that no cotangent reached in a probe.
    """

    samples: int
    inner: int
    index: Tensor | None = None
    valid: Tensor | None = None
    is_certain: bool = True

    def by_sample(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """A tensor whose first `axes` axes run over the rows, as (N, T, …)."""
        rest, rows = tensor.shape[axes:], math.prod(tensor.shape[:axes])
        if self.index is not None and self.valid is not None:
            picked = tensor.reshape(rows, *rest)[self.index.to(tensor.device)]
            missing = ~self.valid.to(tensor.device)
            return picked.masked_fill_(missing.view(*missing.shape, *[1] * len(rest)), 0)
        if rows != self.samples * self.inner:
            tensor = tensor.reshape(-1, self.samples, self.inner, *rest).transpose(0, 1)
        return tensor.reshape(self.samples, rows // self.samples, *rest)


def rows_first(tensor: Tensor, axes: tuple[int, ...], leading: int = 0) -> Tensor:
    """Moves the row `axes` to the front, behind `leading` others."""
    if axes == tuple(range(len(axes))):
        return tensor
    return tensor.movedim([leading + a for a in axes], [leading + i for i in range(len(axes))])


def row_count(rows: Rows) -> int:
    shape = output_shape(rows[0])
    return math.prod(shape[axis] for axis in rows[1])


class Ownership:
    """The owners of rows in one graph. `None` stands for rows that serve several samples."""

    def __init__(self, micro_batch: MicroBatch, consumers: Consumers, samples: int) -> None:
        self._micro_batch, self._consumers = micro_batch, consumers
        self._samples, self._labels = samples, micro_batch.labels
        # Labels describe the forward pass. The user's code in the backward pass may still mix rows.
        inner = {node: inputs for node, inputs in micro_batch.graph.items() if inputs}
        if self._labels is not None and (
            any(map(is_custom, inner)) or (micro_batch.may_have_hooks and any(hooked_nodes(inner)))
        ):
            self._labels = None
        self._probed: dict[Rows, RowOwners | None] = {}
        self._questions: dict[Rows, None] = {}
        self._by_sample: set[Node] = set()

    def ask(self, rows: Rows) -> bool:
        """Whether `owners` knows the answer. If not, it will after the next `probe`."""
        if self._labels is None and self._samples > 1 and rows not in self._probed:
            self._questions[rows] = None
        return rows not in self._questions

    def owners(self, rows: Rows) -> RowOwners | None:
        if self._samples == 1:
            return RowOwners(1, row_count(rows))
        if self._labels is None:
            return self._probed[rows]
        (node, axes), label = rows, self._labels.get(rows[0])
        if isinstance(label, One):
            owner = torch.full((row_count(rows),), label.sample, device="cpu")
            return _describe(owner, torch.ones_like(owner, dtype=torch.bool), self._samples)
        if not isinstance(label, Axis) or label.dim not in axes:
            return None
        later = math.prod(output_shape(node)[axis] for axis in axes if axis > label.dim)
        return RowOwners(self._samples, label.inner * later)

    def varies_by_sample(self, node: Node) -> bool:
        """Whether the node's output is known to have rows for each sample."""
        return node in (self._by_sample if self._labels is None else self._labels)

    def probe(self) -> None:
        """Answers the open questions, with a few backward passes for all of them."""
        questions, self._questions = list(self._questions), {}
        if not questions:
            return
        subsets, loss = separating_subsets(self._samples), self._micro_batch.loss
        # Each subset has a bit. The bits of a row's subsets are its code.
        bits = 2 ** torch.arange(len(subsets), device="cpu")
        codes = {
            rows: loss.output.new_zeros(row_count(rows), dtype=torch.long) for rows in questions
        }
        axes: dict[Node, list[tuple[int, ...]]] = {}
        for node, own in questions:
            axes.setdefault(node, []).append(own)
        noise = noise_like(loss.output)
        probe = noise if loss.shared is None else noise * ~loss.shared
        probes = (probe * loss.spread(subset) for subset in subsets)
        with self._micro_batch.linearity.paused(), self._batch_norms_row_by_row():
            # A term of all samples is split by row, so it needs an owner for each row it reaches.
            for index, own_probe in enumerate(chain(probes, _shared_part(noise, loss.shared))):

                def note(node: Node, cotangent: Tensor | None, bit: int = 2**index) -> None:
                    for own in () if cotangent is None else axes[node]:
                        code = codes[node, own]
                        nonzero = rows_first(cotangent.to_dense() != 0, own).reshape(len(code), -1)  # type: ignore[union-attr]
                        code.add_(nonzero.any(1).to(code), alpha=bit)

                visit_cotangents(loss.output, own_probe, axes, self._consumers, note)
        of_samples = (bits[:, None] * subsets).sum(0)
        self._probed |= {
            rows: _decode(code.cpu(), of_samples, 2 ** len(subsets)) for rows, code in codes.items()
        }
        separate = {node for (node, _), found in self._probed.items() if found and found.is_certain}
        self._by_sample = separate | downstream(self._consumers, separate)

    @contextmanager
    def _batch_norms_row_by_row(self) -> Iterator[None]:
        """Under `coupled="approximate"`, a row keeps its owner through a batch norm."""

        def pass_through(inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Any:
            return None if inputs[0] is None else (outputs[0], *inputs[1:])

        with ExitStack() as stack:
            for node in self._micro_batch.graph if self._micro_batch.coupling else ():
                if kind(node) in BATCH_NORMS:
                    stack.callback(node.register_hook(OwnHook(pass_through)).remove)
            yield


def _shared_part(noise: Tensor, shared: Tensor | None) -> list[Tensor]:
    return [] if shared is None else [noise * shared]


def _decode(codes: Tensor, of_samples: Tensor, shared_bit: int) -> RowOwners | None:
    """A row that serves two samples has the bits of both, which is no sample's code."""
    codes = torch.where(codes > shared_bit, codes - shared_bit, codes)
    known, order = of_samples.sort()
    owner = order[torch.searchsorted(known, codes).clamp_(max=len(known) - 1)]
    is_reached = codes != 0
    is_own = torch.equal(of_samples[owner][is_reached], codes[is_reached])
    return _describe(owner, is_reached, len(of_samples)) if is_own else None


def _describe(owner: Tensor, is_reached: Tensor, samples: int) -> RowOwners:
    """As a regular pattern, if one fits the rows that were reached. The others have no gradient."""
    rows, found = len(owner), owner[is_reached]
    places = is_reached.nonzero()[:, 0]
    each = 0 if rows % samples else rows // samples
    sizes = [inner for inner in range(each, 0, -1) if each % inner == 0]
    fitting = [inner for inner in sizes if torch.equal(places // inner % samples, found)]
    counts = found.bincount(minlength=samples)
    if fitting:
        is_seen = int(counts.count_nonzero()) > samples // 2  # Dead units may silence some samples.
        return RowOwners(samples, fitting[0], is_certain=len(fitting) == 1 and is_seen)
    valid = torch.arange(max(int(counts.max()), 1), device="cpu") < counts[:, None]
    index = torch.zeros_like(valid, dtype=torch.long)
    index[valid] = places[found.argsort(stable=True)]
    return RowOwners(samples, 0, index, valid, is_certain=bool(is_reached.all()))
