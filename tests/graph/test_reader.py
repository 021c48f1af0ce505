"""Several columns in one backward pass."""

import pytest
import torch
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


class ReadsData(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, cotangent):
        x, scale = ctx.saved_tensors
        assert not cotangent.data.isnan().any()
        return cotangent * scale, (cotangent * x).sum(0)


@pytest.mark.parametrize(
    "watch",
    [
        lambda x: None,
        lambda x: x.retain_grad(),
        lambda x: x.register_hook(lambda cotangent: cotangent.data.norm().item() and None),
    ],
    ids=["custom backward alone", "retained", "hook"],
)
@pytest.mark.parametrize("params", [None, "last"])
def test_the_users_own_backward_code_runs_as_it_is(watch, params):
    def run(self, x):
        hidden = self.first(x).tanh()
        watch(hidden)  # whether or not it has a graph
        return self.last(ReadsData.apply(hidden, self.scale))

    model = Net(run, scale=torch.randn(5), first=nn.Linear(4, 5), last=nn.Linear(5, 3)).double()
    problem = Problem(model, nn.CrossEntropyLoss(), classification())
    diagonal, samples = camber.collect(
        problem.objective(params=params), camber.DiagHessian(), camber.SampleGradients()
    )
    chosen = slice(-18 if params else 0, None)
    assert_near(flat(diagonal), problem.hessian.diagonal()[chosen], 1e-6)
    assert_near(flat(samples, 1), problem.sample_gradients[:, chosen])


@pytest.mark.parametrize("name", zoo.PROBLEMS)
def test_one_column_at_a_time(name, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_COLUMNS", 1)
    problem = zoo.make(name)
    assert_near(flat(camber.collect(problem.objective(), camber.DiagGGN())), problem.ggn.diagonal())
