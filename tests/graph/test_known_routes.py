"""Routes that are kept from one graph to the next, while the model changes behind camber's back."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from camber.graph import routes
from camber.graph.rules import RULES
from tests.reference import Net, Problem, assert_near, classification, flat, mlp


def convolved(m, x, **window):
    return F.conv1d(x[:, None], m.kernel, **window)[..., :2].sum(2)


# Each pair builds graphs of one wiring and one output shape, which need different routes.
VARIANTS = {
    "step of a slice": [lambda m, x, step=step: x @ m.long[:12:step][:4] for step in (2, 3)],
    "size of a split": [lambda m, x, n=n: x @ m.long.split(n)[1][:4] for n in (4, 5)],
    "shape of a view": [lambda m, x, n=n: x @ m.long.view(n, -1)[:4, :3] for n in (6, 9)],
    "stride": [lambda m, x, n=n: convolved(m, x, stride=n, padding=n - 1) for n in (1, 2)],
    "dilation": [
        lambda m, x: convolved(m, x, dilation=1, padding=0),
        lambda m, x: convolved(m, x, dilation=3, padding=1),
    ],
    "swapped parameters": [
        lambda m, x: (x @ m.one).tanh() + x @ m.other,
        lambda m, x: (x @ m.other).tanh() + x @ m.one,
    ],
    "rounding of a quotient": [
        lambda m, x, mode=mode: torch.div(m.one[0], x[:, :3], rounding_mode=mode) * m.other[0]
        for mode in (None, "floor")
    ],
    "looked-up rows": [lambda m, x, n=n: m.long[x.argsort(1)[:, n]] for n in (0, 1)],
}


@pytest.mark.parametrize("change", VARIANTS)
def test_a_route_follows_what_changes(change):
    chosen = []
    shapes = {"long": (12, 3), "one": (4, 3), "other": (4, 3), "kernel": (3, 1, 2)}
    parts = {name: torch.randn(shape) for name, shape in shapes.items()}
    model, batch = Net(lambda m, x: chosen[-1](m, x), **parts).double(), classification()
    for variant in 2 * VARIANTS[change]:
        chosen.append(variant)
        problem = Problem(model, nn.CrossEntropyLoss(), batch)
        found = camber.collect(problem.objective(), camber.SampleGradients())
        assert_near(flat(found, 1), problem.sample_gradients)


def test_a_second_call_searches_nothing_and_takes_the_new_data():
    model = mlp()
    camber.collect(
        Problem(model, nn.CrossEntropyLoss(), classification()).objective(), camber.KFLR()
    )
    problem = Problem(model, nn.CrossEntropyLoss(), classification())
    with mock.patch.object(routes, "stand_in", side_effect=AssertionError):
        diagonal, factors = camber.collect(
            problem.objective(), camber.DiagGGN(), camber.KFLR(bias="joint")
        )
    assert_near(flat(diagonal), problem.ggn.diagonal())
    assert len(factors.parts) == 2  # each bias is still known to belong to its weight


def test_a_later_rule_replaces_a_known_route():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    assert camber.explain(problem.objective())["0.bias"].rule == "shift"
    with mock.patch.dict(RULES):

        @camber.register_rule("AddmmBackward0", 0)
        def my_bias(node, cotangent):
            return cotangent

        assert camber.explain(problem.objective())["0.bias"].rule == "my_bias"
