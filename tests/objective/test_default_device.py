"""`torch.set_default_device` is the user's, and must not reach the tensors that camber makes."""

import ast
from pathlib import Path

import torch

import camber
from tests import zoo
from tests.devices import FACTORIES
from tests.reference import assert_near, flat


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
