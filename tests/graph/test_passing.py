"""Norm layers and scales, whose cotangents are reduced while the backward pass goes by."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from benchmarks.measuring import peak_bytes
from camber.graph import reader
from tests.graph.extractors import assert_right, problem_of
from tests.reference import assert_near, flat


@pytest.fixture
def visits(monkeypatch):
    """The nodes visited. Left to itself, camber visits those of large graphs alone."""
    seen, visiting = [], reader.visiting

    def recorded(nodes, visit):
        seen.extend(nodes)
        return visiting(nodes, visit)

    monkeypatch.setattr(reader, "visiting", recorded)
    monkeypatch.setattr(reader, "_WORTH_A_VISIT", 0)
    monkeypatch.setattr(reader, "_MOST_COLUMNS", 1)
    return seen


def randomised(layer):
    with torch.no_grad():
        for tensor in (*layer.parameters(), *layer.buffers()):
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    return layer


def around(middle, norm=None):
    """`middle` of the model and a convolution's (N, 4, 4, 4) maps, or of the images."""
    norm = randomised(nn.BatchNorm2d(4) if norm is None else norm)
    return problem_of(middle, (4, 4, 4), conv=nn.Conv2d(4, 4, 3, padding=1), norm=norm)


def plain(m, x):
    return m.norm(m.conv(x)).tanh()


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.RMSNorm(4), nn.PReLU(4)],
    ids=lambda norm: type(norm).__name__,
)
def test_each_kind_of_scale(norm, visits, device):
    problem = around(plain, norm.to(device))
    assert_right(problem, problem.objective())
    assert visits


WIRINGS = {
    "twice": lambda m, x: m.norm(m.norm(m.conv(x)).tanh()),
    "on the images too": lambda m, x: m.norm(m.conv(m.norm(x))).tanh(),
    "beside a shortcut": lambda m, x: (maps := m.conv(x)) + m.norm(maps).tanh(),
    "before pooling": lambda m, x: F.max_pool2d(m.norm(m.conv(m.conv(x))).relu(), 2),
    "two tensors in one scale": lambda m, x: (m.conv(x) * (m.norm.weight * m.norm.bias)).tanh(),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_wirings(name, visits):
    problem = around(WIRINGS[name])
    assert_right(problem, problem.objective())
    assert visits


ENDS = {
    "first layer": lambda m, x: m.conv(m.norm(x)).tanh(),
    "a branch of its own": lambda m, x: (m.conv(x) + m.norm(x)).tanh(),
}


@pytest.mark.parametrize("name", ENDS)
def test_a_layer_that_the_pass_ends_at(name, visits):
    problem = around(ENDS[name])
    assert_right(problem, problem.objective())
    assert not visits


def test_norm_layers_alone(visits):
    problem = around(plain)
    problem.model.conv.requires_grad_(False)
    assert_right(problem, problem.objective())


def test_their_cotangents_are_not_held(monkeypatch, device):
    layers = [layer for _ in range(12) for layer in (nn.LayerNorm(64), nn.Tanh())]
    model = nn.Sequential(nn.Linear(64, 64), *layers)
    x = torch.randn(16, 64, 64)
    objective = camber.Objective(model, nn.MSELoss(), (x, x))

    def variance():
        return flat(camber.collect(objective, camber.Gradient(), camber.Variance())[1])

    found, peak = variance(), peak_bytes(variance, device)
    monkeypatch.setattr(reader, "_WORTH_A_VISIT", float("inf"))
    assert_near(found, variance(), 1e-6)
    assert peak < 0.8 * peak_bytes(variance, device)
