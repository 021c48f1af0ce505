"""The columns of the loss Hessian."""

import pytest
import torch
from torch import nn

import camber
from tests.reference import Net, Problem, assert_near, flat, mlp

SAMPLES, CLASSES = 6, 8


def labels(*positions):
    return torch.randint(CLASSES, (SAMPLES, *positions))


def one_position_counts():
    return labels(2).scatter(1, torch.randint(2, (SAMPLES, 1)), -100)


def scores():
    return torch.randn(SAMPLES, CLASSES, dtype=torch.float64)


CASES = {
    "labels": (nn.CrossEntropyLoss(), labels),
    "positions": (nn.CrossEntropyLoss(), lambda: labels(2)),
    "one position counts": (nn.CrossEntropyLoss(), one_position_counts),
    "negative mass": (nn.CrossEntropyLoss(), scores),
    "unknown": (lambda x, y: (x - y).cosh().sum(1).square().mean(), scores),
    "unknown and indefinite": (lambda x, y: (x * y).sum(1).sin().mean(), scores),
}


@pytest.mark.parametrize("case", CASES)
def test_the_columns_give_the_ggn(case):
    loss, make_target = CASES[case]
    target = make_target()
    shape = (CLASSES,) if target.is_floating_point() else (CLASSES, *target.shape[1:])
    model = Net(
        lambda self, x: self.body(x).unflatten(1, shape),
        body=mlp(outputs=torch.Size(shape).numel()),
    )
    problem = Problem(model, loss, (torch.randn(SAMPLES, 4, dtype=torch.float64), target))
    gradient, diagonal = camber.collect(problem.objective(), camber.Gradient(), camber.DiagGGN())
    assert_near(flat(gradient), problem.gradient())
    assert_near(flat(diagonal), problem.ggn.diagonal())
