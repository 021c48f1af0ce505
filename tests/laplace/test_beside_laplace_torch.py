"""The evidence and the predictions equal laplace-torch's."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import camber
from tests.reference import assert_near, mlp

STRUCTURES = {"kron": camber.KFLR(), "diag": camber.DiagGGN(), "full": "full"}


def cnn():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)).double()


@pytest.fixture
def _float64():
    """laplace-torch forms the full matrix in the default type."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:By default `link_approx`")
@pytest.mark.usefixtures("curvlinops", "_float64")
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize(("build", "shape"), [(mlp, (4,)), (cnn, (2, 3, 3))])
def test_evidence_and_predictions(structure, likelihood, build, shape):
    laplace = pytest.importorskip("laplace")
    model, x, new = build(), torch.randn(11, *shape).double(), torch.randn(5, *shape).double()
    is_regression = likelihood == "regression"
    y = torch.randn(11, 3).double() if is_regression else torch.randint(3, (11,))
    loader, noise = DataLoader(TensorDataset(x, y), 4), 0.75 if is_regression else 1.0
    prior = torch.tensor([0.5, 2.0, 1.5, 3.0]).double()
    theirs = laplace.Laplace(
        model, likelihood, "all", structure, noise, prior_precision=prior, temperature=1.25
    )
    theirs.fit(loader)
    train = camber.Objective(
        model, nn.MSELoss() if is_regression else nn.CrossEntropyLoss(), loader
    )
    named = dict(zip(train.layout.shapes, prior.tolist(), strict=True))
    ours = camber.Laplace(train, STRUCTURES[structure], named, noise, 1.25)
    assert_near(ours.log_evidence(), theirs.log_marginal_likelihood().detach())
    if is_regression:
        mean, covariance = theirs(new)
        assert_near(ours.predict(new).mean, mean)
        assert_near(ours.predict(new).variance, covariance.diagonal(dim1=1, dim2=2))
        assert_near(ours.predict(new, covariance=True).covariance, covariance)
    else:
        assert_near(ours.predict(new).probabilities, theirs(new))
    theirs.optimize_prior_precision(method="marglik", n_steps=400, lr=0.05)
    found = ours.tune(noise=False).prior_precision
    assert found == pytest.approx(float(theirs.prior_precision), rel=1e-3)
