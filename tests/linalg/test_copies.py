"""Operators and results survive pickle, deepcopy and torch.save."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import camber
from tests.linalg.matrices import assert_close, each_library
from tests.linalg.test_saving import assert_same, everything, kronecker, with_roots


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


each_way = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), through_torch],
    ids=["deepcopy", "pickle", "torch.save"],
)


@each_way
@each_library
def test_kronecker_operators_and_what_is_made_of_them(duplicate, cast):
    K = kronecker(cast)
    dense = np.asarray(K.to_dense(), dtype=float)
    damped = dense + 0.5 * np.eye(len(dense))
    for operator, expected in [
        (K, dense),
        (K.blocks["b"], dense[4:6, 4:6]),
        (2 * K, 2 * dense),
        (K.damped(0.5) + K, damped + dense),
        (K.inverse(0.5), np.linalg.inv(damped)),
        (K.inverse(factored=True), np.linalg.inv(dense)),
    ]:
        found = duplicate(operator)
        assert found.device == operator.device
        assert_close(found.to_dense(), expected)


@each_way
def test_results_and_low_rank_factors(duplicate):
    value = [everything()["results"], with_roots()]
    assert_same(duplicate(value), value)


def test_a_pickle_leaves_the_model_behind_and_a_copy_still_knows_its_modules():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    model.unpicklable = lambda: None
    objective = camber.Objective(model, torch.nn.MSELoss(), (torch.randn(5, 3), torch.randn(5, 2)))
    K = camber.collect(objective, camber.KFLR())
    assert_close(pickle.loads(pickle.dumps(K)).block("0.*").to_dense(), K.to_dense())
    copied = copy.deepcopy(K)
    assert_close(copied.block(model[0]).to_dense(), K.to_dense())
    copied.blocks["0.bias"].factors[0].zero_()
    assert K.blocks["0.bias"].trace() > 0
