"""The rules rely on the names and saved fields of PyTorch's nodes. These fail if one changes."""

import pytest
import torch
from torch import nn

import camber
from camber.capture.rules.base import RULES
from tests import zoo
from tests.reference import assert_near, flat

EXPECTED = {
    "piecewise_linear_cnn": {"0.weight": "convolution", "0.bias": "shift", "5.weight": "linear"},
    "norm_layers": {
        "1.weight": "group norm",
        "2.bias": "batch norm",
        "4.weight": "scale",
        "6.weight": "layer norm",
    },
    "tied_table_and_positions": {"positions.weight": "embedding → shift"},
    "weights_on_the_left_and_stacked": {"stacked": "linear", "vector": "linear"},
    "bags_and_indexed_tables": {"table": "embedding", "sums.weight": "embedding"},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_rules_match(name):
    explanation = camber.explain(zoo.make(name).objective())
    assert {key: explanation[key].rule for key in EXPECTED[name]} == EXPECTED[name]


def test_every_rule_names_a_node_of_this_pytorch():
    names = dir(torch._C._functions)
    assert not {kind for kind, _ in RULES if f"{kind}Backward0" not in names}


@pytest.fixture
def rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@pytest.mark.usefixtures("rules")
@pytest.mark.parametrize("right", [True, False])
def test_a_users_rule(right):
    @camber.register_rule(zoo.ScaledSine, 1)
    def sine_rule(ctx, cotangent):
        x, scale = ctx.saved_tensors
        rows = cotangent * (x * scale).cos() * x
        return rows if right else rows.roll(1, 0)

    problem = zoo.make("custom_function")
    assert camber.explain(problem.objective())["scale"].rule == "sine_rule"
    if right:
        assert_near(
            flat(camber.collect(problem.objective(3, 2), camber.SampleGradients()), 1),
            problem.sample_gradients,
        )
    else:
        with pytest.raises(camber.CamberError, match="disagrees"):
            camber.collect(problem.objective(), camber.SampleGradients())


def test_an_unused_parameter_gets_zeros():
    problem = zoo.make("checkpointed")
    problem.model.spare = nn.Linear(2, 2).double()
    *results, kfac = camber.collect(
        problem.objective(),
        camber.SampleGradients(),
        camber.Variance(),
        camber.DiagHessian(),
        camber.EKFAC(),
    )
    assert not any(result["spare.weight"].any() for result in results)
    assert not kfac.blocks["spare.weight"].to_dense().any()
