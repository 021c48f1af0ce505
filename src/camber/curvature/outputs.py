"""Passes over an objective's outputs, with no regard to its loss or its targets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional as F

from camber.autograd.second_order import recording_gradients
from camber.base.errors import CamberError
from camber.base.float32 import in_full_float32
from camber.capture.capture import Capture
from camber.objective import batches
from camber.objective.distributions import Parametrized
from camber.objective.forward import call_model, logits_of, run_forward
from camber.objective.losses.base import folded_owner
from camber.objective.losses.fisher import FisherLoss
from camber.objective.losses.general import as_one_tensor, floating_tensors
from camber.objective.objective import Objective, variant
from camber.per_sample.workspace import Workspace
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts, Sums


def output_of(objective: Objective, batch: Any) -> Any:
    """What the model hands to the loss, or else its own scalar loss. Logits keep their shape."""
    model, loss, forward = objective.model, objective.loss, objective.forward
    if forward is not None or isinstance(loss, FisherLoss):
        output = run_forward(model, loss, forward, batch)[0]
    elif loss is not None:
        output = run_forward(model, callable, None, batch)[0]  # This stand-in needs no target.
    else:
        output = logits_of(call_model(model, batch))
        is_named = isinstance(output, Mapping) and "loss" in output
        output = output["loss"] if is_named else getattr(output, "loss", output)
    return Parametrized.of(output) if isinstance(output, Distribution) else output


def side_by_side(output: Any, batch: Any) -> Tensor:
    """The tensors of an output as one, in the order of the `Jacobian`'s rows."""
    parts = floating_tensors(output)
    if len(parts) == 1:
        return parts[0]
    samples = batches.count_with_outputs(batch, parts, is_confirmed=True)
    if any(not part.ndim or len(part) % samples for part in parts):
        raise CamberError(
            "The tensors of the output differ in their first axis. Have `forward` return each "
            "with the samples along axis 0."
        )
    return as_one_tensor(parts, samples)


def outputs_only(objective: Objective, read: Callable[[Any], Tensor] | None = None) -> Objective:
    """An objective on this rank's data whose `loss.output` is the whole output.

    Args:
        read: Maps a batch to the tensor to take in place of the output.
    """

    def forward(model: nn.Module, batch: Any) -> Tensor:
        output = read(batch) if read else side_by_side(output_of(objective, batch), batch)
        if not output.ndim and objective.loss is None:
            return output  # The model's own loss. The output is what went into it.
        output = output if output.ndim else output[None]  # One sample, after `squeeze()`.
        output = output.clamp(min=torch.finfo(output.dtype).min)  # A logit may be masked by −∞.
        return F.mse_loss(output, output.detach(), reduction="sum")

    unset = dict.fromkeys(["loss", "penalty", "reduction", "weight", "group"])
    return variant(objective, forward=forward, **unset)


def column_count(micro_batch: MicroBatch) -> int:
    """C, the entries of one sample's output."""
    loss = micro_batch.loss
    expected, owner = folded_owner(loss.output, loss.samples), loss.owners()
    if expected is None or not (owner is expected or torch.equal(owner, expected)):
        raise CamberError(
            "The samples have unequal shares of the output that the model's loss reads. Have "
            "`forward` return (output, target), and pass the loss as `loss`."
        )
    return loss.output.numel() // loss.samples


def unit_cotangents(micro_batch: MicroBatch, columns: Iterable[int]) -> Iterator[Tensor]:
    """Each picks one entry of every sample's output."""
    output = micro_batch.loss.output
    for column in columns:
        unit = output.new_zeros(output.shape)
        unit.view(micro_batch.samples, -1)[:, column].fill_(1)
        yield unit


@in_full_float32
def visit_graphs(
    objective: Objective, plan: Plan, visit: Callable[[Capture], None], *, is_part: bool = False
) -> Counts:
    """One pass over the data, with a capture of each micro-batch's graph."""
    plan = replace(plan, order=1, per_sample=True, reads_graph=True)
    workspace = Workspace(plan.like, plan.memory)

    def work(data: Iterable[MicroBatch]) -> Sums:
        for micro_batch in data:
            micro_batch.require_separate_samples(objective.coupled)
            capture = Capture(micro_batch, plan.parameters, workspace)
            capture.expect_many_cotangents()
            visit(capture)
            del micro_batch, capture  # Their graph must be gone before the next is built.
        return {}

    with recording_gradients():
        counts = Passes(objective, plan, is_part=is_part).run(work)[1]
    counts.require_linear(plan.label)
    return counts
