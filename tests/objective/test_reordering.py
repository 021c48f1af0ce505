"""Pooling before a ReLU gives the same numbers, and is done only where nobody can tell."""

import pytest
import torch
from torch import nn

import camber
from camber.objective import cutting
from camber.objective.nodes import kind, output_shape, walk
from camber.objective.reordering import pooling_first
from tests.reference import Net, Problem, assert_near, flat


def stage(inplace=False, **pooling):
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(inplace), nn.MaxPool2d(3, 2, 1, **pooling))


def rectified_width(output):
    (width,) = (
        output_shape(node)[-1] for node in walk(output) if kind(node) in ("Relu", "Threshold")
    )
    return width


@pytest.mark.parametrize("inplace", [False, True])
def test_ties_and_dead_windows_have_the_same_gradient(inplace):
    model, images = stage(inplace), torch.randint(-1, 2, (4, 2, 7, 7)).float().requires_grad_()
    for parameter in model.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    with pooling_first(model.modules()):
        found = model(images)
    expected, cotangent = model(images), torch.randn(4, 3, 3, 3)
    assert (rectified_width(found), rectified_width(expected)) == (3, 6)
    assert torch.equal(found, expected)
    assert_near(*(torch.autograd.grad(y, images, cotangent)[0] for y in (found, expected)), 1e-6)


@pytest.mark.parametrize("layer", [0, 1, 2])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_prevents_it(layer, register):
    model = stage(inplace=True)
    with pooling_first(model.modules()):
        getattr(model[layer], register)(lambda *args: None)
        assert rectified_width(model(torch.randn(1, 2, 7, 7))) == 6


def test_a_global_hook_prevents_it():
    model = stage()
    with nn.modules.module.register_module_forward_hook(lambda *args: None), pooling_first([model]):
        assert rectified_width(model(torch.randn(1, 2, 7, 7))) == 6


def test_an_input_that_is_rectified_in_place_stays_so():
    model, images = stage(inplace=True)[1:], torch.randn(1, 2, 7, 7)
    with pooling_first([model]):
        model(images)
    assert images.min() == 0


@pytest.mark.parametrize("start", [0, 1])
def test_later_code_may_write_where_it_could_before(start):
    def gradient():
        hidden = images * 2
        output = model(hidden)
        output += 1
        if start:  # a convolution saves its input, and a ReLU does not
            hidden += 1
        return torch.autograd.grad(output.square().sum() + hidden.sum(), images)[0]

    model, images = stage()[start:], torch.randn(4, 2, 7, 7, requires_grad=True)
    with pooling_first([model]):
        found = gradient()
    assert_near(found, gradient(), 1e-6)


def test_slices_and_indices_keep_their_meaning():
    model, images = stage(return_indices=True), torch.randn(4, 2, 7, 7)
    with pooling_first([model]):
        found = model[:2](images), *model(images)
    assert all(map(torch.equal, found, (model[:2](images), *model(images))))


def test_quantities_and_products(monkeypatch):
    monkeypatch.setattr(cutting, "_WORTH_RESTRIDING", 0)
    model = Net(
        lambda s, x: s.head(s.body(x).flatten(1).tanh()), body=stage(), head=nn.Linear(27, 3)
    )
    batch = torch.randn(5, 2, 7, 7).double(), torch.randint(3, (5,))
    problem = Problem(model.double(), nn.CrossEntropyLoss(), batch)
    objective, vector = problem.objective(3, 2), torch.randn(len(problem.ggn)).double()
    rows, diagonal = camber.collect(objective, camber.SampleGradients(), camber.DiagGGN())
    assert_near(flat(rows, 1), problem.sample_gradients)
    assert_near(flat(diagonal), problem.ggn.diagonal())
    assert_near(camber.Hessian(objective) @ vector, problem.hessian_times(vector), 1e-6)
    assert "forward" not in vars(model.body)
