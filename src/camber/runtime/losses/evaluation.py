"""From the result of a forward pass to the `BatchLoss` that fits it."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

from torch import Tensor

from camber.autograd.graph import depends_on
from camber.autograd.replacements.overrides import Overrides
from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.distributions import as_given
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.combination import Combination, linear_form
from camber.objective.losses.fisher import FisherLoss
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.losses.links import find_link
from camber.objective.losses.recognition import LossCall, Recorder, is_bare, trace_rows
from camber.objective.objective import Objective
from camber.runtime.forward_pass import ForwardPass
from camber.runtime.isolation.bounds import bounds_checks
from camber.runtime.isolation.runner import Attempt, Runner, spare_from_hooks
from camber.runtime.isolation.state import Changes, Tripwire
from camber.runtime.plan import Plan

_LIBRARIES = ("peft.", "torch.", "transformers.")
_ROUTER_OPTIONS = ("output_router_logits", "router_aux_loss_coef")


def _copy_of_constant(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.clone()


class LossEvaluator:
    """Runs an objective's loss, or examines the one that its model returned."""

    def __init__(self, objective: Objective, plan: Plan, runner: Runner) -> None:
        self.objective, self.plan, self.runner = objective, plan, runner
        self._loss_writes = False

    @cached_property
    def has_router(self) -> bool:
        """Whether any term beside the known losses is the router's of a Hugging Face model."""
        holders = [
            m for m in self.objective.model.modules() if next(m.children(), None) is not None
        ]
        is_unchanged = all(type(m).__module__.startswith(_LIBRARIES) for m in holders)
        configs = (getattr(m, "config", None) for m in holders)
        is_routed = any(hasattr(config, name) for config in configs for name in _ROUTER_OPTIONS)
        return self.objective.forward is None and is_unchanged and is_routed

    def of_pass(self, forward: ForwardPass) -> tuple[BatchLoss, bool]:
        """The loss of a forward pass, and whether there may be hooks on its graph."""
        run, samples = forward.run, forward.count()
        outputs, target = run.result
        if self.objective.loss is None:
            return self._own_loss(forward), run.has_hooks
        loss, is_hooked = self.of_outputs(outputs, target, samples, forward.seed, run.changes)
        return loss, run.has_hooks or is_hooked

    def _own_loss(self, forward: ForwardPass) -> BatchLoss:
        """The loss that the model returned. The inputs of the known losses in it are the output."""
        run, recorder, samples = forward.run, forward.known_losses, forward.count()
        value, source = run.result[0], recorder.source_of(run.result[0])
        calls = recorder.behind(value)
        for call in calls:
            call.loss.samples, call.loss.owner = samples, call.owner(samples)
        if source and self._has_closed_form(source, run.changes):
            return source.loss
        given = GivenLoss(value, samples, recorder.weight())
        if source:
            given.weigh(source.loss.reduction, source.loss.weight)
            return given
        form = linear_form(value, calls, has_hooks=run.has_hooks) if calls else None
        if form is None or not all(self._has_closed_form(c, run.changes) for c in form.calls):
            return given
        # The GGN leaves the rest out, which is right for a router's term and not for any other.
        is_approximate = self.objective.coupled == "approximate"
        if form.rest is not None and not (self.has_router or is_approximate):
            return given
        given.hint = form.divisor() if given.hint is None else given.hint
        return Combination(form, given, splits_rest=is_approximate)

    def _has_closed_form(self, call: LossCall, changes: Changes) -> bool:
        """It holds if the call's other tensors are constants, and still have their values."""
        is_constant = not any(depends_on(x, self.plan.leaves) for x in call.others)
        return call.is_intact and is_constant and not changes.touches(call.others)

    def of_outputs(
        self, outputs: Any, target: Any, samples: int, seed: int, after: Changes
    ) -> tuple[BatchLoss, bool]:
        """The loss of an output, and whether its code may have put hooks on the graph."""
        if isinstance(self.objective.loss, FisherLoss):
            return self.objective.loss.of_batch(outputs, samples, self.plan.leaves), False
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

        call = recorder.source_of(value)
        if call and self._has_closed_form(call, changes) and isinstance(outputs, Tensor):
            known = call.loss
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
                attempt.observers += bounds_checks(self.runner.devices)
            attempt.overrides |= overrides or {}
            recorders.append(Recorder())
            with nullcontext() if overrides else recorders[-1]:
                return loss(as_given(given[0]), given[1])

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
