"""Reads the likelihood off an objective's loss, and the logits off its model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from camber.autograd.second_order import recording_gradients
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.laplace.likelihood import BERNOULLI, DISTRIBUTION, GAUSSIAN, SOFTMAX, Likelihood
from camber.objective import batches
from camber.objective.distributions import Parametrized
from camber.objective.forward import logits_of
from camber.objective.losses import elementwise, softmax
from camber.objective.losses.links import follows_sigmoid, last_nodes
from camber.objective.objective import Objective
from camber.runtime import ranks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Sums

_KINDS: dict[type, tuple[str, bool]] = {  # With whether a link comes before it.
    softmax.CrossEntropy: (SOFTMAX, False),
    softmax.NegativeLogLikelihood: (SOFTMAX, True),
    elementwise.BinaryCrossEntropyWithLogits: (BERNOULLI, False),
    elementwise.BinaryCrossEntropy: (BERNOULLI, True),
    elementwise.SquaredError: (GAUSSIAN, False),
}


def refuse_loss(cause: str) -> NoReturn:
    raise CamberError(
        f"Laplace needs a negative log-likelihood as the loss, and {cause}. Use a cross-entropy, a "
        "binary cross-entropy or a squared error of the output itself, with any scaling done in "
        "`forward`. Or have the model return a torch.distributions object."
    )


def kind_of(micro_batch: MicroBatch) -> tuple[str, bool]:
    """The kind of likelihood, and whether a link comes last in the model."""
    loss: Any = micro_batch.loss
    if isinstance(micro_batch.outputs, Parametrized):
        return DISTRIBUTION, False
    if type(loss) not in _KINDS:
        refuse_loss("camber does not recognise this one")
    kind, has_link = _KINDS[type(loss)]
    if has_link and kind == BERNOULLI and not follows_sigmoid(loss.output):
        refuse_loss("this binary cross-entropy follows no sigmoid")
    if has_link and kind == SOFTMAX and loss.weight and not bool(loss.scale.any()):
        refuse_loss("this NLLLoss follows no log-softmax")
    return kind, has_link


@contextmanager
def returned_values(model: nn.Module, batch: Any) -> Iterator[list[Any]]:
    """Gives a list, and fills it with what the model returns. It is for `Plan.record`."""
    found: list[Any] = []
    handle = model.register_forward_hook(lambda _, __, output: found.append(logits_of(output)))
    try:
        yield found
    finally:
        handle.remove()


def _returned(micro_batch: MicroBatch) -> Tensor | None:
    last = micro_batch.notes[-1] if micro_batch.notes else None
    return last if isinstance(last, Tensor) and last.ndim else None


def output_in(objective: Objective, micro_batch: MicroBatch) -> Tensor:
    """The tensor of this graph that `output_of` would give."""
    if objective.forward is None and (returned := _returned(micro_batch)) is not None:
        return returned
    return micro_batch.loss.output if objective.loss is None else micro_batch.outputs


def _axis(micro_batch: MicroBatch, tensor: Tensor | None, kind: str) -> int | None:
    """Where the loss finds its classes in a tensor, if it reads that tensor's own entries."""
    read = micro_batch.loss.output
    if tensor is None or not (tensor is read or tensor.grad_fn in last_nodes(read)):
        return None
    if kind != SOFTMAX:
        return -1
    # Each class has a bit pattern. Sent back, a bit marks the entries that are of such classes.
    classes = torch.arange(read.shape[1], device=read.device)
    fitting = [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] == len(classes)]

    def marks(bits: Tensor) -> Tensor:
        cotangent = bits.view(-1, *[1] * (read.ndim - 2)).expand_as(read).to(read.dtype)
        return gradients([read], [tensor], [cotangent])[0] != 0

    is_read = marks(classes >= 0)
    for bit in range(len(classes).bit_length()):
        bits = (classes >> bit) % 2 == 1
        found = marks(bits)
        fitting = [
            axis
            for axis in fitting
            if torch.equal(found, is_read & bits.view(-1, *[1] * (tensor.ndim - axis - 1)))
        ]
    return None if not fitting else -1 if fitting[-1] == tensor.ndim - 1 else fitting[-1]


@dataclass(frozen=True)
class Probe:
    """What the first micro-batch shows.

    Attributes:
        example: Its distribution and its number of samples, if the output is a distribution.
    """

    likelihood: Likelihood
    example: tuple[Parametrized, int] | None = None


def probe(objective: Objective) -> Probe:
    found: list[Probe] = []

    def work(data: Iterable[MicroBatch]) -> Sums:
        for micro_batch in data:
            kind, has_link = kind_of(micro_batch)
            if kind == DISTRIBUTION:
                example = batches.detached(micro_batch.outputs), micro_batch.samples
                found.append(Probe(Likelihood(kind), example))
            else:
                tensors = output_in(objective, micro_batch), _returned(micro_batch)
                axis, model_axis = (_axis(micro_batch, tensor, kind) for tensor in tensors)
                found.append(Probe(Likelihood(kind, axis, model_axis, has_link)))
            if micro_batch.loss.terms:
                break
        return {}

    plan = Plan.of(objective, "Laplace", record=returned_values)
    with recording_gradients():
        Passes(objective, plan).run(work)
    shared = ranks.gather(objective.group, [Probe(own.likelihood) for own in found[-1:]])
    return found[-1] if found else next(own for each in shared for own in each)
