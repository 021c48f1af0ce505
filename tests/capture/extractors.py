"""Three-class problems around a feature extractor, and a check of their quantities."""

import torch
from torch import nn

import camber
from tests.reference import Net, Problem, assert_near, flat


def problem_of(extract, shape, samples=5, **parts):
    def run(model, x):
        features = extract(model, x).reshape(len(x), -1)
        mixing = torch.arange(3 * features.shape[1]).view(-1, 3).cos().to(features)
        return features @ mixing / len(mixing)

    batch = torch.randn(samples, *shape, dtype=torch.float64), torch.randint(3, (samples,))
    return Problem(Net(run, **parts).double().eval(), nn.CrossEntropyLoss(), batch)


def assert_right(problem, objective, tolerance=1e-9):
    samples, gradient = problem.sample_gradients, problem.gradient()
    found = camber.collect(objective, camber.SampleGradients(), camber.Variance())
    assert_near(flat(found[0], 1), samples, tolerance)
    assert_near(flat(found[1]), samples.var(0, correction=0), tolerance)
    found = camber.collect(objective, camber.SampleSquaredNorms(), camber.ClippedGradient(1e9))
    assert_near(sum(found[0].values()), samples.square().sum(1), tolerance)
    assert_near(flat(found[1]), gradient, tolerance)
    found = camber.collect(objective, camber.Gradient(), camber.DiagGGN())
    assert_near(flat(found[0]), gradient, tolerance)
    weights, roots = (
        problem.run()[0].softmax(1).detach(),
        problem.jacobian.view(len(samples), 3, -1),
    )
    centred = roots - (weights[..., None] * roots).sum(1, keepdim=True)
    assert_near(flat(found[1]), (weights[..., None] * centred**2).sum(1).mean(0), tolerance)
