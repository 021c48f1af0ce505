"""Several columns in one backward pass."""

import pytest
from torch import nn
from torch.nn import functional as F

import camber
from camber.graph import reader
from tests import zoo
from tests.reference import Net, Problem, assert_near, backward_passes, classification, flat, mlp


@pytest.mark.parametrize(("classes", "passes"), [(10, [9]), (34, [32, 1]), (70, [32, 32, 5])])
def test_a_small_graph_takes_many_columns_at_once(classes, passes):
    problem = Problem(mlp(outputs=classes), nn.CrossEntropyLoss(), classification(classes=classes))
    assert backward_passes(problem.objective(), camber.DiagGGN()) == passes
    assert_near(flat(camber.collect(problem.objective(), camber.DiagGGN())), problem.ggn.diagonal())


@pytest.mark.parametrize("where", ["model", "loss"])
@pytest.mark.parametrize(
    "watch",
    [
        lambda x: x.retain_grad(),
        lambda x: x.register_hook(lambda cotangent: cotangent.data),
        lambda x: x.grad_fn.register_hook(lambda inputs, outputs: None),
    ],
)
def test_hooks_get_plain_tensors(watch, where):
    def watched(x, here):
        if here == where and x.requires_grad:
            watch(x)
        return x

    def loss(output, target):
        return F.cross_entropy(watched(output, "loss"), target)

    model = Net(lambda self, x: self.body[2](watched(self.body[:2](x), "model")), body=mlp())
    objective = camber.Objective(model, loss, classification())
    assert set(backward_passes(objective, camber.DiagGGN())) == {1}


@pytest.mark.parametrize("name", zoo.PROBLEMS)
def test_one_column_at_a_time(name, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_COLUMNS", 1)
    problem = zoo.make(name)
    assert_near(flat(camber.collect(problem.objective(), camber.DiagGGN())), problem.ggn.diagonal())
