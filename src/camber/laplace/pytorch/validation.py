"""The log loss of validation data, as a function of the predictive variances."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.second_order import recording_gradients
from camber.autograd.tensors import widened
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.laplace.likelihood import BERNOULLI, DISTRIBUTION, SOFTMAX, Likelihood
from camber.laplace.prediction import moderated
from camber.laplace.pytorch import densities
from camber.laplace.pytorch.reading import kind_of, output_in, returned_values
from camber.objective.distributions import Parametrized
from camber.objective.objective import Objective
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Sums

Score = Callable[[Tensor, Tensor], Tensor]
"""Maps some samples' flat means and variances to sums that add up over the data."""


class Scorer:
    """Reads the targets once, with the weights, shifts and padding of the objective's own loss.

    Its sums are the log loss alone or, for a Gaussian, three: with v the variance over σ², the
    number of terms, Σ log(1 + v), and Σ error² / (1 + v).

    Args:
        axis: That of the classes in the objective's output.
    """

    def __init__(self, objective: Objective, likelihood: Likelihood, axis: int) -> None:
        self._parts: list[tuple[int, Score]] = []  # Each with its number of output entries.
        if likelihood.kind == DISTRIBUTION:
            densities.summed_loss(objective, self._add_distribution)
            return

        def work(data: Iterable[MicroBatch]) -> Sums:
            for micro_batch in data:
                output = output_in(objective, micro_batch)
                self._parts.append((output.numel(), _score(micro_batch, output, axis)))
            return {}

        plan = Plan.of(objective, "validation", record=returned_values, ordered=True)
        with recording_gradients():
            Passes(objective, plan).run(work)

    def _add_distribution(self, parts: Parametrized, target: Any, samples: int) -> None:
        def score(mean: Tensor, variance: Tensor) -> Tensor:
            first, *others = parts.arguments.values()
            shaped = variance.view((samples, -1) if others else first.shape)
            return densities.predictive_loss(
                parts, target, densities.split(parts, samples, shaped)
            )[None]

        self._parts.append((sum(x.numel() for x in parts.arguments.values()), score))

    @property
    def entries(self) -> int:
        """Those of all outputs."""
        return sum(size for size, _ in self._parts)

    def __call__(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The sums for flat means and variances of all the data."""
        sizes, scores = zip(*self._parts, strict=True)
        if sum(sizes) != len(mean):
            raise CamberError("The validation loss reads another tensor than the model's output.")
        parts = zip(scores, mean.split(sizes), variance.contiguous().split(sizes), strict=True)
        return torch.stack([score(*own) for score, *own in parts]).cpu().double().sum(0)


def _score(micro_batch: MicroBatch, output: Tensor, axis: int) -> Score:
    loss: Any = micro_batch.loss
    (kind, has_link), read = kind_of(micro_batch), widened(loss.output.detach())

    def at_output(values: Tensor | float) -> Tensor:
        """Values for the entries that the loss reads, where those are in the output."""
        values = torch.zeros_like(read) + values
        return widened(gradients([loss.output], [output], [values])[0])

    if kind == SOFTMAX:  # The gradient is (Σq) p − q, for the mass q on each class.
        pulled = 0 if has_link else loss.as_output(loss.scale[..., None] * loss.probabilities)
        return partial(_softmax, at_output((pulled - loss.gradient()).clamp(min=0)), axis)
    if kind == BERNOULLI:
        ones = loss.mass * loss.target if has_link else loss.mass * read.sigmoid() - loss.gradient()
        return partial(_bernoulli, at_output(ones).flatten(), at_output(loss.mass - ones).flatten())
    squares = at_output((widened(loss.gradient()) / 2).square())
    return partial(_gaussian, at_output(1).flatten(), squares.flatten())


def _softmax(mass: Tensor, axis: int, mean: Tensor, variance: Tensor) -> Tensor:
    logarithms = moderated(mean, variance).view(mass.shape).log_softmax(axis)
    return -torch.where(mass > 0, mass * logarithms, 0).sum()[None]


def _bernoulli(ones: Tensor, zeros: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    logits = moderated(mean, variance)
    return (ones * F.softplus(-logits) + zeros * F.softplus(logits)).sum()[None]


def _gaussian(counts: Tensor, squares: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return torch.stack([counts, counts * variance.log1p(), squares / (1 + variance)]).sum(1)
