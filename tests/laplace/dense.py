"""A Laplace approximation from dense float64 Jacobians and a given GGN."""

import math
from dataclasses import dataclass

import torch

import camber
from tests.reference import Problem, flat

CURVATURES = {
    "kronecker": camber.KFLR(),
    "joint EKFAC": camber.EKFAC(bias="joint"),
    "diagonal": camber.DiagGGN(),
    "full": "full",
    "low rank": 2,
}


def jacobian(model, x):
    """(N, C, P)."""
    return Problem(model, None, (x, None)).jacobian.unflatten(0, (len(x), -1))


def approximation(curvature, objective, ggn, factor):
    """The structure's form of `ggn`, which is `factor` times the objective's own."""
    if isinstance(curvature, camber.DiagGGN):
        return ggn.diagonal().diag()
    if isinstance(curvature, int):
        values, vectors = torch.linalg.eigh(ggn)
        return vectors[:, -curvature:] * values[-curvature:] @ vectors[:, -curvature:].T
    return ggn if curvature == "full" else factor * camber.collect(objective, curvature).to_dense()


@dataclass
class Dense:
    """`loss` is the summed negative log-likelihood, and `terms` counts a Gaussian's."""

    model: torch.nn.Module
    ggn: torch.Tensor
    loss: float
    prior: object = 1.0
    noise: object = 1.0
    temperature: float = 1.0
    terms: int = 0

    @property
    def named(self):
        return {name: p.detach() for name, p in self.model.named_parameters() if p.requires_grad}

    @property
    def diagonal(self):
        prior = (
            self.prior if isinstance(self.prior, dict) else dict.fromkeys(self.named, self.prior)
        )
        return flat({name: prior[name] * torch.ones_like(p) for name, p in self.named.items()})

    @property
    def precision(self):
        return self.ggn / (self.noise**2 * self.temperature) + self.diagonal.diag()

    @property
    def evidence(self):
        noise = torch.as_tensor(self.noise, dtype=torch.float64)
        likelihood = -self.loss / (noise**2 * self.temperature)
        likelihood = likelihood - self.terms * (noise * math.sqrt(2 * math.pi)).log()
        prior = self.diagonal @ flat(self.named).square() - self.diagonal.log().sum()
        return likelihood - (self.precision.logdet() + prior) / 2

    def covariance(self, rows):
        return rows @ self.precision.inverse() @ rows.mT

    def variance(self, rows):
        return self.covariance(rows).diagonal(dim1=1, dim2=2)


def moderated(mean, variance):
    return mean.detach() / (1 + math.pi / 8 * variance.reshape_as(mean)).sqrt()
