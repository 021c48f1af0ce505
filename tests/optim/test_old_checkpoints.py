"""Checkpoints that the release at commit 1582652 wrote resume as they did there.

`record()` made the fixture, with that commit's sources first on the path.
"""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import camber
from camber import optim

FIXTURE = Path(__file__).parents[1] / "fixtures" / "optimizers-1582652.pt"

# None of them draws random numbers, so the steps after the checkpoint can be compared.
OPTIMIZERS = {
    "diag_newton": partial(optim.DiagNewton, curvature="ggn", accumulate="mean", window=3),
    "line_search": optim.LineSearch,
    "newton_cg": partial(optim.NewtonCG, momentum=0.5, max_iter=2),
    "kfac": partial(optim.KFAC, samples=None, factor_interval=2, inverse_interval=4),
    "kfac_separate": partial(optim.KFAC, samples=None, bias="separate", factor_interval=1),
}


def network():
    layers = nn.Embedding(3, 2), nn.Conv1d(2, 2, 2), nn.Tanh(), nn.ConvTranspose1d(2, 2, 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 2)).double()


def train(model, optimizer, steps):
    for step in steps:
        tokens = (torch.arange(10).view(5, 2) ** 2 + step) // 2 % 3
        optimizer.step(camber.Objective(model, nn.CrossEntropyLoss(), (tokens, tokens[:, 0] % 2)))


def record():
    runs = {}
    for name, build in OPTIMIZERS.items():
        model = network()
        optimizer = build(model.parameters())
        train(model, optimizer, range(3))
        start, state = nn.utils.parameters_to_vector(model.parameters()), optimizer.state_dict()
        runs[name] = {"start": start.detach(), "state": copy.deepcopy(state)}
        train(model, optimizer, range(3, 6))
        runs[name]["end"] = nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.save(runs, FIXTURE)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_resumes(name, device):
    run, model = torch.load(FIXTURE, device, weights_only=True)[name], network()
    nn.utils.vector_to_parameters(run["start"], model.parameters())
    optimizer = type(OPTIMIZERS[name](model.parameters()))(model.parameters())
    optimizer.load_state_dict(run["state"])
    train(model, optimizer, range(3, 6))
    end = nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(end, run["end"], rtol=1e-8, atol=1e-10)
