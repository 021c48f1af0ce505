"""Convolutions that max pooling follows, whose gradients are summed at the maxima alone."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings, strategies as st
from torch import nn
from torch.nn import functional as F

import camber
from camber.graph import pooled
from tests.graph.extractors import assert_right, problem_of
from tests.reference import assert_near, flat


@contextmanager
def bags(*, always=True, by_line=True):
    """Counts their uses. Left to itself, camber takes them for large float32 layers alone."""
    with (
        mock.patch.object(pooled.Bags, "pays", (lambda *_: True) if always else pooled.Bags.pays),
        mock.patch.object(pooled, "_NARROWEST_LINE", 1 if by_line else 10**6),
        mock.patch.object(F, "embedding_bag", wraps=F.embedding_bag) as calls,
    ):
        yield calls


def frames(m, x):
    return F.max_pool2d(m.conv(x.unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)), 2)


def shortcut(m, x):
    maps = m.conv(x)
    return F.max_pool2d(maps, 2) + F.avg_pool2d(maps, 2)


def shortcut_after_relu(m, x):
    maps = m.conv(x).relu()
    return F.max_pool2d(maps, 2) + F.avg_pool2d(maps, 2)


def hooked(m, x):
    maps = m.conv(x)
    maps.register_hook(lambda cotangent: cotangent.flip(3))
    return F.max_pool2d(maps, 2)


AT_MAXIMA = {
    "direct": lambda m, x: F.max_pool2d(m.conv(x), 2).tanh(),
    "overlapping": lambda m, x: F.max_pool2d(m.conv(x), 3, 1, 1),
    "ragged": lambda m, x: F.max_pool2d(m.conv(x), (4, 2), ceil_mode=True),
    "adaptive": lambda m, x: F.adaptive_max_pool2d(m.conv(x), (4, 3)),
    "after a ReLU": lambda m, x: F.max_pool2d(m.conv(x).relu_(), 2),
    "after a norm": lambda m, x: F.max_pool2d(F.silu(m.norm(m.conv(x))), 2, 3, 1),
    "global": lambda m, x: F.adaptive_max_pool2d(m.conv(x).tanh(), 1),
    "flat maps": lambda m, x: F.max_pool2d(m.conv(0 * x + 1), 3, 2),
    "shared weight": lambda m, x: F.max_pool2d(F.conv2d(x, m.conv.weight.tanh()), 2),
    "beside another use": lambda m, x: (
        F.max_pool2d(m.conv(x), 2) + F.conv2d(x, m.conv.weight[:, :, :1, :2]).mean((2, 3), True)
    ),
}
SPREAD = {
    "overlapping after a ReLU": lambda m, x: F.max_pool2d(m.conv(x).relu(), 3, 2),
    "uneven after a ReLU": lambda m, x: F.adaptive_max_pool2d(m.conv(x).relu(), (4, 3)),
    "dilated": lambda m, x: F.max_pool2d(m.conv(x), 2, dilation=2),
    "over channels": lambda m, x: F.max_pool3d(m.conv(x), 2),
    "over channels, unsqueezed": lambda m, x: F.max_pool3d(m.conv(x).unsqueeze(1), 2),
    "after a group norm": lambda m, x: F.max_pool2d(F.group_norm(m.conv(x), 2), 2),
    "after an instance norm": lambda m, x: F.max_pool2d(F.instance_norm(m.conv(x)), 2),
    "transposed maps": lambda m, x: F.max_pool2d(m.conv(x).mT, 2),
    "reversed samples": lambda m, x: F.max_pool2d(m.conv(x.flip(0)), 2).flip(0),
    "frames": frames,
    "shortcut": shortcut,
    "shortcut after a ReLU": shortcut_after_relu,
    "hooked": hooked,
}


@pytest.mark.parametrize("name", [*AT_MAXIMA, *SPREAD])
def test_graphs_that_may_and_may_not_be_read_at_the_maxima(name):
    norm = nn.BatchNorm2d(4)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    problem = problem_of((AT_MAXIMA | SPREAD)[name], (2, 8, 7), conv=nn.Conv2d(2, 4, 3), norm=norm)
    with bags() as calls:
        assert_right(problem, problem.objective(3, 2))
    assert calls.called == (name in AT_MAXIMA)


def test_three_dimensional_windows_of_minus_infinity():
    def extract(m, x):
        maps = m.conv(x).contiguous(memory_format=torch.channels_last_3d)
        return F.max_pool3d(F.threshold(maps, 0.5, -torch.inf), 2).relu()

    conv = nn.Conv3d(2, 5, 2).to(memory_format=torch.channels_last_3d)
    problem = problem_of(extract, (2, 5, 5, 5), conv=conv)
    with bags():
        assert_right(problem, problem.objective())


def test_pooling_that_takes_the_samples_of_a_sequence_for_channels():
    problem = problem_of(lambda m, x: F.max_pool2d(m.conv(x), 2), (2, 9), conv=nn.Conv1d(2, 4, 3))
    with bags() as calls:
        assert_right(problem, problem.objective())
    assert not calls.called


@settings(max_examples=40)
@given(st.data())
def test_any_window(data):
    axes, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))

    def sizes(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * axes))

    kind = f"Conv{data.draw(st.sampled_from(['', 'Transpose']))}{axes}d"
    window = {"stride": sizes(1, 2), "padding": sizes(0, 1), "dilation": sizes(1, 2)}
    conv = getattr(nn, kind)(2 * groups, 3 * groups, sizes(1, 3), groups=groups, **window)
    shape, pool = (2 * groups, *sizes(6, 8)), getattr(F, f"max_pool{axes}d")
    between = data.draw(st.sampled_from([lambda x: x, torch.tanh]))
    assume(min(conv(torch.zeros(1, *shape)).shape[2:]) > 1)
    problem = problem_of(lambda m, x: pool(between(m.conv(x)), 2), shape, 3, conv=conv)
    with bags(by_line=data.draw(st.booleans())) as calls:
        assert_right(problem, problem.objective())
    assert calls.called == (axes < 3 or between is not torch.tanh)


def two_stages(width):
    return nn.Sequential(
        nn.Conv2d(3, width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
    )  # fmt: skip


@pytest.mark.parametrize(
    "quantity",
    [
        camber.KFLR(),
        camber.KFAC(sharing="reduce", bias="joint"),
        camber.EKFAC(),
        camber.SampleGram(),
        camber.DiagHessian(),
        camber.DiagGGN(per_sample=True),
    ],
)
def test_other_quantities_equal_those_from_spread_cotangents(quantity):
    problem = problem_of(lambda m, x: m.body(x), (3, 8, 8), body=two_stages(2))

    def dense_result():
        found = camber.collect(problem.objective(), quantity)
        if isinstance(found, dict):
            return flat(found)
        return found if isinstance(found, torch.Tensor) else found.to_dense()

    with bags():
        found = dense_result()
    with mock.patch("camber.graph.reader.POOLS", {}):
        assert_near(found, dense_result())


@pytest.mark.parametrize("memory", [None, 2e7])
def test_large_float32_layers_take_bags_unasked(memory):
    problem = problem_of(lambda m, x: m.body(x), (3, 24, 24), 12, body=two_stages(32))
    model, (x, y) = copy.deepcopy(problem.model).float(), problem.batch
    objective = camber.Objective(model, problem.loss, (x.float(), y), memory=memory)
    with bags(always=False) as calls:
        assert_right(problem, objective, 1e-5)
    assert calls.called == (x.is_cpu and pooled._has_fast_bags())
