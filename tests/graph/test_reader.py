"""Several columns in one backward pass."""

import pytest
import torch
from torch import nn

import camber
from camber.graph import reader
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, flat, mlp


def watched(hook, classes):
    def run(self, x):
        hidden = self.body[:2](x)
        if hidden.requires_grad:
            hidden.register_hook(hook)
        return self.body[2](hidden)

    model = Net(run, body=mlp(outputs=classes))
    return Problem(model, nn.CrossEntropyLoss(), classification(classes=classes))


@pytest.mark.parametrize(("classes", "passes"), [(10, 1), (34, 2), (70, 3)])
def test_a_small_graph_takes_many_columns_at_once(classes, passes):
    seen = []
    problem = watched(lambda cotangent: seen.append(None), classes)
    expected = problem.ggn.diagonal()
    for _ in range(2):  # the first call also runs experiments
        seen.clear()
        assert_near(flat(camber.collect(problem.objective(), camber.DiagGGN())), expected)
    assert len(seen) == passes


def test_a_backward_that_cannot_be_batched():
    problem = watched(
        lambda cotangent: torch.tensor(cotangent.tolist()).to(cotangent) * 0 + cotangent, 5
    )
    assert_near(flat(camber.collect(problem.objective(), camber.DiagGGN())), problem.ggn.diagonal())


@pytest.mark.parametrize("name", zoo.PROBLEMS)
def test_one_column_at_a_time(name, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_COLUMNS", 1)
    problem = zoo.make(name)
    assert_near(flat(camber.collect(problem.objective(), camber.DiagGGN())), problem.ggn.diagonal())
