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


@pytest.mark.parametrize("loss", [nn.MSELoss, nn.BCEWithLogitsLoss])
@pytest.mark.parametrize(("reduction", "factor"), [("mean", 3), ("sum", 1)])
@pytest.mark.parametrize("positions", [(), (2,)])
def test_the_empirical_fisher_of_elementwise_losses(curvlinops, loss, reduction, factor, positions):
    model, loss = nn.Linear(4, 3).double(), loss(reduction=reduction)
    x, y = torch.randn(5, *positions, 4).double(), torch.randint(2, (5, *positions, 3)).double()
    theirs = curvlinops.EFLinearOperator(model, loss, list(model.parameters()), [(x, y)])
    objective = camber.Objective(model, loss, (x.flatten(0, -2), y.flatten(0, -2)))
    v = torch.randn(15).double()
    close(factor * (camber.EmpiricalFisher(objective) @ v), (theirs @ v).detach())


def test_reduced_factors_with_a_loss_at_each_position(curvlinops):
    model, loss = nn.Linear(4, 3).double(), nn.MSELoss()
    data = [(torch.randn(6, 5, 4).double(), torch.randn(6, 5, 3).double())]
    options = {"fisher_type": "type-2", "kfac_approx": "reduce"}
    theirs = curvlinops.KFACLinearOperator(model, loss, list(model.parameters()), data, **options)
    ours = camber.collect(camber.Objective(model, loss, data), camber.KFLR(sharing="reduce"))
    v = torch.randn(15).double()
    close(5 * (ours @ v), (theirs @ v).detach())
