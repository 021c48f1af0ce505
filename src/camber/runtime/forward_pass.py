"""One forward pass of the model, with what camber learns from watching it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from camber.objective import batches
from camber.objective.batches import Batch
from camber.objective.losses.head import LinearCall
from camber.objective.losses.recognition import Recorder
from camber.runtime.isolation.runner import Run
from camber.runtime.recomputation.footprint import Footprint
from camber.tracing.labels import Axis, Mixed, One
from camber.tracing.trace import Trace


@dataclass(frozen=True)
class Samples:
    """A batch, or some of its samples.

    Attributes:
        count: How many they are, as far as it can be told before the model has run.
        whole: The batch that they were taken from, if they were.
    """

    batch: Batch
    count: int | None
    whole: Batch = None

    @classmethod
    def of(cls, batch: Batch) -> "Samples":
        return cls(batch, batches.count_samples(batch))

    def take(self, index: slice | list[int]) -> "Samples":
        assert self.count is not None
        count = len(range(self.count)[index] if isinstance(index, slice) else index)
        return Samples(batches.take(self.batch, self.count, index), count, self.batch)

    def label(self, copy: Batch, trace: Trace) -> None:
        """Starts a trace at the tensors of a private copy."""
        count = trace.samples
        whole = batches.count_samples(self.whole) or count
        tables = {id(x) for x in batches.tensors(self.whole) if x.ndim and len(x) % whole}
        for original, leaf in zip(
            *(batches.columns(x, count) for x in (self.batch, copy)), strict=True
        ):
            if batches.is_ragged(leaf, count):
                for sample, tensor in enumerate(leaf):
                    trace.start(tensor, One(sample))
            elif not isinstance(leaf, Tensor):
                trace.has_unseen_inputs |= not isinstance(leaf, bool | int | float | str | None)
            elif leaf.ndim and len(leaf) % count == 0 and id(original) not in tables:
                trace.start(leaf, Axis(0, len(leaf) // count))


@dataclass(frozen=True)
class ForwardPass:
    """One run of the model.

    Attributes:
        run: Its result is the output and the target, or the loss and `None`.
        size: The bytes that it made, with those of the batch.
        linear_calls: The last large one, which may be the head of a language model.
        known_losses: The calls of known losses, if `forward` computes the loss itself.
        notes: What `Plan.record` gave.
    """

    samples: Samples
    seed: int
    run: Run[tuple[Any, Any]]
    size: int
    footprint: Footprint
    linear_calls: list[LinearCall]
    trace: Trace | None
    known_losses: Recorder
    notes: Any

    def loss_inputs(self) -> list[Tensor]:
        """The tensors that the loss is a function of."""
        inputs = [x for call in self.known_losses.behind(self.run.result[0]) for x in call.inputs]
        return inputs or batches.tensors(self.run.result)

    def count(self) -> int:
        """N."""
        trace, outputs = self.trace, self.outputs()
        if self.samples.whole is not None:
            return self.samples.count or 1
        is_confirmed = trace is None or any(trace.label(x) is not None for x in outputs)
        return batches.count_with_outputs(self.samples.batch, outputs, is_confirmed=is_confirmed)

    def outputs(self) -> list[Tensor]:
        """What the model hands to its loss."""
        calls = self.known_losses.behind(self.run.result[0])
        return [call.inputs[0] for call in calls] or batches.tensors(self.run.result[0])

    def mixing(self) -> Mixed | None:
        """Why the trace does not prove that each sample has its own rows in the loss's inputs."""
        trace = self.trace
        assert trace is not None
        if trace.samples != self.count() or all(trace.label(x) is None for x in self.outputs()):
            return None if self.count() == 1 else Mixed("camber cannot find them among its inputs")
        labels = [(x, trace.label(x)) for x in self.loss_inputs()]
        faults = [
            label
            if isinstance(label, Mixed)
            else Mixed("the output's rows are not in sample order")
            for tensor, label in labels
            if label is not None and not trace.keeps_rows(tensor)
        ]
        faults += [Mixed(trace.doubt)] if trace.doubt and trace.samples > 1 else []
        return max(faults, key=lambda fault: fault.is_certain, default=None)
