"""Finds which sample uses each row of a tensor that was computed from the parameters alone.

A class token that is expanded to N rows is such a tensor, and so is the embedding of constant token
types. It has no label, and yet its row n may be used by sample n alone, which makes per-sample
gradients cheap. So for each axis whose size is a multiple of N, the trace supposes that it runs
over the samples, and follows it through later operations. The supposition holds if, wherever the
tensor is combined with the samples, that axis lines up with theirs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from camber.autograd.dispatch import Call
from camber.autograd.graph import Node
from camber.autograd.tensors import storage_id
from camber.tracing.labels import Axis, Label, label_of, memory_label
from camber.tracing.propagation import Operand, propagate

_TAKE_PARAMETERS = frozenset(
    """
    add addmm convolution div embedding index index_select mm mul native_layer_norm repeat sub
    """.split()
)
_KEEP_ORDER = frozenset({"permute", "squeeze", "t", "transpose", "unsqueeze", "view"})
_MOST_AT_ONCE = 16  # A long recurrence without inputs would otherwise take quadratic time.


@dataclass(eq=False)
class _Supposition:
    axis: Axis
    node: Node = None
    holds: bool = True


class Suppositions:
    """The suppositions of one trace. If one fails, its parameter takes a slower, exact way."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self._all: list[_Supposition] = []
        self._awaiting_node: list[tuple[Tensor, _Supposition]] = []
        self._periods: dict[int | None, dict[_Supposition, int]] = {}
        # An expanded tensor has no memory of its own, so it is known by its identity.
        self._expanded: dict[int, tuple[Tensor, dict[_Supposition, Axis]]] = {}

    def confirmed(self, outputs: Iterable[Tensor]) -> dict[Node, Axis]:
        """The suppositions that met no conflict. Nothing is known of what follows the outputs."""
        for output in outputs:
            for supposition in self._carried(output):
                supposition.holds = False
        return {s.node: s.axis for s in self._all if s.holds and s.node is not None}

    def attach_nodes(self) -> None:
        for tensor, supposition in self._awaiting_node:
            supposition.node = tensor.grad_fn
        self._awaiting_node.clear()

    def view(self, call: Call, result: Any, label: Callable[[Tensor], Label | None]) -> None:
        source = call.args[0]
        if call.operation.name != "detach" and id(source) in self._expanded:
            self._view_expanded(source, result if call.operation.name in _KEEP_ORDER else None)
        if call.operation.name == "expand" and source.requires_grad and label(source) is None:
            carried = self._expanded.setdefault(id(result), (result, {}))[1]
            carried |= {new: new.axis for new in self._suppose(result, _repeated_axes(result))}

    def _view_expanded(self, source: Tensor, result: Any) -> None:
        """A view keeps the expanded axis if that is the only one, before and after."""
        before, after = (
            _repeated_axes(source),
            _repeated_axes(result) if isinstance(result, Tensor) else [],
        )
        is_kept = (
            len(before) == len(after) == 1 and source.shape[before[0]] == result.shape[after[0]]
        )
        carried = self._expanded[id(source)][1]
        if is_kept:
            self._expanded[id(result)] = (
                result,
                {s: Axis(after[0], a.inner) for s, a in carried.items()},
            )
        for supposition in () if is_kept else carried:
            supposition.holds = False

    def follow(
        self, call: Call, operands: list[Operand], results: list[Tensor], labels: list[Label | None]
    ) -> None:
        """Passes the operands' suppositions on to the results, and starts new ones."""
        if not (self._all or labels[0] is None):
            return
        # `requires_grad` is no guide here: it is off in the copies that resolve a conjugate view.
        carried = [self._carried(operand.tensor) for operand in operands]
        is_write = bool(call.operation.written)
        for result in () if is_write else results:
            self._periods.pop(storage_id(result), None)
        active = dict.fromkeys(s for own in carried for s in own if s.holds)
        for count, supposition in enumerate(active):
            supposed = [
                x._replace(label=x.label or own.get(supposition))
                for x, own in zip(operands, carried, strict=True)
            ]
            found = propagate(call, supposed, results[0], self.samples)
            if labels[0] is not None:
                supposition.holds = isinstance(found, Axis) and found == labels[0]
            elif (
                is_write
                or count >= _MOST_AT_ONCE
                or not self._carry(results[0], supposition, found)
            ):
                supposition.holds = False
            elif len(results) > 1:  # Only the norms' further results are known to have no gradient.
                supposition.holds = call.operation.name == "native_layer_norm"
        is_new = labels[0] is None and not is_write and call.operation.name in _TAKE_PARAMETERS
        if is_new and any(operand.tensor.requires_grad for operand in operands):
            for supposition in self._suppose(results[0], range(results[0].ndim)):
                supposition.holds = self._carry(results[0], supposition, supposition.axis)

    def _suppose(self, tensor: Tensor, dims: Iterable[int]) -> list[_Supposition]:
        found = []
        for dim in dims if self.samples > 1 and tensor.numel() else ():
            each, rest = divmod(tensor.shape[dim], self.samples)
            found += [] if rest else [_Supposition(Axis(dim, inner)) for inner in {1, each}]
        self._all += found
        self._awaiting_node += [(tensor, supposition) for supposition in found]
        return found

    def _carry(self, tensor: Tensor, supposition: _Supposition, label: Label | None) -> bool:
        if not isinstance(label, Axis) or storage_id(tensor) is None:
            return False
        period = memory_label(tensor, label, self.samples)
        if isinstance(period, int):
            self._periods.setdefault(storage_id(tensor), {})[supposition] = period
        return isinstance(period, int)

    def _carried(self, tensor: Tensor) -> dict[_Supposition, Label]:
        periods = self._periods.get(storage_id(tensor), {})
        found = {s: label_of(tensor, period, self.samples) for s, period in periods.items()}
        return found | self._expanded[id(tensor)][1] if id(tensor) in self._expanded else found


def _repeated_axes(tensor: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.stride(dim) == 0]
