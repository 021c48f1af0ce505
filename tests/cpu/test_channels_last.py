"""The layout that convolutions run in changes no result, whatever the model does with it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import Net, Problem, assert_near, flat


def written_through_a_view(x):
    x = x.clone()
    x.view(len(x), -1)[:, ::3] *= 2
    return x


def written_through_a_reshape(x):
    x = x + 1
    rows = x.flatten(1)
    x.mul_(2)
    return rows.view_as(x)


USES = {
    "pooling": lambda x: F.max_pool2d(x.relu(), 2),
    "a view": lambda x: x.view(len(x), 2, -1).cumsum(1).view_as(x),
    "a write through a view": written_through_a_view,
    "a write after a reshape": written_through_a_reshape,
    "strides": lambda x: x.as_strided((len(x), 4, 8, 8), (x[0].numel(), 1, 16, 2)),
    "a branch on the layout": lambda x: x if x.is_contiguous() else -x,
}


@pytest.mark.parametrize("switch", ["1", "0"])
@pytest.mark.parametrize("use", USES)
def test_results_are_those_of_plain_pytorch(use, switch, monkeypatch):
    monkeypatch.setenv("CAMBER_CPU_TUNING", switch)

    def run(self, x):
        features = USES[use](self.convolution(x)).flatten(1)
        return features.tanh().unflatten(1, (4, -1)).mean(2)

    model = Net(run, convolution=nn.Conv2d(4, 4, 1)).double()
    batch = torch.randn(3, 4, 64, 64).double(), torch.randint(4, (3,))
    problem, vector = Problem(model, nn.CrossEntropyLoss(), batch), torch.randn(20).double()
    rows = camber.collect(problem.objective(), camber.SampleGradients())
    assert_near(flat(rows, 1), problem.sample_gradients)
    assert_near(camber.GGN(problem.objective()) @ vector, problem.ggn @ vector)
