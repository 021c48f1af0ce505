"""A result that outlives its call notices settings that `state_dict` does not hold."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import assert_near, classification


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.activation = nn.Linear(4, 3).double(), torch.tanh
        self.temperature, self.is_on, self.scaling = 2, True, {"default": 1.0}
        self.config, self.shift, self.mask = SimpleNamespace(gain=1), torch.ones(4), np.ones(3)
        self.last = partial(F.leaky_relu, negative_slope=0.5)
        self.register_buffer("frequencies", torch.arange(4.0), persistent=False)

    def forward(self, x):
        x = self.linear(self.activation(x + self.shift) * self.frequencies * self.config.gain)
        scale = self.scaling["default"] * (1 + self.is_on) / self.temperature
        return self.last(x) * torch.as_tensor(self.mask) * scale


CHANGES = {
    "temperature": lambda m: setattr(m, "temperature", 3),
    "is_on": lambda m: setattr(m, "is_on", False),
    "activation": lambda m: setattr(m, "activation", torch.sin),
    "last": lambda m: setattr(m, "last", partial(F.leaky_relu, negative_slope=0.1)),
    "scaling": lambda m: m.scaling.update(default=2.0),
    "config.gain": lambda m: setattr(m.config, "gain", 2),
    "shift": lambda m: m.shift.mul_(2),
    "mask": lambda m: m.mask.fill(2),
    "frequencies": lambda m: m.frequencies.mul_(2),
    "linear.forward hooks": lambda m: m.linear.register_forward_hook(lambda _, __, y: 2 * y),
}


def test_a_changed_setting_is_named(tmp_path):
    x, y = classification()

    def objective(model):
        return camber.Objective(model, nn.CrossEntropyLoss(), (x, y))

    train = objective(Configured())
    posterior, influence = camber.Laplace(train), camber.Influence(train)
    camber.save(tmp_path / "posterior", posterior)
    loaded, index = camber.load(tmp_path / "posterior"), influence.index(tmp_path / "index")
    same = objective(Configured())
    assert_near(loaded.predict(same).variance, posterior.predict(x).variance)
    assert_near(index.scores(same), influence.scores(train))
    for name, change in CHANGES.items():
        change(model := Configured())
        for call in (posterior.predict, loaded.predict, index.scores):
            with pytest.warns(camber.CamberWarning, match=f": {name}. The result"):
                call(objective(model))
    train.model.temperature = 3
    with pytest.warns(camber.CamberWarning, match="temperature"):
        influence.scores(train)


def test_any_tensor_may_be_an_attribute():
    model, (x, y) = Configured(), classification()
    model.others = [torch.zeros(2, 2).to_sparse(), torch.ones(2).cfloat().conj(), torch.ones(0)]
    posterior = camber.Laplace(camber.Objective(model, nn.CrossEntropyLoss(), (x, y)))
    assert_near(posterior.predict(x).mean, model(x))
