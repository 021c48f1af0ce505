"""`FisherLoss` against the expected outer product of the score, by sums and quadrature."""

import numpy as np
import pytest
import torch
from torch import distributions as D, nn
from torch.func import jacrev

import camber
from tests.reference import Net, Problem, assert_near, cut, flat, mlp


def line(count=4001):
    """Nodes and weights on the real line. None is at zero, where a density may have a kink."""
    steps = (torch.arange(count + 1, dtype=torch.float64) - count / 2) * (24 / count)
    return steps.sinh(), steps.cosh() * (24 / count)


def half_line():
    logarithms = torch.linspace(-40, 8, 3000, dtype=torch.float64)
    return logarithms.exp(), logarithms.exp() * 48 / 2999


def interval():
    nodes = torch.linspace(-30, 30, 2000, dtype=torch.float64).sigmoid()
    return nodes, nodes * (1 - nodes) * 60 / 1999


def counts(stop):
    return torch.arange(stop).double(), torch.ones(stop).double()


def plane():
    nodes, weights = map(torch.tensor, np.polynomial.legendre.leggauss(70))
    return torch.cartesian_prod(nodes, nodes) * 12, weights.outer(weights).flatten() * 144


def triangle(o):
    rows = [o[..., 0].exp(), 0 * o[..., 0], o[..., 1], o[..., 2].exp()]
    return torch.stack(rows, -1).unflatten(-1, (2, 2))


def two(family, first=lambda x: x):
    return lambda o: family(first(o[..., 0]), o[..., 1].exp())


def centred(nodes):
    return lambda p: (nodes[0] + p.loc.detach(), nodes[1])


