"""Linear layers with one row for each sample, and results that are scaled as they are made."""

import pytest
import torch
from torch import nn

import camber
from tests.reference import Net, Problem, assert_near, classification, cut, flat, mlp


def assert_right(problem, objective):
    samples = problem.sample_gradients
    expected = {
        camber.SecondMoment(): samples.square().mean(0),
        camber.Variance(): samples.var(0, correction=0),
        camber.DiagGGN(): problem.ggn.diagonal(),
    }
    for quantities in (*([quantity] for quantity in expected), list(expected)):
        gradient, *found = camber.collect(objective, camber.Gradient(), *quantities)
        assert_near(flat(gradient), problem.gradient())
        for quantity, result in zip(quantities, found, strict=True):
            assert_near(flat(result), expected[quantity])
    norms, clipped = camber.collect(
        objective, camber.SampleSquaredNorms(), camber.ClippedGradient(1e9)
    )
    assert_near(sum(norms.values()), samples.square().sum(1))
    assert_near(flat(clipped), problem.gradient())


LAYERS = {
    "plain": lambda m, x: torch.addmm(m.b, x, m.w.T),
    "scaled product": lambda m, x: torch.addmm(m.b, x, m.w.T, alpha=0.5),
    "scaled bias": lambda m, x: torch.addmm(m.b, x, m.w.T, beta=-2),
    "subtracted bias": lambda m, x: x @ m.w.T - m.b,
    "part of a weight": lambda m, x: x[:, :2] @ m.w[:, 1:3].T + m.b,
    "reversed rows": lambda m, x: torch.addmm(m.b, x.flip(0), m.w.T).flip(0),
    "used twice": lambda m, x: torch.addmm(m.b, x, m.w.T) * torch.addmm(m.b, x.cos(), m.w.T),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sizes", [(), (4, 3)])
def test_moments_alone_and_together(layer, sizes):
    model = Net(LAYERS[layer], w=torch.randn(3, 4), b=torch.randn(3)).double()
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 0.2, 3.0]).double())
    problem = Problem(model, loss, classification())
    assert_right(problem, problem.objective(*sizes))


def test_data_with_more_batches_than_it_declares():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())

    class Understated:
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(cut(problem.batch, 4, 3))

    def objective():  # a new one, which has not counted the batches yet
        return camber.Objective(problem.model, problem.loss, Understated())

    for other, expected in [
        (camber.SecondMoment(), problem.sample_gradients.square().mean(0)),
        (camber.DiagGGN(), problem.ggn.diagonal()),
    ]:
        gradient, found = camber.collect(objective(), camber.Gradient(), other)
        assert_near(flat(gradient), problem.gradient())
        assert_near(flat(found), expected)
    assert_near(flat(camber.collect(objective(), camber.Gradient())), problem.gradient())
