"""Shows whether a sample's result depends on its place in the batch, or on the batch's size.

`x / len(x)` and `x * arange(N)` keep the samples apart, yet give other results in micro-batches.
Such a dependence must enter through a constant: a number, or a tensor that holds no sample. So the
constants are noted, and compared between two runs on different numbers of samples.
"""

from typing import Any

import torch
from torch import Tensor

from camber.autograd.dispatch import Call, tensors_in
from camber.autograd.tensors import storage_id
from camber.tracing.axis_rules import INDEXING, Query, is_counting, rule_for
from camber.tracing.labels import Axis, Label, One
from camber.tracing.propagation import Operand
from camber.tracing.trace import Trace


def _checksum(tensor: Tensor) -> str:
    return repr(tensor.detach().cpu().sum(dtype=torch.complex128).item())


class ConstantsTrace(Trace):
    """A trace that also notes the constants that meet the samples.

    Attributes:
        constants: Those that have entered the tensors given to `meet_rows`: the numbers, and a
            checksum of each tensor that the pass computed.
        depends_on_place: Whether some constant differs from one sample to the next.
    """

    def __init__(self, samples: int) -> None:
        super().__init__(samples)
        self.constants: set[str] = set()
        self.depends_on_place = False
        self._computed: set[int | None] = set()
        self._drawn: set[int | None] = set()
        self._ranges: dict[int | None, int] = {}
        self._entered: dict[int | None, set[str]] = {}

    def after(self, call: Call, result: Any) -> None:
        super().after(call, result)
        if call.operation.name == "lift_fresh":  # This is `torch.tensor(...)`.
            self._computed.add(storage_id(result))
            self._drawn.discard(storage_id(result))
            self._entered.pop(storage_id(result), None)
            self._ranges.pop(storage_id(result), None)
        elif call.operation.name == "slice" and call.args[0].numel() and not result.numel():
            # `x[8:]` holds none of these few samples, but it would hold some of a larger batch.
            label = self.label(call.args[0])
            axis = label.dim if isinstance(label, Axis) else 0
            self.depends_on_place |= label is not None and not result.shape[axis]

    def inspect(
        self, call: Call, operands: list[Operand], results: list[Tensor], label: Label | None
    ) -> None:
        shared = [operand for operand in operands if operand.label is None]
        found = self._range_lengths(call, shared, results[0])
        if label is None:
            self._classify(call, [storage_id(operand.tensor) for operand in shared], results[0])
        else:
            found |= self._constants_in(call, operands, results[0], label)
        for tensor in (*(operand.tensor for operand in operands), *call.written()):
            found |= self._entered.get(storage_id(tensor), set())
        self._entered |= {storage_id(tensor): found for tensor in (*results, *call.written())}

    def _constants_in(
        self, call: Call, operands: list[Operand], result: Tensor, label: Label
    ) -> set[str]:
        """The constants that an operation combines with the samples."""
        if isinstance(label, One) and call.written() and self.samples > 1:
            self.depends_on_place |= isinstance(self._memory.get(storage_id(result)), int)
        numbers = (float, int) if call.operation.is_pointwise else (float,)
        found = {repr(x) for x in (*call.args, *call.kwargs.values()) if type(x) in numbers}
        varying = [operand.tensor for operand in operands if operand.label is not None]
        for position, tensor, _ in (operand for operand in operands if operand.label is None):
            memory = storage_id(tensor)
            if self._indexes_samples(call, tensor):
                # `x[arange(N), last]` is harmless. But an index that stands alone, or is random,
                # is a shuffle that has left these few samples in place by chance.
                is_alone = len(tensors_in(call["indices"])) < 2
                self.depends_on_place |= is_alone or memory in self._drawn
                found.add(_checksum(tensor.flatten()[0]))  # As in a run on one sample.
            elif memory not in self._drawn and memory is not None:
                query = Query(call, position, tensor, 0, result, varying)
                first = self._first_sample(query, label)
                found |= {_checksum(first)} if memory in self._computed else set()
        return found

    def meet_rows(self, tensor: Tensor) -> None:
        """Adds the constants in a tensor that the loss takes. It may be one, as a fixed target."""
        self.constants |= self._entered.get(storage_id(tensor), set())
        if self.label(tensor) is None and storage_id(tensor) in self._computed - self._drawn:
            has_rows = tensor.ndim > 0 and len(tensor) % self.samples == 0
            by_sample = tensor.reshape(self.samples if has_rows else 1, -1)
            self.depends_on_place |= not bool((by_sample == by_sample[0]).all())
            self.constants.add(_checksum(by_sample[0]))

    def _range_lengths(self, call: Call, shared: list[Operand], result: Tensor) -> set[str]:
        """The length of an `arange` is a constant too, unless it serves as an index alone.

        Its values would not show that `arange(N) >= 8` differs by sample in a larger batch.
        """
        name, memories = call.operation.name, (storage_id(x.tensor) for x in shared)
        lengths = [self._ranges[memory] for memory in memories if memory in self._ranges]
        self._ranges.pop(storage_id(result), None)
        if name == "arange" or (name == "_to_copy" and lengths):
            self._ranges[storage_id(result)] = result.numel()
            return set()
        return {f"arange({length})" for length in lengths if name not in INDEXING}

    def _classify(self, call: Call, sources: list[int | None], result: Tensor) -> None:
        """Random numbers may differ by sample. A copy of a parameter needs no checksum."""
        is_drawn = call.draws() or not self._drawn.isdisjoint(sources)
        is_computed = call.operation.name != "clone" or not self._computed.isdisjoint(sources)
        for members, belongs in ((self._drawn, is_drawn), (self._computed, is_computed)):
            (members.add if belongs else members.discard)(storage_id(result))

    def _first_sample(self, query: Query, label: Label) -> Tensor:
        """The part of a constant that the first sample meets. The others must meet its equal."""
        tensor, rule = query.operand, rule_for(query.call)
        if not isinstance(label, Axis) or rule is None:
            return tensor
        for dim, size in enumerate(tensor.shape):
            if size == query.result.shape[label.dim] and rule(query._replace(dim=dim)) == label.dim:
                by_sample = tensor.unflatten(dim, (-1, self.samples, label.inner))
                first = by_sample.narrow(dim + 1, 0, 1)
                self.depends_on_place |= not bool((by_sample == first).all())
                return first
        return tensor

    def _indexes_samples(self, call: Call, index: Tensor) -> bool:
        """Whether the call picks the samples by this index, and finds them in their order."""
        if call.operation.name not in ("index", "index_put", "index_select"):
            return False
        label, indices = self.label(call.args[0]), call["indices"]
        by_axis = dict(enumerate(indices)) if indices else {call["dim"] % call.args[0].ndim: index}
        return isinstance(label, Axis) and by_axis.get(label.dim) is index and is_counting(index)
