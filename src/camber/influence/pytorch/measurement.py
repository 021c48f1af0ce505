"""The value of a query: its loss on that one sample alone, whatever batch it comes in."""

from dataclasses import replace

import torch
from torch import Tensor

from camber.autograd.graph import walk
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.losses.base import KnownLoss
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.objective import Objective
from camber.runtime.micro_batch import MicroBatch


def each_alone(micro_batch: MicroBatch, objective: Objective) -> tuple[MicroBatch, Tensor]:
    """The micro-batch to go back through, and the cotangent of its samples' own losses.

    A mean over the whole batch divides by all its tokens, and that of one sample by its own.
    """
    loss = micro_batch.loss
    loss.require_no_bypass()
    if loss.as_function is not None:
        loss = loss.as_function
        micro_batch = replace(micro_batch, loss=loss, graph=walk(loss.output))
    if isinstance(loss, GeneralLoss):
        return micro_batch, _by_evaluation(loss)
    if loss.reduction == "sum" or (isinstance(loss, GivenLoss) and objective.weight is None):
        return micro_batch, loss.gradient()
    if not isinstance(loss, KnownLoss):
        raise CamberError(
            "camber cannot tell what this loss is on one query alone. Have `forward` return one "
            "value for each query, with loss=None and no `weight`."
        )
    terms = getattr(loss, "target_weights", None)  # Class weights, and zeros for ignored targets.
    counts = loss.sum_by_sample(torch.ones_like(loss.values) if terms is None else terms)
    return micro_batch, loss.gradient() / loss.spread(torch.where(counts == 0, 1, counts))


def _by_evaluation(loss: GeneralLoss) -> Tensor:
    """Calls the loss on each sample's output, which is cheap beside the model."""
    arguments, count = loss.arguments_at(loss.leaf), loss.samples
    values = [
        loss.evaluate(*batches.take(arguments, count, slice(n, n + 1)))[0] for n in range(count)
    ]
    return gradients([torch.stack(values).sum()], [loss.leaf])[0]
