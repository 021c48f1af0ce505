"""Dense values from plain first derivatives on one whole batch. It shares no code with camber."""

import copy
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

import camber


class Net(nn.Module):
    """A module from a function of (self, x) and named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)

    def forward(self, x):
        return self.run(self, x)


def mlp(activation=nn.Tanh, inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 5), activation(), nn.Linear(5, outputs)).double()


def classification(samples=7, inputs=4, classes=3):
    return torch.randn(samples, inputs, dtype=torch.float64), torch.randint(classes, (samples,))


def cut(batch, *sizes):
    if isinstance(batch, dict):
        return [dict(zip(batch, part, strict=True)) for part in cut(list(batch.values()), *sizes)]
    return list(zip(*(tensor.split(sizes) for tensor in batch), strict=True))


def flat(result, leading=0):
    return torch.cat([t.reshape(*t.shape[:leading], -1) for t in result.values()], -1)


def by_products(operator):
    """The matrix from the operator's products, which `to_dense` may not use."""
    return operator @ torch.eye(operator.shape[1], dtype=operator.dtype)


def assert_near(actual, expected, tolerance=1e-9):
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()


@dataclass
class Problem:
    """`terms` is the unreduced form of a loss function; `link` a last layer that counts as loss."""

    model: nn.Module
    loss: object
    batch: object
    forward: object = None
    terms: object = None
    reduction: str = "mean"
    link: object = None
    options: dict = field(default_factory=dict)

    def objective(self, *sizes, **options):
        model = self.model if self.link is None else nn.Sequential(self.model, self.link)
        data = cut(self.batch, *sizes) if sizes else self.batch
        options = {
            "forward": self.forward,
            "single_batch": not sizes,
            "seed": 0,
            **self.options,
            **options,
        }
        return camber.Objective(model, self.loss, data, **options)

    @property
    def parameters(self):
        return [p for p in self.model.parameters() if p.requires_grad]

    def run(self):
        with torch.backends.cudnn.flags(enabled=False):  # its RNNs have no backward in eval()
            if self.forward:
                return self.forward(self.model, self.batch)
            return self.model(self.batch[0]), self.batch[1]

    def value(self, output, target):
        return self.loss(output if self.link is None else self.link(output), target)

    def slope(self, scalar):
        found = torch.autograd.grad(
            scalar, self.parameters, retain_graph=True, materialize_grads=True
        )
        return torch.cat([g.to_dense().flatten() for g in found])

    @property
    def samples(self):
        return len(next(iter(self.batch.values() if isinstance(self.batch, dict) else self.batch)))

    def gradient(self):
        return self.slope(self.value(*self.run()))

    def sample_losses(self):
        output, target = self.run()
        terms = self.terms
        if terms is None:
            terms = copy.deepcopy(self.loss)
            terms.reduction = "none"
        linked = output if self.link is None else self.link(output)
        totals = terms(linked, target).reshape(self.samples, -1).sum(1)
        count = self.samples if getattr(self.loss, "reduction", self.reduction) == "mean" else 1
        return totals * (count * self.value(output, target) / totals.sum()).detach()

    @cached_property
    def sample_gradients(self):
        return torch.stack([self.slope(loss) for loss in self.sample_losses()])

    @cached_property
    def jacobian(self):
        return torch.stack([self.slope(entry) for entry in self.run()[0].flatten()])

    @cached_property
    def ggn(self):
        output, target = self.run()
        middle = torch.autograd.functional.hessian(lambda z: self.value(z, target), output.detach())
        return self.jacobian.T @ middle.reshape(output.numel(), -1) @ self.jacobian

    def difference(self, function, direction, step=1e-6):
        """The derivative of `function()` along a flat direction, by central differences."""
        start, sides = nn.utils.parameters_to_vector(self.parameters).detach(), []
        for sign in (1, -1, 0):
            parts = (start + sign * step * direction).split([p.numel() for p in self.parameters])
            for parameter, part in zip(self.parameters, parts, strict=True):
                parameter.data = part.view_as(parameter).clone()
            sides.append(function() if sign else None)
        return (sides[0] - sides[1]) / (2 * step)

    def hessian_times(self, vector):
        return self.difference(self.gradient, vector)

    @cached_property
    def hessian(self):
        units = torch.eye(len(self.gradient()), dtype=torch.float64)
        return torch.stack([self.hessian_times(unit) for unit in units])
