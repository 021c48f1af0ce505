import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from scipy.sparse.linalg import svds

import camber
from camber.linalg.dense import Dense
from camber.linalg.layout import Layout
from tests.linalg.matrices import assert_close, each_library, with_spectrum

LAYOUT = Layout({"a.weight": (3, 2), "a.bias": (3,), "scale": ()})
S = with_spectrum(np.arange(10.0) - 3)
R = np.random.default_rng(1).normal(size=(4, 10))


@each_library
def test_algebra_matches_dense(cast):
    A, J = Dense(cast(S), rows=LAYOUT), Dense(cast(R), columns=LAYOUT)
    cases = [
        (A + J.T @ J, S + R.T @ R, True),
        (sum([A, A]) - A / 4, 1.75 * S, True),
        (-A, -S, True),
        (cast(3.0) * A, 3 * S, True),
        (np.float64(2) * J.T @ J, 2 * R.T @ R, True),
        (J @ A @ J.T, R @ S @ R.T, True),
        ((J @ A.damped(0.5)).T, (S + 0.5 * np.eye(10)) @ R.T, False),
        (A @ J.T @ J, S @ R.T @ R, False),
    ]
    for operator, expected, symmetric in cases:
        assert_close(operator.to_dense(), expected)
        assert_close(operator.T.to_dense(), expected.T)
        assert operator.symmetric == symmetric


@each_library
def test_answers_in_the_form_of_the_argument(cast):
    A, J = Dense(cast(S), rows=LAYOUT), Dense(cast(R), columns=LAYOUT)
    v = np.arange(10.0)
    named = dict(reversed(LAYOUT.unflatten(cast(v)).items()))
    assert_close(A @ cast(v), S @ v)
    assert_close(A @ cast(R.T), S @ R.T)
    assert_close(cast(R) @ A, R @ S)
    assert_close((A @ named)["a.weight"], (S @ v)[:6].reshape(3, 2))
    assert_close(J @ named, R @ v)
    assert type(A @ v) is type(cast(v))


@each_library
def test_blocks(cast):
    A = Dense(cast(S), rows=LAYOUT)
    ends = [0, 1, 2, 3, 4, 5, 9]
    assert_close(A.block(["scale", "*.weight"]).to_dense(), S[np.ix_(ends, ends)])
    assert_close(A.block("a.bias", "a.*").to_dense(), S[6:9, :9])
    assert_close((A + A).damped(1).block("a.bias", "a.*").to_dense(), (2 * S + np.eye(10))[6:9, :9])
    assert_close(Dense(cast(R), columns=LAYOUT).block("a.bias").to_dense(), R[:, 6:9])
    assert not A.block("a.bias", "a.weight").symmetric

    cut = A.block_diagonal(split=2)
    spans = [slice(0, 4), slice(4, 6), slice(6, 8), slice(8, 9), slice(9, 10)]
    expected = block_diag(*(S[span, span] for span in spans))
    assert_close(cut.to_dense(), expected)
    assert_close(cut.blocks["a.bias"].to_dense(), expected[6:9, 6:9])
    assert_close(cut.block("a.bias", "a.*").to_dense(), expected[6:9, :9])


@each_library
def test_scipy_can_use_it(cast):
    found = svds(Dense(cast(R)).to_scipy(), 2, return_singular_vectors=False, random_state=0)
    assert_close(np.sort(found), np.linalg.svd(R)[1][1::-1])


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (None, torch.Tensor),
        (torch.float64, torch.Tensor),
        (np.float32, np.ndarray),
        (jnp.float32, jax.Array),
    ],
)
def test_dtype_decides_the_library(dtype, kind):
    def matvec(v):
        assert isinstance(v, kind)
        assert v.shape == (3,)
        return 2 * v

    assert_close(camber.as_operator(matvec, 3, dtype=dtype).to_dense(), 2 * np.eye(3))


def test_a_function_may_overwrite_its_argument_and_reuse_its_result():
    buffer = torch.empty(4)

    def matvec(v):
        return buffer.copy_(v.view(2, 2).mul_(3).view(-1))

    V = torch.randn(4, 3)
    expected = 3 * V
    assert_close(camber.as_operator(matvec, 4) @ V, expected)
    assert_close(3 * V, expected)


def test_a_rectangular_function():
    A = camber.as_operator(
        R.__matmul__,
        R.shape,
        dtype=float,
        symmetric=False,
        matmat=R.__matmul__,
        rmatvec=R.T.__matmul__,
    )
    assert_close((A.T @ A).to_dense(), R.T @ R)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda A: A @ np.ones(9), r"takes shape \(10,\)"),
        (lambda A: A @ [1.0] * 10, "not a list"),
        (lambda A: A @ np.ones(10, dtype=complex), "Complex"),
        (lambda A: A @ {"scale": np.ones(())}, "Missing"),
        (lambda A: A + 1, "damped"),
        (lambda A: A * np.ones(10), "finite real number"),
        (lambda A: A / 0, "zero"),
        (lambda A: A + Dense(R), "shapes differ"),
        (lambda A: A + Dense(torch.eye(10)), "different array libraries"),
        (lambda A: A + Dense(S, rows=Layout({"other": (10,)})), "different parameters"),
        (lambda A: A.block("nothing"), "matches no parameter"),
        (lambda A: Dense(S).block_diagonal(), "same parameters"),
        (lambda A: camber.as_operator(abs, 10**7).to_dense(), "400 TB"),
        (lambda A: camber.as_operator(lambda v: v[:1], 3) @ torch.ones(3), r"shape \(3,\)"),
        (lambda A: camber.as_operator(abs, 3, symmetric=False).T @ torch.ones(3), "rmatvec"),
    ],
)
def test_refusals(misuse, message):
    with pytest.raises(camber.CamberError, match=message):
        misuse(Dense(S, rows=LAYOUT))


def test_repr_is_a_formula():
    A = Dense(S)
    assert repr((2 * A).damped(0.1)) == "<(2 * Dense + 0.1 * I): 10 × 10, float64>"


def test_numpy_users_load_no_framework():
    code = (
        "import camber, numpy, sys; camber.eigh(numpy.eye(3)); camber.save; "
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@each_library
def test_unflatten_names_a_vector(cast):
    A, v = Dense(cast(S), rows=LAYOUT), np.arange(10.0)
    named = A.unflatten(cast(v))
    assert list(named) == ["a.weight", "a.bias", "scale"]
    assert_close(named["a.weight"], v[:6].reshape(3, 2))
    with pytest.raises(camber.CamberError, match=r"shape \(10,\)"):
        A.unflatten(cast(S))
    with pytest.raises(camber.CamberError, match="no names"):
        Dense(cast(S)).unflatten(cast(v))
