"""NewtonCG against dense solves."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import camber
from camber.optim import NewtonCG
from tests.optim.problems import Quadratic, batch, objective

EXACT = {"tol": 1e-13, "max_iter": 200}


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 3)).double()


def derivatives(model):
    """The gradient, the Hessian and the GGN on batch 0, by plain autograd."""
    x, y = batch(0)
    flat = parameters_to_vector(model.parameters()).detach()

    def output(flat):
        W, b, V, c = flat.split([16, 4, 12, 3])
        return (x.double() @ W.view(4, 4).T + b).sigmoid() @ V.view(3, 4).T + c

    def loss(logits):
        return nn.functional.cross_entropy(logits.view(-1, 3), y)

    derive, curve = torch.autograd.functional.jacobian, torch.autograd.functional.hessian
    J = derive(output, flat, vectorize=True).flatten(0, 1)
    ggn = J.T @ curve(loss, output(flat).flatten(), vectorize=True) @ J
    hessian = curve(lambda v: loss(output(v)), flat, vectorize=True)
    return derive(lambda v: loss(output(v)), flat), hessian, ggn


def change(model, optimizer):
    before = parameters_to_vector(model.parameters()).detach()
    optimizer.step(objective(model, 0))
    return before - parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    "options", [{}, {"curvature": "hbp"}, {"curvature": "hbp", "residual": "exact", "split": 2}]
)
def test_steps_on_a_quadratic(options):
    problem = Quadratic()
    optimizer = NewtonCG(problem.model.parameters(), 0.7, 0.3, weight_decay=0.2, **EXACT, **options)

    def formula(w, g):
        return w - 0.7 * (g + 0.2 * w) @ (problem.curvature + 0.5 * torch.eye(3)).inverse()

    problem.follow(optimizer, formula)


def test_groups_share_one_system_with_their_own_damping():
    model = network()
    gradient, _, ggn = derivatives(model)
    groups = [
        {"params": model[2].parameters(), "damping": 0.5, "lr": 0.25},
        {"params": model[0].parameters()},
    ]
    first = torch.arange(35) < 20
    solution = torch.linalg.solve(ggn + torch.where(first, 0.125, 0.5).diag(), gradient)
    found = change(model, NewtonCG(groups, 1, 0.125, **EXACT))
    torch.testing.assert_close(found, torch.where(first, 1, 0.25) * solution)


@pytest.mark.parametrize("residual", ["exact", "zero"])
@pytest.mark.parametrize(
    ("split", "runs"), [(1, [16, 4, 12, 3]), (2, [8, 8, 2, 2, 8, 4, 2, 1])], ids=["whole", "split"]
)
def test_blocks_and_sub_blocks(residual, split, runs):
    model = network()
    gradient, hessian, ggn = derivatives(model)
    mask = torch.block_diag(*(torch.ones(n, n) for n in runs))
    Q = mask * (hessian if residual == "exact" else ggn) + 0.25 * torch.eye(35)
    options = {"curvature": "hbp", "residual": residual, "split": split, **EXACT}
    found = change(model, NewtonCG(model.parameters(), 1, 0.25, **options))
    torch.testing.assert_close(found, torch.linalg.solve(Q, gradient))


@pytest.mark.parametrize("residual", ["zero", "clip", "abs"])
@pytest.mark.parametrize("averages", [(None, None), ("outer", "outer"), ("mean", "mean")])
def test_each_mode_solves_with_its_blocks(residual, averages):
    model = network()
    options = {"residual": residual, "average_input": averages[0], "average_params": averages[1]}
    Q = camber.hbp.curvature(objective(model, 0), **options).damped(0.01).to_dense()
    expected = torch.linalg.solve(Q, derivatives(model)[0])
    optimizer = NewtonCG(model.parameters(), 1, 0.01, curvature="hbp", **options, **EXACT)
    torch.testing.assert_close(change(model, optimizer), expected)


def test_negative_curvature_leaves_every_block_downhill():
    model = network()
    model[0].weight.data *= 6
    model[2].weight.data *= 10
    gradient, hessian, _ = derivatives(model)
    assert torch.linalg.eigvalsh(hessian[:16, :16])[0] < -0.01
    options = {"curvature": "hbp", "residual": "exact", **EXACT}
    found = change(model, NewtonCG(model.parameters(), 1, 0, **options))
    assert all(part.sum() > 0 for part in (found * gradient).split([16, 4, 12, 3]))


def test_one_iteration_is_the_cauchy_step():
    problem = Quadratic()

    def formula(w, g):
        return w - g * g.square().sum() / (g @ problem.curvature * g).sum()

    problem.follow(NewtonCG(problem.model.parameters(), 1, 0, tol=0, max_iter=1), formula)


def test_a_gradient_within_atol_gives_no_step():
    problem = Quadratic()
    problem.follow(NewtonCG(problem.model.parameters(), atol=1e3), lambda w, g: w, steps=1)


def test_a_parameter_that_only_the_loss_reads_gets_its_curvature():
    model, x, y = nn.Linear(3, 1).double(), torch.randn(9, 3).double(), torch.randn(9, 1).double()
    model.log_std = nn.Parameter(torch.tensor([-1.0], dtype=torch.float64))
    before = parameters_to_vector(model.parameters()).detach()

    def likelihood(output, target, log_std):
        return (((output - target) / log_std.exp()).square() / 2 + log_std).mean()

    def flat_loss(flat):
        return likelihood(x @ flat[:3, None] + flat[3], y, flat[4])

    # The model is linear, so the GGN is the Hessian.
    hessian = torch.autograd.functional.hessian(flat_loss, before) + 10 * torch.eye(5)
    expected = torch.linalg.solve(hessian, torch.autograd.functional.jacobian(flat_loss, before))
    problem = camber.Objective(model, lambda *pair: likelihood(*pair, model.log_std), (x, y))
    NewtonCG(model.parameters(), 1, 10, **EXACT).step(problem)
    torch.testing.assert_close(before - parameters_to_vector(model.parameters()), expected)
