"""Weighted sums of objectives, against dense autograd in float64."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, hessian, jacrev

import camber
from camber import collect


@pytest.fixture
def problem():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x, z = torch.randn(7, 3).double(), torch.randn(5, 3).double()
    y, t = torch.arange(7) % 2, torch.randn(5, 2).double()
    a = camber.Objective(model, nn.CrossEntropyLoss(), [(x[:3], y[:3]), (x[3:], y[3:])])
    b = camber.Objective(
        model, nn.MSELoss(reduction="sum"), (z, t), penalty=lambda m: m[0].weight.pow(4).sum()
    )
    return model, a, b


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors.values()])


def test_results_are_those_of_the_weighted_loss(problem):
    model, a, b = problem
    x, y = (torch.cat(parts) for parts in zip(*a.data.kept, strict=True))
    ((z, t),) = b.data.kept
    theta = flat(dict(model.named_parameters())).detach()

    def outputs(v, inputs):
        return functional_call(model, a.layout.unflatten(v), inputs)

    def loss(v):
        squares = (outputs(v, z) - t).square().sum() + v[:12].pow(4).sum()
        return 3 * a.loss(outputs(v, x), y) + 0.25 * squares

    J, K = (jacrev(outputs)(theta, inputs).flatten(0, 1) for inputs in (x, z))
    middle = hessian(lambda f: a.loss(f.view(7, 2), y))(model(x).detach().flatten())
    ggn, dense = 3 * J.T @ middle @ J + 0.5 * K.T @ K, hessian(loss)(theta)

    total = np.float64(3) * a + b / 4
    wanted = camber.Loss(), camber.Gradient(), camber.DiagGGN(), camber.DiagHessian()
    value, *others, roots = collect(total, *wanted, camber.SqrtGGN())
    torch.testing.assert_close(value, loss(theta))
    expected = [jacrev(loss)(theta), ggn.diag(), dense.diag()]
    torch.testing.assert_close(list(map(flat, others)), expected)
    rows = torch.cat([root.flatten(2).flatten(0, 1) for root in roots.values()], 1)
    torch.testing.assert_close(rows.T @ rows, ggn)
    torch.testing.assert_close(camber.Hessian(total).to_dense(), dense)
    torch.testing.assert_close(camber.GGN(objective=total).to_dense(), ggn)
    torch.testing.assert_close(camber.GGN(total).block(model[2]).to_dense(), ggn[16:, 16:])
    torch.testing.assert_close(collect(sum([a, b, a]) - b, camber.Loss()), 2 * a.loss(model(x), y))


def test_a_weight_has_a_gradient(problem):
    _, a, b = problem
    weight = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(collect(a + weight * b, camber.Loss()), weight)
    torch.testing.assert_close(slope, collect(b, camber.Loss()))


@pytest.mark.parametrize("bias", ["separate", "joint"])
def test_kronecker_blocks_keep_the_partial_traces_of_the_sum(problem, bias):
    model, a, b = problem
    quantity = camber.KFLR(bias=bias)
    K, A, B = (collect(objective, quantity) for objective in (2 * a + 0.5 * b, a, b))
    for name, parameter in model.named_parameters():
        found, first, second = (M.blocks[name].to_dense() for M in (K, A, B))
        shape = (len(parameter), parameter[0].numel()) * 2
        for keep in ("oipi->op", "oioj->ij") if bias == "separate" else ():
            expected = torch.einsum(keep, (2 * first + 0.5 * second).view(shape))
            torch.testing.assert_close(torch.einsum(keep, found.view(shape)), expected)
    torch.testing.assert_close(K.trace(), 2 * A.trace() + 0.5 * B.trace())
    torch.testing.assert_close(collect(a + 2 * a, quantity).to_dense(), 3 * A.to_dense())


@pytest.mark.parametrize("bias", ["separate", "joint"])
def test_kronecker_factors_of_terms_that_use_the_weights_differently(problem, bias):
    model, _, b = problem

    def slope(model, x):
        x = x.requires_grad_()
        (found,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return found, torch.zeros_like(found)

    def transposed(model, x):
        return x[:, :2] @ model[2].weight, x.new_zeros(len(x), 4)

    x, quantity = torch.randn(6, 3).double(), camber.KFLR(bias=bias)
    terms = [b, *(camber.Objective(model, nn.MSELoss(), x, forward=f) for f in (slope, transposed))]
    K, parts = collect(sum(terms), quantity), [collect(term, quantity) for term in terms]
    assert K.blocks["0.weight"].kind == K.blocks["2.weight"].kind == "kronecker"
    for name, block in K.blocks.items():
        torch.testing.assert_close(block.trace(), sum(P.blocks[name].trace() for P in parts))


def test_refusals(problem):
    model, a, b = problem
    for quantity in (camber.Variance(), camber.DiagGGN(per_sample=True), camber.EKFAC()):
        with pytest.raises(camber.CamberError, match="sum of objectives"):
            collect(a + b, quantity)
    with pytest.raises(camber.CamberError, match="not negative"):
        collect(a - b, camber.KFAC())
    with pytest.raises(camber.CamberError, match="same model"):
        a + camber.Objective(model, a.loss, a.data.kept, params="0.*")
    with pytest.raises(camber.CamberError, match="penalty"):
        a + 1
    with pytest.raises(camber.CamberError, match="finite"):
        float("nan") * a
    with pytest.raises(camber.CamberError, match="ObjectiveSum"):
        camber.Jacobian(a + b)
