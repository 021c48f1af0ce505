"""A default device, and models or data that are not all in one place."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import camber
from tests import zoo
from tests.devices import FACTORIES
from tests.reference import Net, assert_near, cut, flat


def test_every_new_tensor_names_its_device():
    names = {f"{module}.{f.__name__}" for f in FACTORIES for module in ("torch", "xp", "self.xp")}
    unplaced = [
        f"{path.name}:{call.lineno}"
        for path in Path(camber.__file__).parent.rglob("*.py")
        if path.parent.name != "cli"  # it builds models and data, as a user does
        for call in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(call, ast.Call)
        and ast.unparse(call.func) in names
        and "device" not in [keyword.arg for keyword in call.keywords]
    ]
    assert not unplaced


def test_a_default_device_changes_nothing():
    def results(problem):
        objective = problem.objective(2, 3)
        quantities = camber.Variance(), camber.DiagGGN(samples=2), camber.DiagHessian()
        found = [flat(result) for result in camber.collect(objective, *quantities)]
        found += [camber.collect(objective, camber.KFAC()).sample(1.0, seed=0)["0.weight"]]
        return *found, camber.eigh(camber.Hessian(objective)).values

    for name in ("piecewise_linear_cnn", "huber_loss"):
        expected, problem = results(zoo.make(name)), zoo.make(name)
        with torch.device("meta"):
            found = results(problem)
        for pair in zip(found, expected, strict=True):
            assert_near(*pair)


def spread_out(first, second):
    """Two stages of a pipeline, with a use of each kind in the second. The data is on the CPU."""

    def run(self, x):
        hidden = self.body(self.table(x)).tanh().to(second) * self.scale.to(second)
        hidden = hidden + self.positions(torch.arange(2, device=second)).sin()
        hidden = zoo.ScaledSine.apply(hidden, torch.ones(4, device=second))
        return self.head(self.form(hidden, self.norm(hidden)).sum(1)) + self.words(x.to(second))

    torch.manual_seed(0)
    early = {"table": nn.Embedding(5, 2), "body": nn.Linear(2, 4)}
    late = {
        "positions": nn.Embedding(2, 4),
        "norm": nn.LayerNorm(4),
        "form": nn.Bilinear(4, 4, 3),
        "head": nn.Linear(3, 3),
        "words": nn.EmbeddingBag(5, 3),
    }
    parts = {name: part.to(first) for name, part in early.items()}
    parts |= {name: part.to(second) for name, part in late.items()}
    model = Net(run, **parts, scale=torch.randn(4).to(first)).double()
    return camber.Objective(
        model,
        nn.CrossEntropyLoss(),
        cut((torch.randint(5, (7, 2)).cpu(), torch.randint(3, (7,)).cpu()), 3, 4),
        penalty=lambda model: model.head.weight.pow(4).sum(),
    )


def everything(objective):
    found = camber.collect(
        objective, camber.Loss(), camber.SampleLosses(), camber.Gradient(), camber.SampleGram(),
        camber.SampleGradients(), camber.SampleSquaredNorms(), camber.ClippedGradient(0.1),
        camber.Variance(), camber.DiagGGN(), camber.SqrtGGN(), camber.DiagHessian(),
        camber.DiagHessian(per_sample=True), camber.KFAC(), camber.EKFAC(),
    )  # fmt: skip
    found += (camber.collect(objective, camber.Gradient()), camber.Jacobian(objective).T)
    found += tuple(kind(objective) for kind in (camber.Hessian, camber.GGN, camber.EmpiricalFisher))
    found += (camber.Jacobian(objective),)
    for result in found:
        if isinstance(result, dict | torch.Tensor):
            yield flat(result) if isinstance(result, dict) else result
        else:
            yield result @ torch.linspace(-1, 1, result.shape[1]).cpu()


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_on_two_devices(device, order):
    if device.type == "cpu":
        pytest.skip("needs --device")
    objective, plain = spread_out(*(device, "cpu")[::order]), spread_out("cpu", "cpu")
    for found, expected in zip(everything(objective), everything(plain), strict=True):
        assert found.device == next(objective.model.parameters()).device
        assert_near(found.cpu(), expected)
    for call in (camber.hbp.curvature, camber.optim.DiagNewton(objective.model.parameters()).step):
        with pytest.raises(camber.CamberError, match="on one device"):
            call(objective)
    losses = []
    for each in (objective, plain):  # the rest stays as it is, wherever that is
        optimizer = camber.optim.KFAC([next(each.model.parameters())])
        losses.append([float(optimizer.step(each)) for _ in range(2)])
    assert losses[0] == pytest.approx(losses[1])
