"""Gathers the per-sample gradients of several backward passes, for as many samples as fit."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from camber.base.memory import require_fit
from camber.capture.capture import Capture, Gradients
from camber.per_sample.factored import Factored
from camber.per_sample.linear import Linear
from camber.per_sample.stacked import Factors, Form, Stack, Stacks

_SHARE = 6  # Of the memory, this part may be stacked at once.


class Stacker:
    """Copies each layer's factors as a backward pass reaches it.

    What a sample takes shows only as the layers come. If the samples then prove too many, the
    last ones are dropped, and get backward passes of their own afterwards.

    Args:
        columns: How many cotangents there are.
        first: The first sample that is wanted.
        beside: The entries that the caller needs for each sample of a piece.
    """

    def __init__(self, capture: Capture, columns: int, first: int = 0, *, beside: int = 0) -> None:
        self._capture, self._columns, self._workspace = capture, columns, capture.workspace
        self._samples = slice(first, capture.micro_batch.samples)
        self._room = self._workspace.memory // (_SHARE * self._workspace.like.element_size())
        self._parts: dict[str, dict[Form, Factors]] = {}
        self._each = self._beside = beside

    def add(self, column: int, gradients: Gradients) -> None:
        for name, gradient in gradients.items():
            for use in gradient.parts if 0 not in gradient.shape else ():
                form, entries = Form.of(use, self._columns)
                if form not in self._parts.setdefault(name, {}):
                    self._make_room(entries)
                    self._parts[name][form] = self._allocate(form, use)
                self._write(use, self._parts[name][form], column)

    @property
    def _count(self) -> int:
        return self._samples.stop - self._samples.start

    def _make_room(self, entries: int) -> None:
        self._each += entries
        if self._columns > 1:
            require_fit(
                f"One sample's Jacobian for {self._columns:,} outputs",
                self._each * self._workspace.like.element_size(),
                "Choose fewer outputs or `params`, or raise `memory`.",
                budget=self._workspace.memory,
            )
        if self._count > 1 and self._count * self._each > self._room:
            count = max(min(self._room // self._each, (self._count + 1) // 2), 1)
            self._samples = slice(self._samples.start, self._samples.start + count)
            for parts in self._parts.values():
                for form, (cotangents, inputs, anchor) in parts.items():
                    inputs = None if inputs is None else inputs[:count].clone()
                    parts[form] = Factors(cotangents[:count].clone(), inputs, anchor)

    def _allocate(self, form: Form, use: Factored) -> Factors:
        zeros = partial(self._workspace.like.new_zeros, self._count, self._columns)
        if form.role not in ("map", "table"):
            return Factors(zeros(1, 1, use.view.entries), None, use.anchor)
        inputs = use.inputs[self._samples]
        is_view = not (isinstance(use, Linear) and use.inputs.is_copied) or inputs.requires_grad
        inputs = inputs.detach().clone() if is_view else inputs  # A view would hold the graph's.
        return Factors(zeros(*use.cotangents.shape[1:]), inputs, use.anchor)

    def _write(self, use: Factored, into: Factors, column: int) -> None:
        target, start = into.cotangents[:, column], self._samples.start
        if into.inputs is not None:
            target.copy_(use.cotangents[self._samples])
            return
        for chunk in self._workspace.chunks(self._count, use.working_entries):
            rows = use.materialize(slice(start + chunk.start, start + chunk.stop))
            target[chunk] += rows.reshape(target[chunk].shape)

    def pieces(
        self, cotangents: Callable[[], Iterable[Tensor]], *, is_fed: bool = False
    ) -> Iterator[tuple[int, Stacks]]:
        """The number of samples in each piece, and their stacks.

        Args:
            cotangents: Gives the same cotangents on each call.
            is_fed: Whether `add` has had them all once.
        """
        capture, samples = self._capture, self._capture.micro_batch.samples
        while self._samples.start < samples:
            with torch.enable_grad():
                for column, cotangent in enumerate(() if is_fed else cotangents()):
                    capture.backward(cotangent, capture.parameters, (), partial(self.add, column))
            count, start = self._count, self._samples.stop
            most = max(self._room // max(self._each, 1), 1)
            self._samples = slice(start, min(start + most, samples))
            self._each, is_fed = self._beside, False
            yield count, self._release()

    def _release(self) -> Stacks:
        parts, self._parts = self._parts, {}
        shapes = {name: tuple(self._capture.parameters[name].shape) for name in parts}
        return {name: Stack(shapes[name], own, self._workspace) for name, own in parts.items()}
