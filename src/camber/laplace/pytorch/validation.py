"""Reads the targets of validation data off its loss."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.autograd.second_order import recording_gradients
from camber.autograd.tensors import widened
from camber.autograd.vjp import gradients
from camber.laplace import scores
from camber.laplace.likelihood import BERNOULLI, DISTRIBUTION, SOFTMAX, Likelihood
from camber.laplace.pytorch import densities
from camber.laplace.pytorch.reading import kind_of, output_in, returned_values
from camber.laplace.scores import Score, Scorer
from camber.objective.distributions import Parametrized
from camber.objective.objective import Objective
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Sums


def scorer_of(objective: Objective, likelihood: Likelihood, axis: int) -> Scorer:
    """Reads the targets once, with the weights, shifts and padding of the objective's own loss.

    Args:
        axis: That of the classes in the objective's output.
    """
    found: list[tuple[int, Score]] = []

    def add_distribution(parts: Parametrized, target: Any, samples: int) -> None:
        def score(mean: Tensor, variance: Tensor) -> Tensor:
            first, *others = parts.arguments.values()
            shaped = variance.reshape((samples, -1) if others else first.shape)
            variances = densities.split(parts, samples, shaped)
            return densities.predictive_loss(parts, target, variances)[None]

        found.append((sum(x.numel() for x in parts.arguments.values()), score))

    def work(data: Iterable[MicroBatch]) -> Sums:
        for micro_batch in data:
            output = output_in(objective, micro_batch)
            found.append((output.numel(), _score(micro_batch, output, axis)))
        return {}

    if likelihood.kind == DISTRIBUTION:
        densities.summed_loss(objective, add_distribution)
    else:
        plan = Plan.of(objective, "validation", record=returned_values, ordered=True)
        with recording_gradients():
            Passes(objective, plan).run(work)
    return Scorer(found)


def _score(micro_batch: MicroBatch, output: Tensor, axis: int) -> Score:
    loss: Any = micro_batch.loss
    (kind, has_link), read = kind_of(micro_batch), widened(loss.output.detach())

    def at_output(values: Tensor | float) -> Tensor:
        """Values for the entries that the loss reads, where those are in the output."""
        values = torch.zeros_like(read) + values
        return widened(gradients([loss.output], [output], [values])[0])

    if kind == SOFTMAX:  # The gradient is (Σq) p − q, for the mass q on each class.
        pulled = 0 if has_link else loss.as_output(loss.scale[..., None] * loss.probabilities)
        return partial(scores.softmax, at_output((pulled - loss.gradient()).clamp(min=0)), axis)
    if kind == BERNOULLI:
        ones = loss.mass * loss.target if has_link else loss.mass * read.sigmoid() - loss.gradient()
        return partial(
            scores.bernoulli, at_output(ones).flatten(), at_output(loss.mass - ones).flatten()
        )
    squares = at_output((widened(loss.gradient()) / 2).square())
    return partial(scores.gaussian, at_output(1).flatten(), squares.flatten())
