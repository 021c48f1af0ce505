"""`GaussNewton` and the adaptive damping, against dense solves in float64."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

import camber
from camber import optim
from examples import pinn


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("memory", [None, 2e5], ids=["root", "dense"])
@pytest.mark.parametrize("samples", [4, 80], ids=["sample space", "parameter space"])
@pytest.mark.parametrize("first_damping", [0.1, 0.5])
def test_a_step_solves_the_damped_normal_equations(samples, first_damping, memory):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x, y, theta = torch.randn(samples, 3).double(), torch.randn(samples, 2).double(), vector(model)
    a, b = (
        camber.Objective(model, nn.MSELoss(reduction="sum"), (x[s], y[s]), memory=memory)
        for s in (slice(1), slice(1, None))
    )
    weights = torch.tensor([3.0] + [1.0] * (samples - 1)).double().sqrt()[:, None]

    def residuals(v):
        return (weights * (functional_call(model, a.layout.unflatten(v), x) - y)).flatten()

    J, r = jacrev(residuals)(theta), residuals(theta)
    shift = torch.tensor([first_damping] * 16 + [0.1] * 10, dtype=torch.float64) + 0.01
    step = torch.linalg.solve(2 * J.T @ J + shift.diag(), 2 * J.T @ r + 0.01 * theta)
    groups = [
        {"params": model[0].parameters(), "damping": first_damping},
        {"params": model[2].parameters()},
    ]
    loss = optim.GaussNewton(groups, 0.7, 0.1, adaptive=False, weight_decay=0.01).step(3 * a + b)
    torch.testing.assert_close(loss, r @ r)
    torch.testing.assert_close(vector(model), theta - 0.7 * step)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_defaults_solve_least_squares_at_any_scale(scale):
    model, x, y = nn.Linear(5, 1, bias=False), torch.randn(30, 5), torch.randn(30, 1)
    optimizer = optim.GaussNewton(model.parameters())
    for _ in range(8):
        optimizer.step(scale * camber.Objective(model, nn.MSELoss(), (x, y)))
    torch.testing.assert_close(model.weight.T, torch.linalg.lstsq(x, y).solution, atol=1e-4, rtol=0)


def test_a_singular_batch_is_solved_after_many_good_steps():
    model = nn.Linear(2, 1, bias=False)
    optimizer = optim.GaussNewton(model.parameters())
    for _ in range(90):  # Each divides the damping by three.
        optimizer.step(camber.Objective(model, nn.MSELoss(), (torch.eye(2), torch.randn(2, 1))))
    for x in (torch.tensor([[1.0, 1.0], [2.0, 2.0]]), torch.tensor([[1.0, 3.0]])):
        for _ in range(3):
            optimizer.step(camber.Objective(model, nn.MSELoss(), (x, x[:, :1])))
        torch.testing.assert_close(model(x), x[:, :1], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_adaptive_damping_keeps_newton_cg_from_diverging():
    def losses(adaptive):
        model, inside, edge = pinn.problem(0, 12, 60, 20)
        total = camber.Objective(model, nn.MSELoss(), inside, forward=pinn.equation)
        total += camber.Objective(model, nn.MSELoss(), edge)
        optimizer = optim.NewtonCG(model.parameters(), lr=1, adaptive=adaptive, max_iter=15)
        return torch.stack([optimizer.step(total) for _ in range(12)])

    plain, adaptive = losses(False), losses(True)
    assert plain.max() > 2 * plain[0]
    assert (adaptive.diff() < 0).all()
    assert adaptive[-1] < 0.05 * adaptive[0]
