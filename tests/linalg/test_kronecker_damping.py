"""Damping by parameter and by block, stacks of vectors, and inverses in files."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import camber
from camber import CamberError
from tests.linalg.test_kronecker import LAYOUT, close, example

BY_NAME = {name: 0.1 * (1 + len(name.partition(".")[0])) for name in LAYOUT.shapes}
BY_NAME["linear.bias"] = 3.0


def diagonal(by_name):
    return np.diag(LAYOUT.flatten({n: np.full(s, by_name[n]) for n, s in LAYOUT.shapes.items()}))


@given(st.integers(0, 999), st.sampled_from([np.asarray, torch.tensor]), st.booleans())
def test_every_method_takes_a_damping_by_name(seed, convert, corrected):
    K, dense = example(seed, convert, corrected)
    damped, b = dense + diagonal(BY_NAME), np.arange(len(dense), dtype=float)
    close(K.damped(BY_NAME).to_dense(), damped)
    close(K.inverse(BY_NAME).to_dense(), np.linalg.inv(damped))
    close(K.logdet(BY_NAME), np.linalg.slogdet(damped)[1])
    close(camber.logdet(K, damping=BY_NAME).value, np.linalg.slogdet(damped)[1])
    solution = camber.solve(K, convert(b), damping=BY_NAME, preconditioner=K)
    close(solution.x, np.linalg.solve(damped, b), 1e-7)
    assert solution.matvecs < 6


def test_samples_have_the_damped_inverse_as_their_covariance():
    K, dense = example()
    draws = K.sample(BY_NAME, count=20_000, seed=0)
    flat = np.concatenate([x.reshape(20_000, -1) for x in draws.values()], 1)
    close(np.cov(flat.T), np.linalg.inv(dense + diagonal(BY_NAME)), 0.05)


def test_the_blocks_of_one_parameter_may_differ():
    K, dense = example()
    each = [0.1 * (index + 1) for index in range(len(K.parts))]
    added = np.zeros(len(dense))
    for part, value in zip(K.parts, each, strict=True):
        for run in part.runs:
            added[LAYOUT.slices[run.name]][run.start : run.stop] = value
    close(K.damped(each).to_dense(), dense + np.diag(added))
    close(K.inverse(each).to_dense(), np.linalg.inv(dense + np.diag(added)))


def test_each_damping_gets_its_own_gradient():
    K, dense = example(convert=torch.tensor)
    damping = {n: torch.tensor(x, dtype=torch.float64).requires_grad_() for n, x in BY_NAME.items()}
    with pytest.raises(CamberError, match="share a block"):
        K.logdet(damping)
    damping["joint.bias"] = damping["joint.weight"]
    K.logdet(damping).backward()
    shares = LAYOUT.unflatten(np.linalg.inv(dense + diagonal(BY_NAME)).diagonal())
    close(damping["packed"].grad, shares["packed"].sum())
    close(damping["joint.bias"].grad, shares["joint.bias"].sum() + shares["joint.weight"].sum())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"joint.bias": 9.0}, "share a block"),
        ({"table": -1.0}, "at least 0"),
        ({"table": np.ones(2)}, "damping of table must be a finite"),
        ({"tabel": 1.0}, r"Unknown: \['tabel'\]"),
    ],
)
def test_a_bad_damping_is_refused(change, message):
    with pytest.raises(CamberError, match=message):
        example()[0].inverse(BY_NAME | change)


@pytest.mark.parametrize("lead", [(1,), (4,), (2, 3), (0,)])
def test_products_take_stacks(lead):
    K, dense = example(convert=torch.tensor, corrected=True)
    stacks = {n: torch.randn(*lead, *s, dtype=torch.float64) for n, s in LAYOUT.shapes.items()}

    def flat(tensors):
        return torch.cat([x.flatten(len(lead)) for x in tensors.values()], -1).cpu().numpy()

    for A, matrix in ((K, dense), (K.inverse(BY_NAME), np.linalg.inv(dense + diagonal(BY_NAME)))):
        np.testing.assert_allclose(flat(A @ stacks), flat(stacks) @ matrix, atol=1e-10)
    with pytest.raises(CamberError, match="scale has shape"):
        K @ (stacks | {"scale": torch.zeros(3)})


@pytest.mark.parametrize(("corrected", "factored"), [(True, False), (False, True), (False, False)])
def test_an_inverse_can_be_saved(tmp_path, corrected, factored):
    inverse = example(corrected=corrected)[0].inverse(BY_NAME, factored=factored)
    camber.save(tmp_path / "inverse", inverse)
    close(camber.load(tmp_path / "inverse").to_dense(), inverse.to_dense(), 1e-13)
