"""The gradient beside an exact diagonal or KFLR, where it shares a backward pass with them."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F

import camber
from tests import zoo
from tests.reference import Net, Problem, assert_near, backward_passes, classification, flat, mlp


@pytest.mark.parametrize("name", zoo.PROBLEMS)
def test_the_zoo(name):
    problem = zoo.make(name)
    objective = problem.objective(3, 2)
    gradient, diagonal = camber.collect(objective, camber.Gradient(), camber.DiagGGN())
    assert_near(flat(gradient), problem.gradient())
    assert_near(flat(diagonal), problem.ggn.diagonal())
    if name != "loss_that_is_not_convex":
        kflr, gradient = camber.collect(objective, camber.KFLR(), camber.Gradient())
        assert_near(flat(gradient), problem.gradient())
        assert_near(kflr.to_dense(), camber.collect(objective, camber.KFLR()).to_dense())


@pytest.mark.parametrize("classes", [2, 5])
def test_it_takes_no_pass_of_its_own(classes):
    objective = camber.Objective(
        mlp(outputs=classes), nn.CrossEntropyLoss(), classification(classes=classes)
    )
    passes = backward_passes(objective, camber.Gradient(), camber.DiagGGN())
    assert passes == [classes - 1]


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return F.normalize(cotangent)


def hook_on_the_tensor(x):
    if x.requires_grad:
        x.register_hook(F.normalize)
    return x


def hook_on_the_node(x):
    if x.requires_grad:
        x.grad_fn.register_prehook(lambda cotangents: (F.normalize(cotangents[0]),))
    return x


@pytest.mark.parametrize("normalise", [Normalised.apply, hook_on_the_tensor, hook_on_the_node])
def test_a_backward_that_is_not_linear(normalise):
    model = Net(lambda self, x: self.body[2](normalise(self.body[:2](x))), body=mlp())
    problem = Problem(model, nn.CrossEntropyLoss(reduction="sum"), classification())
    gradient, _ = camber.collect(problem.objective(), camber.Gradient(), camber.DiagGGN())
    assert_near(flat(gradient), problem.gradient())


@settings(max_examples=40)
@given(
    margin=st.sampled_from([-200, -80, -25, -5, 0, 25, 60]),
    weights=st.sampled_from([None, (1, 2, 0), (3, 2, -1)]),
    smoothing=st.sampled_from([0, 0.1]),
    ignored=st.sampled_from([-100, 1]),
)
def test_float32_at_any_confidence(margin, weights, smoothing, ignored):
    torch.manual_seed(0)
    x, y = torch.randn(6, 3).double(), torch.tensor([0, 1, 2, 0, 0, 1])
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False)).double()
    with torch.no_grad():
        wanted = x + margin * F.one_hot(y)
        x = torch.linalg.solve(model[0].weight, torch.linalg.solve(model[1].weight, wanted.T)).T
        model[0].bias.zero_()
    weight = weights and torch.tensor(weights).double()
    loss = nn.CrossEntropyLoss(weight, ignore_index=ignored, label_smoothing=smoothing)
    narrow = copy.deepcopy(model).float(), copy.deepcopy(loss).float(), (x.float(), y)
    objective = camber.Objective(*narrow)
    found = camber.collect(objective, camber.Gradient(), camber.DiagGGN())
    for together, quantity in zip(found, (camber.Gradient(), camber.DiagGGN()), strict=True):
        assert_near(flat(together), flat(camber.collect(objective, quantity)), 1e-5)
    if margin <= 0:  # autograd's p − 1 has no digits left beyond that
        assert_near(flat(found[0]), Problem(model, loss, (x, y)).gradient(), 1e-3)


def test_coupled_samples_keep_their_gradient_and_their_approximation():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).double()
    problem = Problem(model, nn.CrossEntropyLoss(), classification())
    objective = problem.objective(coupled="approximate")
    gradient, diagonal = camber.collect(objective, camber.Gradient(), camber.DiagGGN())
    assert_near(flat(gradient), problem.gradient())
    assert_near(flat(diagonal), flat(camber.collect(objective, camber.DiagGGN())))


def test_the_square_root_does_not_depend_on_its_company():
    objective = camber.Objective(mlp(), nn.CrossEntropyLoss(), classification())
    _, root, _ = camber.collect(objective, camber.Gradient(), camber.SqrtGGN(), camber.DiagGGN())
    assert_near(flat(root, 2), flat(camber.collect(objective, camber.SqrtGGN()), 2))
