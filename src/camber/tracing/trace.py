"""The trace of one forward pass: which tensors hold which samples."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from camber.autograd.dispatch import BATCH_NORM_KERNELS, Call, Observer, tensors_in
from camber.autograd.graph import Node
from camber.autograd.tensors import storage_id
from camber.tracing.axis_rules import INDEXING, SHAPE_ONLY, UNINITIALISED, is_counting, rule_for
from camber.tracing.labels import Axis, Label, MemoryLabel, Mixed, One, label_of, memory_label
from camber.tracing.propagation import Operand, propagate
from camber.tracing.suppositions import Suppositions

# A kernel outside PyTorch may fill such memory unseen.
_UNWRITTEN = Mixed("a kernel that camber cannot see fills a tensor")
_OVERWRITTEN = Mixed("a write in place puts one sample where another was")
_OPAQUE = Mixed("camber cannot follow them through a sparse or nested tensor")

# These modules read values only to validate them, or to choose among equivalent attention masks.
_HARMLESS_READERS = (
    "torch.distributions.",
    "torch.nn.functional",
    "torch.nn.modules.transformer",
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.modeling_utils",
)
_PLUMBING = ("camber.", "torch._", "torch.overrides", "torch.utils._")


class Trace(Observer):
    """Labels each tensor that a forward pass makes. See `labels`.

    The labels of the inputs may be a guess. What is proved is relative to them: if the output has
    the samples along an axis, each of its rows depends only on the input rows with the same label.

    Attributes:
        doubt: Why the labels may miss a dependence, as when Python has read a sample's values.
        has_batch_statistics: Whether a batch norm took its statistics over the samples.
        has_unseen_inputs: Whether samples may come in without a label, as from NumPy or text.
        is_incidental: Whether the labels hold only by chance, as when the model sorts a batch
            that was sorted already.
        is_routed: Whether rows were moved across samples, as in a mixture of experts.
    """

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.doubt: str | None = None
        self.has_batch_statistics = self.has_unseen_inputs = False
        self.is_incidental = self.is_routed = False
        self._memory: dict[int | None, MemoryLabel] = {}
        self._by_node: dict[Node, Label] = {}
        self._awaiting_node: list[tuple[Tensor, Label]] = []
        self._suppositions = Suppositions(samples)

    def start(self, tensor: Tensor, label: Label) -> None:
        """Labels an input, which must have its memory to itself."""
        if storage_id(tensor) is None:
            self.doubt = _OPAQUE.cause
        elif tensor.numel():
            label = One(0) if self.samples == 1 else label
            self._memory[storage_id(tensor)] = memory_label(tensor, label, self.samples)

    def label(self, tensor: Tensor) -> Label | None:
        """`None` for a tensor that depends on no sample."""
        memory = self._memory.get(storage_id(tensor))
        return None if memory is None else label_of(tensor, memory, self.samples)

    def keeps_rows(self, tensor: Tensor) -> bool:
        """Whether the tensor has the samples along axis 0, one after the other."""
        if self.samples == 1 or not tensor.ndim:
            return self.samples == 1
        return self.label(tensor) == Axis(0, len(tensor) // self.samples)

    def node_labels(self, outputs: Iterable[Tensor]) -> dict[Node, Label]:
        """The label of each node's output, once the pass has given these `outputs`."""
        self._attach_nodes()
        return {**self._suppositions.confirmed(outputs), **self._by_node}

    def before(self, call: Call) -> None:
        self._attach_nodes()

    def _attach_nodes(self) -> None:
        """Autograd gives a result its node only after the operation has returned."""
        for tensor, label in self._awaiting_node:
            if tensor.grad_fn is not None:
                self._by_node.setdefault(tensor.grad_fn, label)
        self._awaiting_node.clear()
        self._suppositions.attach_nodes()

    def after(self, call: Call, result: Any) -> None:
        if call.operation.name == "lift_fresh":  # `torch.tensor(...)` holds no sample.
            self._create(result, None)
        if call.operation.is_view:
            self._suppositions.view(call, result, self.label)
            return
        operands, results = self._operands(call), tensors_in(result)
        labels = [propagate(call, operands, tensor, self.samples) for tensor in results]
        if any(operand.label is not None for operand in operands):
            self._note(call, operands, labels)
        if call.operation.name in BATCH_NORM_KERNELS and call["training"] and operands:
            self.has_batch_statistics |= self._is_across_samples(operands[0])
        written = call.written()
        for tensor, label in zip(results, labels, strict=True):
            if any(tensor is target for target in written):
                self._overwrite(tensor, label)
            else:
                self._create(tensor, _UNWRITTEN if call.operation.name in UNINITIALISED else label)
        for target in written:
            if not any(tensor is target for tensor in results):
                self._overwrite(target, propagate(call, operands, target, self.samples))
        if results:
            self._suppositions.follow(call, operands, results, labels)
            self.inspect(call, operands, results, labels[0])
            if labels[0] is not None:
                self._awaiting_node.append((results[0], labels[0]))

    def inspect(
        self, call: Call, operands: list[Operand], results: list[Tensor], label: Label | None
    ) -> None:
        """Lets a subclass see each operation that is no view. `label` is the first result's."""

    def read(self, tensor: Tensor) -> None:
        if self.label(tensor) is not None:
            self._note_reading()

    def _operands(self, call: Call) -> list[Operand]:
        """Those whose values enter the result."""
        if call.operation.name in SHAPE_ONLY:
            return []
        written, found = call.written(), []
        for position, tensor in call.operands():
            label = self.label(tensor)
            is_target = any(tensor is target for target in written)
            if is_target and call.operation.name in BATCH_NORM_KERNELS:
                continue
            if isinstance(label, Mixed) and self._keeps_order(call, position, tensor):
                label, self.is_incidental = None, True
            if tensor.numel():
                found.append(
                    Operand(position, tensor, None if is_target and label is _UNWRITTEN else label)
                )
        return found

    def _keeps_order(self, call: Call, position: int, index: Tensor) -> bool:
        """Whether an index that was computed from the data leaves the samples in their order."""
        is_index = position > 0 and call.operation.name in ("index", "index_select")
        is_whole = (
            is_index
            and index.shape == (self.samples,)
            and isinstance(self.label(call.args[0]), Axis)
        )
        return is_whole and is_counting(index)

    def _note(self, call: Call, operands: list[Operand], labels: list[Label | None]) -> None:
        """Notes what an operation on samples means for the whole pass."""
        name = call.operation.name
        is_lost = not labels or isinstance(labels[0], Mixed)
        if not labels or rule_for(call) is None or (name == "index" and is_lost):
            # The result may be a Python number, or have a shape that depends on the values.
            self._note_reading()
        self.is_routed |= is_lost and bool(labels) and (name in INDEXING or rule_for(call) is None)

    def _is_across_samples(self, images: Operand) -> bool:
        """For a batch norm. Instance norm runs one on a single row, with samples as channels."""
        if isinstance(images.label, Axis):
            return images.label.dim != 1
        is_unknown = (
            self.has_unseen_inputs if images.label is None else isinstance(images.label, Mixed)
        )
        return is_unknown and len(images.tensor) > 1

    def _note_reading(self) -> None:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            frame = frame.f_back
        if not frame.f_globals.get("__name__", "").startswith(_HARMLESS_READERS):
            place = f"{frame.f_code.co_name} (line {frame.f_lineno})"
            self.doubt = self.doubt or f"camber cannot follow what {place} does with their values"

    def _create(self, tensor: Tensor, label: Label | None) -> None:
        memory = storage_id(tensor)
        if label is None or not tensor.numel():
            self._memory.pop(memory, None)  # An earlier tensor may have had this address.
        elif memory is None:
            self.doubt = self.doubt or _OPAQUE.cause
        else:
            self._memory[memory] = memory_label(tensor, label, self.samples)

    def _overwrite(self, tensor: Tensor, label: Label | None) -> None:
        """The tensor may be a part of its memory, whose other entries keep their labels."""
        memory = storage_id(tensor)
        before = self._memory.get(memory)
        if before is None or before is _UNWRITTEN:
            self._create(tensor, label)
        elif isinstance(label, Mixed) and tensor.numel():
            self._memory[memory] = label
        elif label is not None and tensor.numel() and label != self.label(tensor):
            self._memory[memory] = _OVERWRITTEN
