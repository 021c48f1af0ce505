"""Shows whether a sample's result depends on its place in the batch, or on the batch's size.

Samples that stay apart may still not be run in micro-batches: `x / len(x)` and `x * arange(N)` keep
them apart. Such a dependence must enter through a number or a tensor that holds no sample. So those
are noted, and compared between two runs on different numbers of samples.
"""

from typing import Any

import torch
from torch import Tensor

from camber.autograd.dispatch import Call
from camber.autograd.tensors import storage_id
from camber.tracing.axis_rules import rule_for
from camber.tracing.labels import Axis, Label, One
from camber.tracing.propagation import Operand
from camber.tracing.trace import Trace


class ConstantsTrace(Trace):
    """A trace that also notes the constants that meet the samples.

    Attributes:
        constants: The numbers, and a checksum of each tensor that the pass computed.
        depends_on_place: Whether some constant differs from one sample to the next.
    """

    def __init__(self, samples: int) -> None:
        super().__init__(samples)
        self.constants: set[str] = set()
        self.depends_on_place = False
        self._computed: set[int | None] = set()
        self._drawn: set[int | None] = set()

    def after(self, call: Call, result: Any) -> None:
        super().after(call, result)
        if call.operation.name == "lift_fresh":  # This is `torch.tensor(...)`.
            self._computed.add(storage_id(result))
            self._drawn.discard(storage_id(result))

    def inspect(
        self, call: Call, operands: list[Operand], result: Tensor, label: Label | None
    ) -> None:
        shared = [operand for operand in operands if operand.label is None]
        if label is None:
            self._classify(call, [storage_id(operand.tensor) for operand in shared], result)
            return
        if isinstance(label, One) and call.written() and self.samples > 1:
            self.depends_on_place |= isinstance(self._memory.get(storage_id(result)), int)
        numbers = (float, int) if call.operation.is_pointwise else (float,)
        self.constants |= {
            repr(x) for x in (*call.args, *call.kwargs.values()) if type(x) in numbers
        }
        for operand in shared:
            memory = storage_id(operand.tensor)
            if memory not in self._drawn and memory is not None:
                first = self._first_sample(call, operand, result, label)
                if memory in self._computed:
                    self._add_checksum(first)

    def meet_rows(self, tensor: Tensor) -> None:
        """Notes a tensor that the loss pairs with the output's rows, such as a constant target."""
        if self.label(tensor) is None and storage_id(tensor) in self._computed - self._drawn:
            has_rows = tensor.ndim > 0 and len(tensor) % self.samples == 0
            by_sample = tensor.reshape(self.samples if has_rows else 1, -1)
            self.depends_on_place |= not bool((by_sample == by_sample[0]).all())
            self._add_checksum(by_sample[0])

    def _add_checksum(self, tensor: Tensor) -> None:
        self.constants.add(repr(tensor.detach().cpu().sum(dtype=torch.complex128).item()))

    def _classify(self, call: Call, sources: list[int | None], result: Tensor) -> None:
        """Random numbers may differ by sample. A copy of a parameter needs no checksum."""
        is_drawn = call.draws() or not self._drawn.isdisjoint(sources)
        is_computed = call.operation.name != "clone" or not self._computed.isdisjoint(sources)
        for members, belongs in ((self._drawn, is_drawn), (self._computed, is_computed)):
            (members.add if belongs else members.discard)(storage_id(result))

    def _first_sample(self, call: Call, operand: Operand, result: Tensor, label: Label) -> Tensor:
        """The part of a constant that the first sample meets. The others must meet its equal."""
        tensor, rule = operand.tensor, rule_for(call)
        if not isinstance(label, Axis) or rule is None:
            return tensor
        for dim, size in enumerate(tensor.shape):
            is_aligned = size == result.shape[label.dim]
            if is_aligned and rule(call, operand.position, tensor, dim, result) == label.dim:
                by_sample = tensor.unflatten(dim, (-1, self.samples, label.inner))
                first = by_sample.narrow(dim + 1, 0, 1)
                if not self._picks_each_sample(call, operand):
                    self.depends_on_place |= not bool((by_sample == first).all())
                return first
        return tensor

    def _picks_each_sample(self, call: Call, operand: Operand) -> bool:
        """Whether it is the `arange` in `x[arange(N), last]`, which the rule has checked."""
        if call.operation.name not in ("index", "index_put") or operand.position != 1:
            return False
        label = self.label(call.args[0])
        indices = call["indices"]
        return isinstance(label, Axis) and any(
            x is operand.tensor for x in indices[label.dim :][:1]
        )
