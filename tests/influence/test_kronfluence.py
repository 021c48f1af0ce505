"""Scores beside kronfluence's, with the empirical Fisher, as its sampled labels are its own."""

import pytest
import torch
from torch import nn

import camber
from benchmarks.workloads import Decoder, FlatCrossEntropy
from tests.reference import assert_near, cut, mlp

pytestmark = pytest.mark.slow


def perceptron():
    return mlp(), torch.randn(40, 4).double(), torch.randint(3, (40,))


def cnn():
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 2, stride=2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8, 3))
    return model.double(), torch.randn(40, 2, 4, 4).double(), torch.randint(3, (40,))


def language_model():
    model = nn.Sequential(nn.Embedding(9, 6), Decoder(6, 2), nn.Linear(6, 9))
    return model.double(), *torch.randint(9, (2, 40, 5))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("build", [perceptron, cnn, language_model])
def test_scores_equal_kronfluences(build, device):
    from benchmarks.influence_peer import Kronfluence, tracked

    if device.type != "cpu":
        pytest.skip("the peer is set up for the CPU")
    model, *batch = build()
    train, queries = cut(batch, 35, 5)
    peer = Kronfluence(model, train, 16, empirical=True).fit()
    loss = FlatCrossEntropy(reduction="sum")
    influence = camber.Influence(
        camber.Objective(model, loss, cut(train, 20, 15), params=tracked(model)),
        camber.EKFAC(empirical=True, bias="joint"),
    )
    assert_near(35 * influence.scores(camber.Objective(model, loss, queries)), peer.scores(queries))
    assert_near(35 * influence.self_scores(), peer.self_scores())
