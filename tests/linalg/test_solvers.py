import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.linalg import block_diag
from scipy.sparse.linalg import cg

import camber
from camber.linalg.algorithms.conjugate_gradients import conjugate_gradients
from camber.linalg.dense import Dense
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.linalg.layout import Layout
from tests.linalg.matrices import SIZE, assert_close, each_library, padded, with_spectrum

each_method = pytest.mark.parametrize("method", ["minres", "cg"])
B = np.random.default_rng(5).normal(size=(SIZE, 3))
POSITIVE = with_spectrum(np.geomspace(1, 30, SIZE))
INDEFINITE = with_spectrum(padded([-5, -1, -0.5], low=0.5, high=4))


@each_library
@each_method
@pytest.mark.parametrize(("matrix_scale", "b_scale"), [(1, 1), (1e-12, 1e-12), (1e12, 1e-12)])
def test_columns_of_any_size(cast, method, matrix_scale, b_scale):
    b = b_scale * B * [1, 1e-6, 0]
    found = camber.solve(
        cast(matrix_scale * POSITIVE), cast(b), damping=matrix_scale, tol=1e-5, method=method
    )
    expected = np.linalg.solve(POSITIVE + np.eye(SIZE), b) / matrix_scale
    assert found.converged
    assert type(found.x) is type(cast(b))
    for column in range(3):
        assert_close(found.x[:, column], expected[:, column])


@each_library
def test_an_indefinite_matrix(cast):
    found = camber.solve(cast(INDEFINITE), cast(B[:, 0]), tol=1e-5)
    assert_close(found.x, np.linalg.solve(INDEFINITE, B[:, 0]))
    with pytest.warns(camber.ConvergenceWarning, match="minres"):
        assert not camber.solve(cast(INDEFINITE), cast(B[:, 0]), method="cg").converged


@each_library
@each_method
def test_the_residual_is_true_at_condition_1e4(cast, method):
    matrix = with_spectrum(np.geomspace(1e-4, 1, SIZE))
    found = camber.solve(cast(matrix), cast(B[:, 0]), tol=2e-3, method=method)
    residual = np.linalg.norm(matrix @ np.asarray(found.x) - B[:, 0]) / np.linalg.norm(B[:, 0])
    assert found.converged
    assert float(found.residual) == pytest.approx(residual, abs=2e-4)


@given(st.integers(1, 12), st.integers(0, 1000))
def test_agrees_with_lapack(size, seed):
    generator = np.random.default_rng(seed)
    matrix = with_spectrum(generator.choice([-2, -1, 0.1, 1, 5], size), seed)
    b = generator.normal(size=size)
    assert_close(camber.solve(matrix, b).x, np.linalg.solve(matrix, b), 1e-6)


@each_method
@pytest.mark.parametrize(
    ("matrix", "options"),
    [
        (POSITIVE, {"max_matvecs": 4}),
        (with_spectrum(padded([])), {}),
        (np.zeros((SIZE, SIZE)), {}),
        (POSITIVE.astype(np.float32), {"tol": 1e-12}),
    ],
    ids=["few products", "singular", "zero", "below rounding"],
)
def test_stopping_short_warns(method, matrix, options):
    with pytest.warns(camber.ConvergenceWarning):
        found = camber.solve(matrix, B[:, 0], method=method, **options)
    assert not found.converged
    assert found.residual <= 1
    assert found.matvecs <= options.get("max_matvecs", 1000)


@each_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_system_ends_early_however_its_zero_is_rounded(method, dtype):
    for seed in range(20):
        matrix = with_spectrum(padded([]), seed).astype(dtype)
        with pytest.warns(camber.ConvergenceWarning, match="singular"):
            assert camber.solve(matrix, B[:, 0], method=method).matvecs <= 1000


@each_method
def test_preconditioners(method):
    scales = np.geomspace(1, 100, SIZE)
    matrix, b = scales[:, None] * POSITIVE * scales, B[:, 0]
    plain = camber.solve(matrix, b, method=method)
    for preconditioner in (
        lambda v: v / scales**2,
        np.diag(scales**-2),
        Dense(np.diag(scales**-2)),
    ):
        found = camber.solve(matrix, b, method=method, preconditioner=preconditioner)
        assert_close(found.x, np.linalg.solve(matrix, b), 1e-6)
        assert found.matvecs < plain.matvecs / 2
    assert camber.solve(matrix, b, method=method, start=plain.x, tol=1e-8).matvecs == 1


def test_a_kronecker_operator_is_inverted_and_is_exact():
    left, right = with_spectrum([1, 2, 30]), with_spectrum([0.1, 5])
    K = KroneckerOperator(
        Layout({"w": (3, 2)}), [KroneckerBlock(Run("w", 0, 6), left[None], right[None])]
    )
    dense, b = np.kron(left, right), {"w": B[:3, :2]}
    found = camber.solve(K, b, damping=0.3, preconditioner=K)
    assert found.matvecs == 2
    assert_close(found.x["w"].ravel(), np.linalg.solve(dense + 0.3 * np.eye(6), b["w"].ravel()))
    assert_close(camber.trace(K, 2).value, np.trace(dense))
    assert_close(camber.diagonal(K, 2).value, np.diag(dense))
    assert_close(camber.logdet(K, 1, 1).value, np.linalg.slogdet(dense)[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": np.ones(3)}, "takes shape"),
        ({"b": np.full(SIZE, np.nan)}, "NaN"),
        ({"b": {"w": np.ones(SIZE)}}, "no names"),
        ({"preconditioner": np.negative}, "not positive definite"),
        ({"preconditioner": np.eye(2)}, "same parameters"),
        ({"damping": np.inf}, "finite"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(camber.CamberError, match=message):
        camber.solve(POSITIVE, **{"b": B[:, 0], **options})


@each_library
def test_blocks_take_their_own_steps(cast):
    blocks = [with_spectrum(v) for v in ([1, 2, 3, 4, 9], [1e3, 2e3, 5e3, 7e3, 9e3], [1, 4, 5, 8])]
    matrix, b = cast(block_diag(*blocks)), B[:14, 0]
    found = conjugate_gradients(matrix.__matmul__, cast(b), tol=0, max_steps=2, runs=[5, 5, 4])
    assert found.steps == 2
    for block, span in zip(blocks, (slice(5), slice(5, 10), slice(10, 14)), strict=True):
        assert_close(found.x[span], cg(block, b[span], maxiter=2)[0])


def test_negative_curvature_stops_only_its_block_and_leaves_a_descent_direction():
    diagonal, b = np.array([1.0, 2, -1, -2, 5, -1]), np.ones(6)
    found = conjugate_gradients(diagonal.__mul__, b, tol=1e-9, max_steps=9, runs=[2, 2, 2])
    assert found.indefinite.tolist() == [False, True, True]
    assert_close(found.x, [1, 0.5, 1, 1, 0.5, 0.5])
