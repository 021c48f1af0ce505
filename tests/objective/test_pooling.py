"""Second derivatives through max pooling, where images are channels-last."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn

import camber
from camber.objective import pooling
from tests.reference import Problem, assert_near


def pooled_network(pool, size):
    body = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), pool, nn.Tanh(), nn.Flatten())
    images = torch.randn(3, 2, *size).double()
    model = nn.Sequential(*body, nn.Linear(body.double()(images).shape[1], 3)).double()
    return Problem(model, nn.CrossEntropyLoss(), (images, torch.arange(3)), forward=channels_last)


def channels_last(model, batch):
    return model(batch[0].contiguous(memory_format=torch.channels_last)), batch[1]


@pytest.fixture
def recorded(monkeypatch):
    calls, apply = [], pooling._Scattered.apply
    monkeypatch.setattr(pooling._Scattered, "apply", lambda *a: calls.append(a) or apply(*a))
    return calls


def test_products_with_any_window(recorded):
    pairs = st.tuples(st.integers(1, 2), st.integers(1, 2))

    @settings(max_examples=15)
    @given(st.integers(2, 3), pairs, st.integers(0, 1), pairs, st.booleans())
    def check(kernel, stride, padding, dilation, ceil_mode):
        torch.manual_seed(0)
        recorded.clear()
        pool = nn.MaxPool2d(kernel, stride, padding, dilation, ceil_mode=ceil_mode)
        problem = pooled_network(pool, (8, 9))
        vector = torch.randn(len(problem.ggn)).double()
        objective = problem.objective()
        assert_near(camber.Hessian(objective) @ vector, problem.hessian_times(vector), 1e-6)
        assert_near(camber.GGN(objective) @ vector, problem.ggn @ vector)
        assert recorded

    check()


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_on_the_node_keeps_its_effect(recorded):
    pool = nn.MaxPool2d(2)
    pool.register_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))
    problem = pooled_network(pool, (5, 5))
    vector = torch.randn(len(problem.ggn)).double()
    assert_near(camber.GGN(problem.objective()) @ vector, problem.ggn @ vector)
    assert not recorded