FAMILIES = {
    "normal": (two(D.Normal), line()),
    "log-normal": (two(D.LogNormal), half_line()),
    "half-normal": (lambda o: D.HalfNormal(o[..., 0].exp()), half_line()),
    "laplace": (two(D.Laplace), centred(line())),
    "cauchy": (two(D.Cauchy), line()),
    "gumbel": (two(D.Gumbel), (line()[0].clamp(-20, 200), line()[1])),
    "student": (lambda o: D.StudentT(3 * o[..., 2].exp(), o[..., 0], o[..., 1].exp()), line()),
    "bernoulli": (lambda o: D.Bernoulli(probs=o[..., 0].sigmoid()), counts(2)),
    "binomial": (lambda o: D.Binomial(4, logits=o[..., 0]), counts(5)),
    "categorical": (lambda o: D.Categorical(logits=o), counts(3)),
    "one-hot": (lambda o: D.OneHotCategorical(o.softmax(-1)), (torch.eye(3), counts(3)[1])),
    "geometric": (lambda o: D.Geometric(logits=o[..., 0]), counts(200)),
    "poisson": (lambda o: D.Poisson(o[..., 0].exp()), counts(60)),
    "exponential": (lambda o: D.Exponential(o[..., 0].exp()), half_line()),
    "gamma": (two(D.Gamma, torch.exp), half_line()),
    "beta": (lambda o: D.Beta(1 + o[..., 0].exp(), 1 + o[..., 1].exp()), interval()),
    "dirichlet": (
        lambda o: D.Dirichlet(1 + o[..., :2].exp()),
        (torch.stack([interval()[0], 1 - interval()[0]], 1), interval()[1]),
    ),
    "multivariate": (lambda o: D.MultivariateNormal(o[..., 1:], scale_tril=triangle(o)), plane()),
    "low rank": (
        lambda o: D.LowRankMultivariateNormal(o[..., 1:], o[..., :2, None], o[..., 1:].exp()),
        plane(),
    ),
    "transformed": (
        lambda o: D.TransformedDistribution(two(D.Normal)(o), [D.SigmoidTransform()]),
        interval(),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_families(name):
    (make, support), model, x = FAMILIES[name], mlp(), torch.randn(3, 4).double()
    expected = 0
    jacobians = Problem(model, None, (x, None)).jacobian.unflatten(0, (3, 3))
    for output, jacobian in zip(model(x).detach(), jacobians, strict=True):
        nodes, weights = support(make(output)) if callable(support) else support
        outputs = output.repeat(len(nodes), 1).requires_grad_()
        densities = make(outputs).log_prob(nodes.double())
        (scores,) = torch.autograd.grad(densities.sum(), outputs)
        fisher = scores.T @ (scores * (weights * densities.detach().exp())[:, None])
        expected += jacobian.T @ fisher @ jacobian / 3
    objective = camber.Objective(model, camber.FisherLoss(make), x)
    assert_near(camber.GGN(objective) @ torch.eye(43).double(), expected, 1e-4)
    assert_near(flat(camber.collect(objective, camber.DiagGGN())), expected.diagonal(), 1e-4)


def policy():
    def run(self, x):
        return D.Independent(D.Normal(self.body(x), self.log_scale.exp()), 1)

    return Net(run, log_scale=torch.randn(3).double(), body=mlp())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("form", ["tensor", "loader", "pairs", "forward", "reads a parameter"])
def test_a_policy_with_a_shared_scale_in_every_operator_and_quantity(form, reduction):
    model, x = policy(), torch.randn(7, 4).double()
    rows = Problem(model.body, None, (x, None)).jacobian / model.log_scale.exp().repeat(7)[:, None]
    expected = torch.block_diag(14 * torch.eye(3), rows.T @ rows).detach()
    expected /= 7 if reduction == "mean" else 1
    loss, data, options = camber.FisherLoss(reduction=reduction), x, {"micro_batch": 3}
    if form == "loader":
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 4)
    elif form == "pairs":
        data = cut((x, x), 6, 1)
    elif form == "forward":
        options = {"forward": lambda model, batch: model(batch)}
    elif form == "reads a parameter":
        loss.distribution = lambda mean: D.Normal(mean, model.log_scale.exp())
        options = {"forward": lambda model, batch: model.body(batch)}
    objective = camber.Objective(model, loss, data, **options)
    vector = torch.randn(46).double()
    for operator in (camber.GGN(objective), camber.Hessian(objective)):
        assert_near(operator @ vector, expected @ vector)
    value, losses, gradient, diagonal, hessian, root, kflr = camber.collect(
        objective,
        *(camber.Loss(), camber.SampleLosses(), camber.Gradient(), camber.DiagGGN()),
        *(camber.DiagHessian(), camber.SqrtGGN(), camber.KFLR()),
    )
    assert max(abs(value), losses.abs().max(), flat(gradient).abs().max()) < 1e-12
    assert_near(flat(diagonal), expected.diagonal())
    assert_near(flat(hessian), expected.diagonal())
    assert_near(flat(root, 2).flatten(0, 1).T @ flat(root, 2).flatten(0, 1), expected)
    assert_near(kflr.to_dense()[-18:-3, -18:-3], expected[-18:-3, -18:-3])


def test_monte_carlo_factors_estimate_the_exact_ones():
    objective = camber.Objective(policy(), camber.FisherLoss(), torch.randn(60, 4).double())
    sampled, exact = camber.collect(objective, camber.KFAC(samples=20), camber.KFLR())
    assert_near(sampled.to_dense(), exact.to_dense(), 0.1)


def test_categorical_with_positions_and_masked_actions_is_the_cross_entropy():
    mask = torch.tensor([0, -torch.inf, 0])
    model, x = Net(lambda m, x: m.body(x) + mask, body=mlp()), torch.randn(5, 2, 4).double()
    fisher = camber.Objective(model, camber.FisherLoss(lambda o: D.Categorical(logits=o)), x)
    problem = Problem(
        model.body,
        lambda o, t: nn.functional.cross_entropy(o[..., ::2].mT, t, reduction="sum") / 5,
        (x, torch.zeros(5, 2).long()),
    )
    assert_near(camber.GGN(fisher).to_dense(), problem.ggn)
    assert_near(camber.Hessian(fisher).to_dense(), problem.ggn)


def test_a_loss_of_the_users_gets_the_distribution():
    model, batch = policy(), (torch.randn(6, 4).double(), torch.randn(6, 3).double())
    problem = Problem(model, lambda p, target: -p.log_prob(target).mean(), batch)
    objective, vector = problem.objective(2, 4), torch.randn(46).double()
    assert_near(
        flat(camber.collect(objective, camber.SampleGradients()), 1).mean(0), problem.gradient()
    )
    assert_near(camber.Hessian(objective) @ vector, problem.hessian_times(vector), 1e-6)


def test_called_by_hand_its_hessian_is_the_fisher():
    loss = camber.FisherLoss(lambda o: D.Normal(o, 2.0))
    assert_near(jacrev(jacrev(loss))(torch.randn(4).double()), torch.eye(4) / 16)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (None, "needs a distribution"),
        (lambda o: D.Uniform(o, o + 1), "cannot take this Uniform"),
        (
            lambda o: D.TransformedDistribution(D.Normal(0 * o, 1), D.AffineTransform(o, 2)),
            "transform without parameters",
        ),
    ],
)
def test_refusals(make, message):
    objective = camber.Objective(mlp(), camber.FisherLoss(make), torch.randn(3, 4).double())
    with pytest.raises(camber.CamberError, match=message):
        camber.collect(objective, camber.DiagGGN())
