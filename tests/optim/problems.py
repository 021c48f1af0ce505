"""A quadratic with known derivatives, a small classifier, and one of each optimizer."""

import copy
from functools import partial

import torch
from torch import nn

import camber
from camber import optim

OPTIMIZERS = {
    "diag_newton": partial(optim.DiagNewton, accumulate="mean", window=3, momentum=0.5),
    "line_search": optim.LineSearch,
    "polyak": partial(optim.LineSearch, preconditioner="ggn", rule="polyak", accumulate="ams"),
    "newton_cg": partial(optim.NewtonCG, momentum=0.5, max_iter=5),
    "gauss_newton": optim.GaussNewton,
    "kfac": partial(optim.KFAC, factor_interval=2, inverse_interval=4),
}


class Quadratic:
    """Least squares on a linear map. Its weight W (O, I) has the Hessian I ⊗ `curvature`."""

    def __init__(self, seed=0, outputs=2):
        self.generator = torch.Generator().manual_seed(seed)
        self.model = nn.Linear(3, outputs, bias=False).double()
        self.weight = self.model.weight.data
        self.weight.copy_(self._draw(outputs, 3))
        self.next_batch()

    def _draw(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def next_batch(self):
        self.x, self.y = (
            self._draw(8, 3) * torch.tensor([3, 1, 0.5]),
            self._draw(8, len(self.weight)),
        )
        self.curvature = 2 * self.x.T @ self.x / self.y.numel()
        self.diagonal = self.curvature.diag().expand_as(self.weight)
        self.objective = camber.Objective(self.model, nn.MSELoss(), (self.x, self.y))

    def loss(self, weight):
        return float((self.x @ weight.T - self.y).square().mean())

    def gradient(self, weight):
        return 2 * (self.x @ weight.T - self.y).T @ self.x / self.y.numel()

    def follow(self, optimizer, formula, steps=5):
        """Checks steps on changing batches against `formula(weight, gradient) -> next weight`."""
        weight = self.weight.clone()
        for _ in range(steps):
            self.next_batch()
            loss = optimizer.step(self.objective)
            torch.testing.assert_close(float(loss), self.loss(weight))
            weight = formula(weight, self.gradient(weight))
            torch.testing.assert_close(self.weight, weight, rtol=1e-7, atol=1e-9)


def classifier():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3)
    )


def batch(seed, samples=24):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def objective(model, seed, **options):
    x, y = batch(seed)
    x = x.to(next(model.parameters()).dtype)
    return camber.Objective(model, nn.CrossEntropyLoss(), (x, y), **options)


def snapshot(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()])


def same(first, second):
    """Whether two nested values are equal, bit for bit."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second
