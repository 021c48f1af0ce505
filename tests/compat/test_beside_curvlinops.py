"""The correspondences that the migration page states for curvlinops."""

import pytest
import torch
from torch import nn

import camber
from tests.compat.references import close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Full backward hook")


def factored(quantity):
    return lambda objective: camber.collect(objective, quantity)


@pytest.mark.parametrize(
    ("name", "options", "ours"),
    [
        ("Hessian", {}, camber.Hessian),
        ("GGN", {}, camber.GGN),
        ("EF", {}, lambda objective: camber.EmpiricalFisher(objective, per="term")),
        ("KFAC", {"fisher_type": "type-2"}, factored(camber.KFLR())),
        ("KFAC", {"fisher_type": "empirical"}, factored(camber.KFAC(empirical=True))),
        (
            "KFAC",
            {"fisher_type": "type-2", "kfac_approx": "reduce", "separate_weight_and_bias": False},
            factored(camber.KFLR(sharing="reduce", bias="joint")),
        ),
    ],
)
def test_operators(curvlinops, name, options, ours):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).double()
    data = [(torch.randn(n, 1, 3, 3).double(), torch.randint(3, (n,))) for n in (4, 2)]
    loss, params = nn.CrossEntropyLoss(), list(model.parameters())
    theirs = getattr(curvlinops, f"{name}LinearOperator")(model, loss, params, data, **options)
    v = torch.randn(theirs.shape[1]).double()
    close(ours(camber.Objective(model, loss, data)) @ v, (theirs @ v).detach())
