"""Experiments that fail. On a GPU, one index out of range would end every later test too."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from camber.autograd.dispatch import observing
from camber.runtime.isolation.bounds import CheckedBounds
from tests.reference import Net, Problem, assert_near, classification, flat, mlp

USES = {
    "index": lambda x, i: x[i],
    "index after a slice": lambda x, i: x[:, i],
    "index after a mask": lambda x, i: x.expand(2, 2, 3, 4)[x[:2, :2] > 0, :, i],
    "assignment": lambda x, i: x.index_put_((i,), x[:1].clone()),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill_(-1, i, 0),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add_(0, i[None], x.clone()),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "amax"),
    "take": lambda x, i: x[0].take(i),
    "masked_scatter": lambda x, i: x[0].masked_scatter(
        torch.ones_like(x[0]).cumsum(0) > i, x[1, :2]
    ),
    "embedding": lambda x, i: F.embedding(i, x),
    "cross-entropy": lambda x, i: F.cross_entropy(x[:1], i, ignore_index=-2, reduction="sum"),
    "by pixel": lambda x, i: F.cross_entropy(x[:1, :, None, None], i[None, None]),
    "probability": lambda x, i: F.binary_cross_entropy(x[0, :1] * i / 2, x[0, :1]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_checks_refuse_what_a_cpu_refuses(use):
    for value in range(-5, 6):
        x, index = torch.ones(3, 4).cpu(), torch.tensor([value]).cpu()
        try:
            expected = use(x.clone(), index)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError, match="outside its range"), observing([CheckedBounds()]):
                use(x, index)
        else:
            with observing([CheckedBounds()]):
                assert torch.equal(use(x, index), expected)


def test_narrow_targets_and_higher_order_operators_pass():
    scores, target = torch.randn(2, 300).cpu(), torch.tensor([250, 156], dtype=torch.uint8).cpu()
    expected = F.cross_entropy(scores, target)
    with observing([CheckedBounds()]):
        assert F.cross_entropy(scores, target) == expected
        branches = (lambda x: (x + 1,)), (lambda x: (x - 1,))
        (moved,) = torch.ops.higher_order.cond(expected > 0, *branches, (scores,))
    assert torch.equal(moved, scores + 1)


def graph_network():
    def run(self, x):
        hidden = self.body(x)
        return hidden.index_add(0, self.edges[1], hidden[self.edges[0]].tanh())

    model = Net(run, body=mlp())
    model.register_buffer("edges", torch.randint(7, (2, 12)))
    return Problem(model, nn.CrossEntropyLoss(), classification())


def labels_that_point_into_the_batch():
    def loss(output, partner):
        return F.cross_entropy(output @ output.T, partner)

    return Problem(mlp(), loss, (classification()[0], torch.arange(7).flip(0)))


def probabilities_with_zero_loss():
    def loss(output, target):
        return F.binary_cross_entropy(output, target, reduction="none").sub(9).relu().mean()

    x, _ = classification()
    return Problem(nn.Sequential(mlp(), nn.Sigmoid()), loss, (x, x[:, :3].sigmoid()))


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize(
    "build", [graph_network, labels_that_point_into_the_batch, probabilities_with_zero_loss]
)
def test_code_that_fails_in_a_probe(build, micro_batch):
    problem = build()
    objective = problem.objective(micro_batch=micro_batch)
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient())
    diagonal = camber.collect(objective, camber.DiagHessian())
    assert_near(flat(diagonal), problem.hessian.diagonal(), 1e-6)
