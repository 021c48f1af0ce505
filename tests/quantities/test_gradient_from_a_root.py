"""The gradient beside an exact diagonal or KFLR, where it shares a backward pass with them."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn

import camber
from camber.graph import reader
from tests import zoo
from tests.reference import Problem, assert_near, classification, flat, mlp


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


@pytest.mark.parametrize(("classes", "passes"), [(2, 1), (5, 4)])
def test_it_takes_no_pass_of_its_own(classes, passes, monkeypatch):
    def watch(module, inputs, output):
        if output.requires_grad:
            output.register_hook(seen.append)

    monkeypatch.setattr(reader, "_MOST_COLUMNS", 1)
    model, seen = mlp(outputs=classes), []
    model[1].register_forward_hook(watch)
    objective = camber.Objective(model, nn.CrossEntropyLoss(), classification(classes=classes))
    for _ in range(2):  # the first call also runs experiments
        seen.clear()
        camber.collect(objective, camber.Gradient(), camber.DiagGGN())
    assert len(seen) == passes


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
        wanted = x + margin * nn.functional.one_hot(y)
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


def test_coupled_samples_keep_their_exact_gradient():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).double()
    problem = Problem(model, nn.CrossEntropyLoss(), classification())
    objective = problem.objective(coupled="approximate")
    gradient, _ = camber.collect(objective, camber.Gradient(), camber.DiagGGN())
    assert_near(flat(gradient), problem.gradient())


def test_the_square_root_does_not_depend_on_its_company():
    objective = camber.Objective(mlp(), nn.CrossEntropyLoss(), classification())
    _, root, _ = camber.collect(objective, camber.Gradient(), camber.SqrtGGN(), camber.DiagGGN())
    assert_near(flat(root, 2), flat(camber.collect(objective, camber.SqrtGGN()), 2))
