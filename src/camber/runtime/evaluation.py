"""Runs an objective's model, loss and penalty."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from camber import cpu
from camber.autograd.bilinear import BILINEAR
from camber.autograd.graph import depends_on, walk
from camber.autograd.modules import own_buffers, own_parameters, refresh_derived_weights
from camber.autograd.overrides import Overrides
from camber.base.errors import CamberError
from camber.cpu.channels_last import ChannelsLast
from camber.objective import batches
from camber.objective.forward import run_forward
from camber.objective.losses.base import BatchLoss, KnownLoss, folded_owner
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.losses.links import find_link
from camber.objective.losses.recognition import Recorder, is_bare, trace_rows
from camber.objective.objective import Objective
from camber.runtime.forward_pass import ForwardPass, GraphSize, Samples
from camber.runtime.isolation import records
from camber.runtime.isolation.bounds import CheckedBounds
from camber.runtime.isolation.runner import Attempt, Runner, spare_from_hooks
from camber.runtime.isolation.state import Changes, Tripwire
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.plan import Plan
from camber.tracing.trace import Trace


def _copy_of_constant(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.clone()


class Evaluator:
    """Builds the graphs of one job. Use it within `runner.session()`."""

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self.objective, self.plan = objective, plan
        roots = [m for m in (objective.model, objective.loss) if isinstance(m, nn.Module)]
        functions = objective.forward, objective.loss, objective.penalty
        self.runner = Runner(roots, plan.parameters, plan.autocast, functions=functions)
        self._replaced: list[Tensor] = []  # Attributes that each forward pass computes anew.
        self._is_tuned, self._loss_writes = cpu.is_enabled(plan.like.device), False

    def forward(
        self,
        samples: Samples,
        seed: int = 0,
        *,
        order: int | None = None,
        tracer: type[Trace] | None = None,
        is_probe: bool = False,
    ) -> ForwardPass:
        """Runs the model.

        Args:
            order: Default: the plan's.
            tracer: The kind of trace to keep, if any.
            is_probe: Whether camber has put the samples together, so that the model may fail.
        """
        objective, plan, seen = self.objective, self.plan, list[Any]()
        batch = batches.on_device(samples.batch, plan.like.device)

        def run_model(attempt: Attempt) -> tuple[Any, Any]:
            copy, recorder = batches.private_copy(batch), Recorder()
            trace = tracer(samples.count or 1) if tracer else None
            if trace is not None:
                samples.label(copy, trace)
                attempt.observers.append(trace)
            # What all samples share does not grow with their number, which is what a probe is for.
            size = GraphSize(trace.label if trace and is_probe else None)
            attempt.observers.append(size)
            self._equip(attempt, is_probe)
            attempt.overrides |= recorder.overrides() if objective.loss is None else {}
            with plan.record(objective.model, copy) if plan.record else nullcontext() as notes:
                output, target = run_forward(
                    objective.model, objective.loss, objective.forward, copy
                )
            if len(self.runner.devices) > 1 and objective.forward is None:
                target = batches.on_device(target, batches.tensors(output)[0].device)
            seen[:] = size.bytes + batches.size_in_bytes(copy), trace, recorder, notes
            return output, target

        faster = None if plan.reads_graph or is_probe else BILINEAR
        run = self.runner.run(
            run_model, seed, plan.order if order is None else order, faster=faster
        )
        self._note_replacements(run.changes)
        return ForwardPass(samples, seed, run, *seen)

    def _equip(self, attempt: Attempt, is_probe: bool) -> None:
        def give_up() -> None:
            self._is_tuned = False
            attempt.restart()

        if is_probe:
            self._check_bounds(attempt)
        elif self._is_tuned:
            attempt.observers.append(layout := ChannelsLast(give_up))
            attempt.overrides |= layout.overrides(attempt.overrides)

    def _note_replacements(self, changes: Changes) -> None:
        """Refuses a parameter that was swapped for a new one, as it would look unused."""
        if not changes.containers:
            return
        tables = {id(own_parameters(module)) for module in self.runner.modules}
        stored = tables | {id(own_buffers(module)) for module in self.runner.modules}
        self._replaced = [
            old
            for container, new in changes.containers
            for old in (() if id(container) in stored else records.contents(container))
            if type(old) is Tensor and all(old is not item for item in records.contents(new))
        ]
        swapped = {
            id(old)
            for table, new in changes.containers
            if id(table) in tables
            for key, old in table.items()
            if new.get(key) is not old and isinstance(new.get(key), nn.Parameter)
        }
        for name, parameter in self.plan.parameters.items():
            if id(parameter) in swapped:
                raise CamberError(
                    f"The model's forward pass replaces {name} by a new parameter. Write to it in "
                    "place, or use a parametrization."
                )

    def micro_batch(self, forward: ForwardPass, *, is_proved: bool = False) -> MicroBatch:
        """The graph of the loss. Unless that is known, `Weighting` must then weigh it.

        Args:
            is_proved: Whether the forward pass's trace shows that the samples stay apart.
        """
        run, samples, has_hooks = forward.run, forward.count(), forward.run.has_hooks
        outputs, target = run.result
        if self.objective.loss is None:
            loss = self._own_loss(outputs, samples, forward.known_losses, run.changes)
        else:
            loss, is_hooked = self.loss_of(outputs, target, samples, forward.seed, run.changes)
            has_hooks |= is_hooked
        trace = forward.trace if is_proved else None
        return MicroBatch(
            loss,
            walk(loss.output),
            forward.size,
            forward.seed,
            outputs,
            forward.samples.batch,
            labels=None if trace is None else trace.node_labels(forward.loss_inputs()),
            may_have_hooks=has_hooks,
            is_random=run.is_random,
            changes=run.changes,
            linearity=self.runner.linearity,
            notes=forward.notes,
        )

    def _own_loss(
        self, value: Tensor, samples: int, recorder: Recorder, changes: Changes
    ) -> BatchLoss:
        """The loss that the model returned. If a known loss gave it, its input is the output."""
        if known := self._closed_form(value, recorder, changes):
            known.samples, known.owner = samples, folded_owner(known.output, samples)
            return known
        loss = GivenLoss(value, samples, recorder.weight())
        if source := recorder.source_of(value):
            loss.weigh(source[0].reduction, source[0].weight)
        return loss

    def _closed_form(self, value: Tensor, recorder: Recorder, changes: Changes) -> KnownLoss | None:
        """It holds if the call's other tensors are constants, and still have their values."""
        known, others = recorder.source_of(value) or (None, [])
        is_constant = not any(depends_on(x, self.plan.leaves) for x in others)
        return known if known and is_constant and not changes.touches(others) else None

    def loss_of(
        self, outputs: Any, target: Any, samples: int, seed: int, after: Changes
    ) -> tuple[BatchLoss, bool]:
        """The loss of an output, and whether its code may have put hooks on the graph."""
        if (
            isinstance(outputs, Tensor)
            and outputs.is_floating_point()
            and not outputs.requires_grad
        ):
            # A graph, however short, shows what the loss does to the output.
            leaf = outputs.detach().requires_grad_()
            outputs = leaf.view_as(leaf) if is_bare(self.objective.loss) else leaf.clone()
        value, recorder, has_hooks, changes = self._call_loss(outputs, target, seed, after)
        if recorder.differentiates_model(batches.tensors(outputs)):
            return GivenLoss(value, samples, recorder.weight()), has_hooks

        def evaluate(outputs: Any, target: Any) -> tuple[Tensor, float | None]:
            value, recorder, *_ = self._call_loss(outputs, target, seed, after, is_repeat=True)
            return value, recorder.weight()

        def general() -> GeneralLoss:
            arguments = outputs, target
            loss = GeneralLoss(
                evaluate, arguments, samples, value, recorder.weight(), self.plan.leaves
            )
            loss.link = find_link(loss.output, recorder.called)
            return loss

        def rerun(output: Tensor, overrides: Overrides) -> None:
            self._call_loss(output, target, seed, after, overrides=overrides)

        known = self._closed_form(value, recorder, changes)
        if known and isinstance(outputs, Tensor):
            is_rearranged, owner = trace_rows(rerun, outputs, known.output, samples)
            if is_rearranged:
                known.samples, known.owner = samples, owner
                # If it computes anything else, its weights or targets may depend on the batch.
                known.as_function = None if recorder.only_rearranged else general()
                return known, has_hooks
        return general(), has_hooks

    def _call_loss(
        self,
        outputs: Any,
        target: Any,
        seed: int,
        after: Changes,
        *,
        is_repeat: bool = False,
        overrides: Overrides | None = None,
    ) -> tuple[Tensor, Recorder, bool, Changes]:
        """The value, the calls of known losses, whether it may have set hooks, and its writes."""
        loss, recorders = self.objective.loss, [Recorder()]
        assert loss is not None

        def run_loss(attempt: Attempt) -> Any:
            def start_again_on_copies() -> None:
                self._loss_writes = True
                attempt.restart()

            # The loss may write to its arguments. Those with a graph are copied only if it does.
            given = outputs, batches.map_tensors(_copy_of_constant, target)
            if self._loss_writes:
                given = batches.map_tensors(Tensor.clone, given)
            else:
                watch = Tripwire(batches.tensors((outputs, target)), start_again_on_copies)
                attempt.observers.append(watch)
            if is_repeat:
                spare_from_hooks(attempt, batches.tensors(given[0]))
                self._check_bounds(attempt)
            attempt.overrides |= overrides or {}
            recorders.append(Recorder())
            with nullcontext() if overrides else recorders[-1]:
                return loss(*given)

        if is_bare(loss) and not overrides:
            with recorders[-1]:
                value, has_hooks, changes = loss(outputs, target), False, Changes()
        else:  # The GGN needs the loss's Hessian, even where it does not need the model's.
            run = self.runner.run(run_loss, seed, 2, after=after)
            value, has_hooks, changes = run.result, run.has_hooks, run.changes
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = (
                f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise CamberError(
                f'The loss must return a scalar tensor, not {found}. Use reduction="mean" or '
                '"sum", or pass loss=None and return one value per sample from `forward`.'
            )
        return value.reshape(()) if value.ndim else value, recorders[-1], has_hooks, changes

    def _check_bounds(self, attempt: Attempt) -> None:
        if any(device.type != "cpu" for device in self.runner.devices):
            attempt.observers.append(CheckedBounds())

    def penalty(self) -> Tensor | None:
        """The penalty, with its graph."""
        model, penalty = self.objective.model, self.objective.penalty
        if penalty is None:
            return None

        def refuse() -> None:
            raise CamberError(
                "The penalty reads a tensor that a forward pass has stored, but it is evaluated "
                "without one. Add a term of the activations to the loss."
            )

        def run_penalty(attempt: Attempt) -> Tensor:
            refresh_derived_weights(model)
            attempt.observers.append(Tripwire(self._replaced, refuse, on_reads=True))
            value = torch.as_tensor(penalty(model), device=self.plan.like.device)
            if value.numel() != 1 or not bool(value.isfinite()):
                raise CamberError(f"The penalty must be one finite number, not {value.detach()}.")
            return value.reshape(())

        return self.runner.run(
            run_penalty, self.plan.seed % 2**32, self.plan.order, after=Changes()
        ).result
