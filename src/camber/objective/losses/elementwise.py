"""Losses with one term for each entry of the output: squared error and binary cross-entropy."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.tensors import widened
from camber.autograd.vjp import gradients
from camber.objective.losses.base import Factors, KnownLoss
from camber.objective.losses.links import follows_sigmoid, ratio


class ElementwiseLoss(KnownLoss):
    def __init__(self, output: Tensor, values: Tensor) -> None:
        super().__init__(output, values, values.numel(), values.numel())

    @staticmethod
    def accepts(input: Tensor, target: Tensor) -> bool:
        return input.shape == target.shape and input.ndim > 0 and input.numel() > 0

    @abstractmethod
    def second_derivative(self, output: Tensor) -> Tensor:
        """Of each term, broadcastable to the output."""

    @cached_property
    def _diagonal(self) -> Tensor:
        output = widened(self.output.detach())
        return self.second_derivative(output).detach().expand_as(output)

    def hessian_times(self, tangent: Tensor) -> Tensor:
        return self._diagonal * tangent

    def rank(self) -> int:
        return 1

    def curved(self) -> Tensor:
        return self._diagonal.reshape(len(self.output), -1) != 0

    def factors(self) -> Factors:
        yield self._diagonal.reshape(len(self.output), -1), self._diagonal.new_ones(1, 1, 1)

    def sum_by_term(self, entries: Tensor) -> Tensor:
        return entries


class SquaredError(ElementwiseLoss):
    """`F.mse_loss`."""

    def __init__(self, input: Tensor, target: Tensor) -> None:
        super().__init__(input, F.mse_loss(widened(input), widened(target), reduction="none"))

    def second_derivative(self, output: Tensor) -> Tensor:
        return output.new_full((), 2)


class Regression(ElementwiseLoss):
    """A `function` such as `F.huber_loss`, whose second derivative autograd gives."""

    def __init__(
        self, function: Callable[..., Tensor], input: Tensor, target: Tensor, **options: float
    ) -> None:
        self._terms = partial(function, target=widened(target), reduction="none", **options)
        super().__init__(input, self._terms(widened(input)))

    def second_derivative(self, output: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = output.detach().requires_grad_()
            (slopes,) = gradients([self._terms(leaf).sum()], [leaf], create_graph=True)
            return gradients([slopes.sum()], [leaf])[0]


class BinaryCrossEntropyWithLogits(ElementwiseLoss):
    """`F.binary_cross_entropy_with_logits`."""

    def __init__(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
    ) -> None:
        wide = widened(input)
        values = F.binary_cross_entropy_with_logits(
            wide, target.to(wide), weight, pos_weight=pos_weight, reduction="none"
        )
        super().__init__(input, values)
        self.mass = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
        self.mass = self.mass if weight is None else self.mass * weight

    def second_derivative(self, output: Tensor) -> Tensor:
        return self.mass * output.sigmoid() * (-output).sigmoid()


class BinaryCrossEntropy(ElementwiseLoss):
    """`F.binary_cross_entropy`. A sigmoid that comes last counts as part of the loss."""

    def __init__(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> None:
        wide = widened(input)
        self.target, self.mass = target.to(wide), 1 if weight is None else weight.to(wide)
        values = F.binary_cross_entropy(wide, self.target, reduction="none") * self.mass
        super().__init__(input, values)

    def second_derivative(self, output: Tensor) -> Tensor:
        if follows_sigmoid(self.output):
            # Between two of the sigmoid's Jacobians this is p(1 − p), the Hessian in the logit.
            return self.mass * ratio(1, output * (1 - output))
        return self.mass * (
            ratio(self.target, output**2) + ratio(1 - self.target, (1 - output) ** 2)
        )
