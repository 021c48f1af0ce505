"""The value of a query: its loss on that one sample alone, whatever batch it comes in.

A mean over a batch divides by all its tokens, and that of one sample by its own.
"""

import torch
from torch import Tensor

from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.data import Data
from camber.objective.losses.base import BatchLoss, KnownLoss
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.objective import Objective, variant
from camber.runtime.micro_batch import MicroBatch


def shares_a_pass(loss: BatchLoss, objective: Objective) -> bool:
    """Whether `own_cotangents` knows the loss, so that one backward pass serves all its queries."""
    if loss.bypass or loss.owner is None or loss.as_function is not None:
        return False
    is_by_sample = isinstance(loss, GivenLoss) and objective.weight is None
    return is_by_sample or isinstance(loss, KnownLoss | GeneralLoss)


def may_see_others(micro_batch: MicroBatch) -> bool:
    """Whether its queries can run alone, and no trace has proved that this would change nothing."""
    batch, count = micro_batch.batch, micro_batch.samples
    # A coupling that was found has been refused, or accepted by `coupled`.
    is_unproved = count > 1 and micro_batch.labels is None and not micro_batch.coupling
    return is_unproved and bool(batches.lengths(batch)) and batches.is_regular(batch, count)


def own_cotangents(loss: BatchLoss) -> Tensor:
    """The gradient of each sample's own loss in its rows of the output."""
    if isinstance(loss, GeneralLoss):  # A call for each sample is cheap beside the model.
        arguments, count = loss.arguments_at(loss.leaf), loss.samples
        each = (batches.take(arguments, count, slice(n, n + 1)) for n in range(count))
        return gradients([torch.stack([loss.evaluate(*x)[0] for x in each]).sum()], [loss.leaf])[0]
    if loss.reduction == "sum" or not isinstance(loss, KnownLoss):
        return loss.gradient()
    terms = getattr(loss, "target_weights", None)  # Class weights, and zeros for ignored targets.
    counts = loss.sum_by_sample(torch.ones_like(loss.values) if terms is None else terms)
    return loss.gradient() / loss.spread(torch.where(counts == 0, 1, counts))


def separate(micro_batch: MicroBatch, sample: int, objective: Objective) -> Objective:
    """The objective on one sample of a micro-batch."""
    batch, count = micro_batch.batch, micro_batch.samples
    if count > 1:
        if not (batches.lengths(batch) and batches.is_regular(batch, count)):
            raise CamberError(
                "camber cannot take one query out of this batch, nor tell its own loss within it. "
                "Give the queries in batches of one."
            )
        batch = batches.take(batch, count, slice(sample, sample + 1))
    data = Data([batches.private_copy(batch)], False, True)
    return variant(objective, data=data, group=None, progress=False)
