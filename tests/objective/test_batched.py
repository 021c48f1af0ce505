"""PyTorch's ways to batch cotangents, where they go wrong."""

import pytest
import torch
from torch import nn

import camber
from camber.objective import batched
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, flat


def test_a_small_term_with_distances_beside_a_large_one():
    def run(self, x):
        return x[:, :1] * self.w[:, 0] - torch.cdist(x[:, 1:], self.w[:, 1:])

    model, (x, y) = Net(run, w=torch.randn(3, 4)).double(), classification()
    x[:, 0] *= 1e10
    model.w.data[:, 0] /= 1e10
    problem = Problem(model, nn.CrossEntropyLoss(), (x, y))
    found = camber.collect(problem.objective(), camber.SampleGradients())["w"]
    assert_near(found[..., 1:], problem.sample_gradients.view(-1, 3, 4)[..., 1:])


def test_a_dummy_batch_vouches_for_nothing():
    problem = zoo.make("distances_between_parameters")
    dummy = tuple(map(torch.ones_like, problem.batch))
    camber.collect(camber.Objective(problem.model, problem.loss, dummy), camber.SampleGradients())
    found = camber.collect(problem.objective(), camber.SampleGradients())
    assert_near(flat(found, 1), problem.sample_gradients)


@pytest.mark.parametrize("name", ["normalised_weights", "bilinear_layer"])
def test_an_unknown_fault_of_vmap_is_caught(name, monkeypatch):
    vmap = torch.vmap
    monkeypatch.setattr(torch, "vmap", lambda f: lambda rows: vmap(f)(rows.roll(1, 0)))
    problem = zoo.make(name)
    samples, diagonal = camber.collect(
        problem.objective(), camber.SampleGradients(), camber.DiagHessian()
    )
    assert_near(flat(samples, 1), problem.sample_gradients)
    assert_near(flat(diagonal), problem.hessian.diagonal(), 1e-6)


@pytest.mark.parametrize(
    "apply",
    [
        lambda matrix, x: torch.linalg.solve_triangular(matrix, x, upper=False),
        lambda matrix, x: torch.cholesky_solve(x, matrix),
        lambda matrix, x: torch.bmm(matrix[None], x[None])[0],
    ],
)
def test_a_shared_matrix_is_not_copied_for_each_vector(apply, monkeypatch):
    monkeypatch.setattr(batched, "quiet_vmap", None)
    matrix = (torch.eye(3) + 0.2 * torch.rand(3, 3)).tril().double()
    model = Net(lambda self, x: apply(matrix, self.layer(x).T).T.tanh(), layer=nn.Linear(4, 3))
    problem = Problem(model.double(), nn.CrossEntropyLoss(), classification())
    found = camber.collect(problem.objective(), camber.DiagHessian())
    assert_near(flat(found), problem.hessian.diagonal(), 1e-6)
