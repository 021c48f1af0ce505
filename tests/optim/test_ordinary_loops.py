"""Closures, another objective's curvature, distributed checkpoints and `Preconditioner`."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributions import Normal

import camber
from camber import optim
from tests.optim.problems import OPTIMIZERS, batch, classifier, objective, same


def test_every_way_to_give_the_objective_takes_the_same_step():
    start, calls, ends = classifier(), [], []
    for step in (
        lambda optimizer, given: optimizer.step(given),
        lambda optimizer, given: optimizer.step(objective=given),
        lambda optimizer, given: optimizer.step(lambda: given),
        lambda optimizer, given: optimizer.step(
            closure=lambda: calls.append(torch.is_grad_enabled()), objective=given
        ),
        lambda optimizer, given: optimizer.step(1 * given, curvature=given),
    ):
        model = copy.deepcopy(start)
        given = camber.Objective(model, nn.CrossEntropyLoss(), batch(0), seed=1)
        with torch.no_grad():
            step(optim.DiagNewton(model.parameters(), curvature="ggn"), given)
        ends.append(model.state_dict())
    assert calls == [True]
    assert not same(start.state_dict(), ends[0])
    torch.testing.assert_close(ends, [ends[0]] * len(ends))
    with pytest.raises(camber.CamberError, match="same model"):
        optim.KFAC(model.parameters()).step(objective(model, 0), curvature=objective(start, 0))
    with pytest.raises(camber.CamberError, match=r"camber\.Objective"):
        optim.KFAC(model.parameters()).step()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_scale = (
            nn.Linear(3, 2, bias=False),
            nn.Parameter(torch.tensor([-1.0, 0.5])),
        )

    def forward(self, states):
        return Normal(self.mean(states), self.log_scale.exp())


@pytest.mark.parametrize(
    "build",
    [
        partial(optim.NewtonCG, tol=1e-12),
        partial(optim.GaussNewton, adaptive=False),
        partial(optim.KFAC, samples=None, momentum=0, norm_constraint=None, factored_damping=False),
    ],
)
def test_a_natural_gradient_step_of_a_gaussian_policy(build):
    policy, (states, actions) = Policy().double(), torch.randn(9, 5).double().split(3, 1)
    advantages = torch.randn(9).double()

    def surrogate(distribution, target):
        return -(distribution.log_prob(target[0]).sum(1) * target[1]).mean()

    surrogate(policy(states), (actions, advantages)).backward()
    weight, log_scale = policy.mean.weight.detach().clone(), policy.log_scale.detach().clone()
    for row, (precision, g) in enumerate(
        zip((-2 * log_scale).exp(), policy.mean.weight.grad, strict=True)
    ):
        fisher = precision * states.T @ states / 9
        weight[row] -= 0.01 * torch.linalg.solve(fisher + 0.25 * torch.eye(3), g)
    log_scale -= 0.01 * policy.log_scale.grad / 2.25

    build(policy.parameters(), lr=0.01, damping=0.25).step(
        camber.Objective(policy, surrogate, (states, (actions, advantages))),
        curvature=camber.Objective(policy, camber.FisherLoss(), states),
    )
    torch.testing.assert_close([policy.mean.weight, policy.log_scale], [weight, log_scale])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_distributed_checkpoint_resumes_in_a_new_optimizer(name, tmp_path):
    model = classifier()
    model[0].weight.requires_grad_(False)
    optimizer = OPTIMIZERS[name](model.parameters())
    for seed in range(3):
        optimizer.step(objective(model, seed))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)

    twin = copy.deepcopy(model)
    resumed = OPTIMIZERS[name](twin.parameters(), lr=0.123)
    state = get_optimizer_state_dict(twin, resumed)
    assert resumed.param_groups[0]["lr"] == 0.123
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, state)
    for seed in range(3, 5):
        optimizer.step(objective(model, seed))
        resumed.step(objective(twin, seed))
    assert same(model.state_dict(), twin.state_dict())


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def backward(model, seed):
    model.zero_grad()
    x, y = batch(seed)
    nn.functional.cross_entropy(model(x.double()), y).backward()
    return gradients(model)


@pytest.mark.parametrize(
    "quantity",
    [
        camber.KFAC(),
        camber.KFLR(bias="joint"),
        camber.EKFAC(),
        camber.DiagGGN(),
        camber.DiagHessian(),
    ],
)
def test_the_preconditioner_solves_with_the_latest_curvature(quantity):
    model = classifier().double().eval()
    preconditioner = optim.Preconditioner(model.parameters(), quantity, 0.1)
    with pytest.raises(camber.CamberError, match="update"):
        preconditioner.apply()
    for seed in range(1 if getattr(quantity, "samples", None) else 2):
        before = backward(model, seed)
        preconditioner.update(given := objective(model, seed))
        preconditioner.apply()
        C = camber.collect(given, quantity)
        dense = given.layout.flatten(C).abs().diag() if isinstance(C, dict) else C.to_dense()
        damped = dense + 0.1 * torch.eye(len(dense), dtype=dense.dtype)
        torch.testing.assert_close(damped @ gradients(model), before)


def test_the_preconditioner_averages_constrains_and_leaves_other_gradients_alone():
    model = classifier().double().eval()
    options = {"decay": 0.9, "norm_constraint": 1e-6}
    preconditioner = optim.Preconditioner(
        [{"params": model[4].parameters()}], camber.DiagGGN(), 0.5, **options
    )
    diagonals = []
    for seed in range(2):
        preconditioner.update(objective(model, seed))
        given = objective(model, seed, params="4")
        diagonals.append(given.layout.flatten(camber.collect(given, camber.DiagGGN())))
    others, own = backward(model, 2).split([56, 27])
    preconditioner.apply()
    direction = own / (sum(diagonals) / 2 + 0.5)
    expected = torch.cat([others, direction * (1e-6 / (own @ direction)).sqrt()])
    torch.testing.assert_close(gradients(model), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_distributed", [False, True])
def test_the_preconditioner_resumes_from_a_file(is_distributed, tmp_path):
    model, file, ends = classifier().double(), io.BytesIO(), []
    first, second = (optim.Preconditioner(model.parameters(), decay=0.9) for _ in range(2))
    first.update(objective(model, 0))
    if is_distributed:
        dcp.save({"preconditioner": first}, checkpoint_id=tmp_path)
        dcp.load({"preconditioner": second}, checkpoint_id=tmp_path)
    else:
        torch.save(first.state_dict(), file)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for preconditioner in (first, second):
        preconditioner.update(objective(model, 1))
        torch.manual_seed(1)
        backward(model, 1)
        preconditioner.apply()
        ends.append(gradients(model))
    assert torch.equal(*ends)


def test_the_preconditioner_takes_what_an_optimizer_takes_and_leaves_it_the_groups():
    model = classifier()
    groups = [{"params": model[0].parameters()}, {"params": model[1:].named_parameters()}]
    for given in (groups, groups, model.named_parameters()):
        assert list(map(id, optim.Preconditioner(given).params)) == list(
            map(id, model.parameters())
        )


def test_the_preconditioner_lets_a_scaler_skip_an_overflow():
    model = classifier().double()
    preconditioner = optim.Preconditioner(model.parameters(), norm_constraint=1.0)
    preconditioner.update(objective(model, 0))
    backward(model, 0)
    model[0].bias.grad[0] = torch.inf
    preconditioner.apply()
    assert not gradients(model).isfinite().all()
