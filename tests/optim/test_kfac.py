"""KFAC against its formula, on least squares where the factors are known."""

import pytest
import torch
from torch import nn

import camber
from camber.optim import KFAC
from tests.optim.problems import Quadratic, batch

EYE = torch.eye(3, dtype=torch.float64)


@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize("limit", [None, 0.01])
@pytest.mark.parametrize(("collecting", "inverting"), [(1, 1), (2, 3)])
def test_steps_on_a_quadratic(factored, limit, collecting, inverting):
    problem = Quadratic()  # B is 2/O times the identity, which is the identity
    optimizer = KFAC(
        problem.model.parameters(),
        0.2,
        0.3,
        momentum=0.5,
        norm_constraint=limit,
        decay=0.6,
        factor_interval=collecting,
        inverse_interval=inverting,
        factored_damping=factored,
        samples=None,
        weight_decay=0.1,
    )
    step, A, inverse, velocity = 0, 0, None, 0

    def formula(w, g):
        nonlocal step, A, inverse, velocity
        if step % collecting == 0:
            share = [1, 0.5, 0.4][min(step // collecting, 2)]
            A = (1 - share) * A + share * problem.x.T @ problem.x / 8
        if step % inverting == 0 and factored:
            pi = (A.trace() / 3).sqrt()
            inverse = (A + pi * 0.4**0.5 * EYE).inverse() / (1 + 0.4**0.5 / pi)
        elif step % inverting == 0:
            inverse = (A + 0.4 * EYE).inverse()
        g, step = g + 0.1 * w, step + 1
        direction = g @ inverse
        scale = 1 if limit is None else min(1, (limit / (0.2**2 * (g * direction).sum())) ** 0.5)
        velocity = 0.5 * velocity + scale * direction
        return w - 0.2 * velocity

    problem.follow(optimizer, formula, steps=8)


def test_one_undamped_step_solves_least_squares_with_a_bias():
    model, x, y = nn.Linear(3, 2).double(), torch.randn(9, 3).double(), torch.randn(9, 2).double()
    optimizer = KFAC(model.parameters(), 1, 0, norm_constraint=None, samples=None)
    optimizer.step(camber.Objective(model, nn.MSELoss(), (x, y)))
    solution = torch.linalg.lstsq(nn.functional.pad(x, (0, 1), value=1), y).solution
    torch.testing.assert_close(torch.cat([model.weight.T, model.bias[None]]), solution)


def test_a_new_damping_counts_at_once():
    problem = Quadratic()
    options = {"norm_constraint": None, "factored_damping": False, "samples": None, "momentum": 0}
    optimizer = KFAC(problem.model.parameters(), 0.1, 1, **options)
    optimizer.step(problem.objective)
    optimizer.param_groups[0]["damping"] = 5
    inverse = (problem.curvature + 5 * EYE).inverse()
    problem.follow(optimizer, lambda w, g: w - 0.1 * g @ inverse, steps=1)


def test_an_idle_expert_keeps_its_factors():
    def forward(model, batch):
        return model[chosen](batch[0]), batch[1]

    experts = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
    alone = nn.ModuleList([nn.Linear(4, 3)])
    alone[0].load_state_dict(experts[0].state_dict())
    options = {"factor_interval": 1, "inverse_interval": 1, "samples": None, "momentum": 0}
    both, single = KFAC(experts.parameters(), **options), KFAC(alone.parameters(), **options)
    for seed, chosen in enumerate([0, 1, 0, 1, 1, 0]):
        for model, optimizer in [(experts, both), (alone, single)][: 2 - chosen]:
            loss = nn.CrossEntropyLoss()
            optimizer.step(camber.Objective(model, loss, batch(seed), forward=forward))
    torch.testing.assert_close(experts[0].state_dict(), alone[0].state_dict())
