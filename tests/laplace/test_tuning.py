"""Tuning reaches the optimum that a plain search finds."""

import pytest
import torch
from torch import distributions as D, nn
from torch.nn import functional as F

import camber
from tests.laplace.dense import CURVATURES, moderated
from tests.reference import Net, assert_near, cut, mlp

FACTORS = (0.7, 1.4)


def trained(model, loss, batch, steps=100):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(batch[0]), batch[1]).backward()
        optimizer.step()
    return camber.Objective(model, loss, batch)


def waves(count):
    x = torch.randn(count, 4).double()
    return x, x[:, :3].sin() + 0.3 * torch.randn(count, 3)


def classes(count):
    x, y = waves(count)
    return x, y.argmax(1)


@pytest.mark.parametrize("per_parameter", [False, True])
@pytest.mark.parametrize("curvature", CURVATURES.values(), ids=list(CURVATURES))
def test_the_evidence_is_stationary_and_no_data_is_read(curvature, per_parameter):
    objective = trained(mlp(), nn.MSELoss(), waves(30), 30)
    posterior = camber.Laplace(objective, curvature, temperature=0.5)
    objective.model.register_forward_hook(lambda *_: pytest.fail("The model ran."))
    prior = posterior.tune(per_parameter=per_parameter).prior_precision
    named = prior if per_parameter else dict.fromkeys(posterior.mean, prior)
    values = {*named.values(), posterior.noise}
    logs = {x: torch.tensor(x, dtype=torch.float64).log().requires_grad_() for x in values}
    tensors = {x: log.exp() for x, log in logs.items()}
    evidence = posterior.log_evidence(
        {n: tensors[x] for n, x in named.items()}, tensors[posterior.noise]
    )
    assert torch.stack(torch.autograd.grad(evidence, list(logs.values()))).abs().max() < 1e-3
    assert (len(values) > 2) == per_parameter


def test_a_parameter_that_is_zero_or_unused_keeps_a_finite_precision():
    model = Net(
        lambda m, x: m.body(x) + m.zero, body=mlp(), zero=torch.zeros(3), idle=torch.ones(2)
    )
    posterior = camber.Laplace(camber.Objective(model.double(), F.cross_entropy, classes(20)))
    common = posterior.tune().prior_precision
    each = posterior.tune(per_parameter=True).prior_precision
    assert (each["zero"], each["idle"]) == pytest.approx((common * 1e4, common / 1e4), rel=1e-3)


def assert_least(posterior, loss, names):
    best = loss()
    for name in names:
        found = getattr(posterior, name)
        for factor in FACTORS:
            scaled = {n: x * factor for n, x in found.items()} if isinstance(found, dict) else None
            setattr(posterior, name, scaled or found * factor)
            assert loss() > best
        setattr(posterior, name, found)


@pytest.mark.parametrize("curvature", [camber.KFLR(), "full", 20])
@pytest.mark.parametrize("link", [None, nn.LogSoftmax(1)])
def test_validation_of_weighted_classes(curvature, link):
    model = mlp() if link is None else nn.Sequential(mlp(), link)
    loss = (nn.NLLLoss if link else nn.CrossEntropyLoss)(torch.tensor([1, 2, 0.5]).double())
    posterior, (x, y) = camber.Laplace(trained(model, loss, classes(30)), curvature), classes(60)
    y[:5] = -100
    posterior.tune(camber.Objective(model, loss, cut((x, y), 50, 10), micro_batch=20))

    def log_loss():
        return F.nll_loss(posterior.predict(x).probabilities.log(), y, loss.weight)

    assert_least(posterior, log_loss, ["prior_precision"])
    shared = log_loss()
    posterior.tune(camber.Objective(model, loss, (x, y)), per_parameter=True)
    assert log_loss() <= shared + 1e-3


@pytest.mark.parametrize("has_link", [False, True])
def test_validation_of_bernoulli_outputs(has_link):
    (x, y), (new, target), model = waves(12), waves(60), mlp()
    loss = nn.BCEWithLogitsLoss(pos_weight=None if has_link else torch.tensor([1, 2, 3.0]))
    train, target = trained(model, loss, (x, (y > 0).double()), 200), (target > 0).double()
    if has_link:
        train = camber.Objective(model.append(nn.Sigmoid()), nn.BCELoss(), train.data.kept)
    posterior = camber.Laplace(train).tune(camber.Objective(model, train.loss, (new, target)))

    def log_loss():
        found = posterior.predict(new)
        return loss(moderated(found.mean, found.variance), target)

    assert_least(posterior, log_loss, ["prior_precision"])


@pytest.mark.parametrize("memory", [None, 5e4])
def test_validation_of_a_regression_and_its_noise(memory):
    train, (x, y) = trained(mlp(), nn.MSELoss(), waves(12)), waves(80)
    posterior = camber.Laplace(train, "full", temperature=2)
    posterior.tune(camber.Objective(train.model, nn.MSELoss(), (x, y), memory=memory))

    def log_loss():
        found = posterior.predict(x)
        return -D.Normal(found.mean, (found.variance + found.noise**2).sqrt()).log_prob(y).mean()

    assert_least(posterior, log_loss, ["prior_precision", "noise"])


def test_validation_of_a_distribution_agrees_with_that_of_a_regression():
    train, batch = trained(mlp(), nn.MSELoss(), waves(12)), waves(200)
    expected = camber.Laplace(train, "full", noise=0.4)
    expected.tune(camber.Objective(train.model, nn.MSELoss(), batch), noise=False)
    loss = camber.FisherLoss(lambda mean: D.Normal(mean, 0.4))
    found = camber.Laplace(camber.Objective(train.model, loss, train.data.kept), "full")
    assert_near(found.log_evidence(2.0), expected.log_evidence(2.0), 1e-7)
    found.tune(camber.Objective(train.model, loss, cut(batch, 150, 50)))
    assert found.prior_precision == pytest.approx(expected.prior_precision, rel=0.35)


def test_validation_from_draws_comes_near():
    train, batch = trained(mlp(), F.cross_entropy, classes(30)), classes(60)
    posterior, validation = camber.Laplace(train), camber.Objective(train.model, train.loss, batch)
    exact = posterior.tune(validation).predict(validation).log_loss(batch[1])
    drawn = posterior.tune(validation, draws=12).predict(validation).log_loss(batch[1])
    assert drawn == pytest.approx(exact, rel=0.05)
