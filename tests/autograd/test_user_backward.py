"""The user's code in a backward pass gets plain tensors."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import Net, Problem, assert_near, classification, flat, mlp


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
    problem = Problem(model, loss, classification())
    diagonal = camber.collect(problem.objective(), camber.DiagHessian())
    assert_near(flat(diagonal), problem.hessian.diagonal(), 1e-6)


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
