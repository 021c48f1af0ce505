"""Runs an objective's model, loss and penalty."""

from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camber import cpu
from camber.autograd.graph import walk
from camber.autograd.modules import own_buffers, own_parameters, refresh_derived_weights
from camber.autograd.replacements import chunks
from camber.autograd.replacements.bilinear import BILINEAR
from camber.autograd.replacements.overrides import ANY_ORDER
from camber.autograd.second_order import needs_repair
from camber.base.errors import CamberError
from camber.cpu.channels_last import ChannelsLast
from camber.objective import batches
from camber.objective.forward import run_forward
from camber.objective.losses.head import LinearCall, find_head, noting_linear_calls
from camber.objective.losses.recognition import Recorder
from camber.objective.objective import Objective
from camber.runtime.forward_pass import ForwardPass, Samples
from camber.runtime.isolation import records
from camber.runtime.isolation.bounds import bounds_checks
from camber.runtime.isolation.runner import Attempt, Runner
from camber.runtime.isolation.state import Changes, Tripwire
from camber.runtime.losses.evaluation import LossEvaluator
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.plan import Plan
from camber.runtime.recomputation.footprint import (
    WORKING_FACTOR,
    Footprint,
    GraphSize,
    require_room,
)
from camber.runtime.recomputation.tape import Tape
from camber.tracing.trace import Trace

_LARGEST_SCORES = 2**26  # In bytes. Attention with more is worked through in chunks.


class Evaluator:
    """Builds the graphs of one job. Use it within `runner.session()`."""

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self.objective, self.plan = objective, plan
        roots = [m for m in (objective.model, objective.loss) if isinstance(m, nn.Module)]
        functions = objective.forward, objective.loss, objective.penalty
        self.runner = Runner(
            roots, plan.parameters, plan.autocast, functions=functions, shards=plan.shards
        )
        self._replaced: list[Tensor] = []  # Attributes that each forward pass computes anew.
        self._is_tuned = cpu.is_enabled(plan.like.device)
        self.losses = LossEvaluator(objective, plan, self.runner)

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
        order = plan.order if order is None else order
        batch = batches.on_device(samples.batch, plan.like.device)

        def run_model(attempt: Attempt) -> tuple[Any, Any]:
            copy, recorder = batches.private_copy(batch), Recorder(in_model=True)
            trace = tracer(samples.count or 1) if tracer else None
            if trace is not None:
                samples.label(copy, trace)
                attempt.observers.append(trace)
            # What all samples share does not grow with their number, which is what a probe is for.
            size = GraphSize(trace.label if trace and is_probe else None)
            tape, calls = self._tape(size, samples, order, is_probe), list[LinearCall]()
            attempt.observers.append(size)
            if order < ANY_ORDER:  # Otherwise the graph outlives the job, and must be whole.
                attempt.observers.append(tape)
                attempt.checkpoint = tape.checkpoint
            self._equip(attempt, is_probe)
            if order > 1:
                attempt.overrides |= noting_linear_calls(calls, plan.memory // 32)
                attempt.overrides[F.scaled_dot_product_attention] = partial(
                    chunks.attention, min(plan.memory // 64, _LARGEST_SCORES)
                )
            attempt.overrides |= recorder.overrides() if objective.loss is None else {}
            recording = plan.record(objective.model, copy) if plan.record else nullcontext()
            with closing(tape), recording as notes:
                output, target = run_forward(
                    objective.model, objective.loss, objective.forward, copy
                )
                footprint = tape.footprint
            if len(self.runner.devices) > 1 and objective.forward is None:
                target = batches.on_device(target, batches.tensors(output)[0].device)
            made = size.bytes + batches.size_in_bytes(copy)
            seen[:] = made, footprint, calls, trace, recorder, notes
            return output, target

        faster = None if plan.reads_graph or is_probe else BILINEAR
        run = self.runner.run(run_model, seed, order, faster=faster)
        self._note_replacements(run.changes)
        return ForwardPass(samples, seed, run, *seen)

    def _tape(self, size: GraphSize, samples: Samples, order: int, is_probe: bool) -> Tape:
        memory, runner = self.plan.memory, self.runner

        def check(footprint: Footprint) -> None:
            if not is_probe and footprint.peak(order) > 2 * memory:
                require_room(footprint.peak(order), memory, samples.count, is_partial=True)

        # A few vectors of the parameters' size are needed beside the graph.
        left = max(memory - 6 * sum(leaf.nbytes for leaf in self.plan.leaves), memory // 4)
        room = left // WORKING_FACTOR ** max(order, 1)
        # Block by block, a gradient can go to its shards before the next one is made.
        room = 0 if self.plan.shards and order > 1 else room
        return Tape(runner.modules, runner.replayer, size, room, check)

    def _equip(self, attempt: Attempt, is_probe: bool) -> None:
        def give_up() -> None:
            self._is_tuned = False
            attempt.restart()

        if is_probe:
            attempt.observers += bounds_checks(self.runner.devices)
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
        run = forward.run
        outputs = forward.outputs() if self.objective.loss is None else run.result[0]
        loss, has_hooks = self.losses.of_pass(forward)
        trace = forward.trace if is_proved else None
        graph, footprint = walk(loss.output), forward.footprint
        # Going block by block runs no hooks, neither the user's nor those that repair a node.
        is_whole = has_hooks or (footprint.cuts and any(map(needs_repair, graph)))
        calls = () if has_hooks or self.plan.reads_graph else forward.linear_calls
        heads = (find_head(loss, x) for x in calls if not run.changes.touches(x.operands))
        # One of the recomputed blocks is in memory at a time.
        forgotten = max(footprint.dropped - 2 * footprint.held - footprint.largest, 0)
        return MicroBatch(
            loss,
            graph,
            forward.size - (0 if is_whole else forgotten),
            forward.seed,
            outputs,
            forward.samples.batch,
            labels=None if trace is None else trace.node_labels(forward.loss_inputs()),
            may_have_hooks=has_hooks,
            is_random=run.is_random,
            changes=run.changes,
            linearity=self.runner.linearity,
            cuts=() if is_whole else footprint.cuts,
            head=next(heads, None),
            notes=forward.notes,
        )

    def require_fit(self, forward: ForwardPass, micro_batch: MicroBatch) -> None:
        """Refuses a micro-batch before any backward pass, if the job's cannot fit in `memory`."""
        plan, cuts = self.plan, () if self.plan.reads_graph else micro_batch.cuts
        copies = 0 if micro_batch.head else 3 if plan.order > 1 else 1
        output = micro_batch.loss.output.numel() * plan.like.element_size()
        peak = replace(forward.footprint, cuts=cuts).peak(plan.order, output, copies)
        require_room(peak if plan.order else 0, plan.memory, micro_batch.samples)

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
