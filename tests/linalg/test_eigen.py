import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.sparse.linalg import eigsh

import camber
from camber.linalg.dense import Dense
from tests.linalg.matrices import (
    SIZE,
    assert_close,
    diagonal_operator,
    each_library,
    padded,
    with_spectrum,
)

each_method = pytest.mark.parametrize("method", ["lanczos", "power"])
SCORES = {"largest": np.positive, "smallest": np.negative, "magnitude": np.abs}
DECAYING = 1 / np.arange(1.0, 2001)


def assert_eigenpairs(found, matrix, expected, tol=1e-4):
    values, vectors = np.asarray(found.values), np.asarray(found.vectors)
    assert found.converged
    assert_close(values, expected, tol)
    assert_close(vectors.T @ vectors, np.eye(len(expected)))
    residuals, size = (
        np.linalg.norm(matrix @ vectors - vectors * values, axis=0),
        np.linalg.norm(matrix, 2),
    )
    assert residuals.max() <= 1.02 * tol * size
    assert np.abs(residuals - np.asarray(found.residuals)).max() <= 3e-6 * size


@each_library
@each_method
@pytest.mark.parametrize(
    ("spectrum", "which", "expected"),
    [
        (padded([10, 7, 5, 3]), "largest", [10, 7, 5, 3]),
        (padded([10, 10, 10, 9.5]), "largest", [10, 10, 10, 9.5]),
        (padded([5, 4, 3, 2, -20, -19, -18]), "largest", [5, 4, 3, 2]),
        (padded([-3, -3, -2, -1, 9]), "smallest", [-3, -3, -2, -1]),
        (padded([-9, 8, -7, -7]), "magnitude", [-9, 8, -7, -7]),
        (padded([3, 2], high=0), "largest", [3, 2, 0, 0]),
        (np.ones(SIZE), "largest", [1] * 4),
        (np.zeros(SIZE), "largest", [0] * 4),
        (1e-12 * padded([10, 10, 5, 3]), "largest", 1e-12 * np.array([10, 10, 5, 3])),
        (1e20 * padded([10, 10, 5, 3]), "largest", 1e20 * np.array([10, 10, 5, 3])),
    ],
)
def test_spectra_that_break_eigensolvers(cast, method, spectrum, which, expected):
    matrix = with_spectrum(spectrum)
    found = camber.eigh(cast(matrix), 4, which=which, tol=1e-4, method=method)
    assert type(found.vectors) is type(cast(matrix))
    assert_eigenpairs(found, matrix, expected)


@each_library
@each_method
def test_opposite_eigenvalues_are_not_mixed(cast, method):
    found = camber.eigh(
        cast(with_spectrum(padded([10, -10]))), 4, which="magnitude", tol=1e-2, method=method
    )
    assert_close(np.sort(np.asarray(found.values)[:2]), [-10, 10], 1e-3)


@each_method
@pytest.mark.parametrize("size", [1, 2, 7])
def test_all_eigenvalues(method, size):
    values = np.array([3.0, 3, 1, 0, 0, -2, -2])[:size]
    matrix = with_spectrum(values)
    assert_eigenpairs(camber.eigh(matrix, size, method=method), matrix, values, 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_copy_is_found_for_every_seed(dtype):
    A = diagonal_operator(padded([10, 10, 10, 9.5], high=9, size=300).astype(dtype))
    for seed in range(20):
        assert_close(camber.eigh(A, 4, tol=1e-4, seed=seed).values, [10, 10, 10, 9.5])


@given(
    st.lists(st.sampled_from([-3, -2.5, -1.2, 0, 1.1, 2, 2.00001, 3]), min_size=1, max_size=12),
    st.sampled_from([0, 3, 40, 300]),
    st.sampled_from(list(SCORES)),
    st.integers(1, 10),
)
def test_agrees_with_sorting(outliers, rest, which, k):
    values = np.concatenate([outliers, np.linspace(-0.9, 1, rest)])
    k, score = min(k, len(values)), SCORES[which]
    found = camber.eigh(diagonal_operator(values), k, which=which, tol=1e-5)
    np.testing.assert_allclose(score(found.values), np.sort(score(values))[::-1][:k], atol=1e-4)


@each_method
def test_a_lone_outlier_in_a_large_space(method):
    values = np.ones(200_000, dtype=np.float32)
    values[7] = 3
    found = camber.eigh(diagonal_operator(values), tol=5e-3, method=method)
    assert_close(found.values, [3], 5e-3)


def test_costs_little_more_than_arpack():
    calls = []
    A = camber.as_operator(lambda v: calls.append(1) or DECAYING * v, 2000, dtype=float)
    found = camber.eigh(A, 10, tol=1e-6)
    assert found.matvecs == len(calls)
    eigsh(A.to_scipy(), 10, which="LA", tol=1e-5, v0=np.ones(2000))
    assert found.matvecs <= 1.3 * (len(calls) - found.matvecs)


@each_library
def test_a_small_basis_restarts(cast):
    matrix = with_spectrum(padded([1.2, 1.2, 1.1]))
    assert_eigenpairs(camber.eigh(cast(matrix), 3, tol=1e-4, basis_size=9), matrix, [1.2, 1.2, 1.1])


@each_method
def test_warm_start_saves_products_and_sees_a_newcomer(method):
    values = padded([1.3, 1.2], size=500)
    cold = camber.eigh(diagonal_operator(values), 2, method=method)
    warm = camber.eigh(diagonal_operator(values), 2, method=method, start=cold)
    assert warm.matvecs < cold.matvecs
    assert_close(warm.values, [1.3, 1.2], 1e-8)
    values[100] = 1.25
    assert_close(
        camber.eigh(diagonal_operator(values), 2, method=method, start=cold.vectors).values,
        [1.3, 1.25],
        1e-8,
    )


def test_momentum_saves_products():
    A = diagonal_operator(padded([1.05], size=300))
    plain, fast = (camber.eigh(A, method="power", tol=1e-5, momentum=m) for m in (0, 0.95))
    assert_close(fast.values, [1.05], 1e-5)
    assert fast.matvecs < 0.6 * plain.matvecs


class Covariance(Dense):
    def __init__(self, data, batch):
        super().__init__(data.T @ data / len(data))
        self.batches = [data[i : i + batch] for i in range(0, len(data), batch)]

    def _minibatches(self):
        return (Dense(x.T @ x / len(x)) for x in self.batches)


@pytest.mark.parametrize(("batch", "saving"), [(20, 0.3), (100, 1)])
def test_minibatches_converge_to_the_whole(batch, saving):
    data = np.random.default_rng(0).normal(size=(1000, 20)) * np.linspace(1, 2, 20)
    A = Covariance(data, batch).damped(0.5)
    found = camber.eigh(A, 2, method="power", minibatch=True, tol=1e-5)
    assert_eigenpairs(found, A.to_dense(), np.linalg.eigvalsh(A.to_dense())[:-3:-1], 1e-5)
    assert saving * found.matvecs < camber.eigh(A, 2, method="power", tol=1e-5).matvecs


@each_method
def test_stopping_short_warns(method):
    with pytest.warns(camber.ConvergenceWarning, match="max_matvecs"):
        found = camber.eigh(
            diagonal_operator(np.linspace(0, 1, 500)), 2, method=method, max_matvecs=12
        )
    assert found.matvecs <= 12
    assert "NOT converged" in repr(found)


def test_a_tolerance_below_rounding_warns():
    with pytest.warns(camber.ConvergenceWarning, match="float64"):
        assert not camber.eigh(diagonal_operator(DECAYING.astype(np.float32)), tol=1e-12).converged


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    matrix = torch.tensor(with_spectrum(padded([10, 7]))).to(dtype)
    found = camber.eigh(matrix, 2)
    assert found.values.dtype == torch.float32
    assert_close(found.values, np.linalg.eigvalsh(matrix.double())[:-3:-1])
    operator = camber.as_operator(matrix.mv, SIZE, dtype=dtype, device=matrix.device)
    assert_close(camber.eigh(operator, 2).values, [10, 7], 2e-2)


@pytest.mark.slow
def test_jax_does_not_compile_for_each_basis_size():
    compilations = []

    def count(event, duration, **details):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    A = jnp.diag(jnp.linspace(0, 1, 333))
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        found = camber.eigh(A, 10)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert found.matvecs > 100
    assert 0 < len(compilations) < 70  # a set for the first buffer, and one for the grown buffer


def test_seeded_and_private():
    matrix = torch.tensor(with_spectrum(padded([3])), requires_grad=True)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (camber.eigh(matrix, seed=seed).vectors for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize(
    ("A", "options", "message"),
    [
        (np.eye(3), {"k": 4}, "exceeds"),
        (np.eye(3), {"k": 0}, "positive integer"),
        (np.eye(3), {"which": "LA"}, "one of"),
        (np.eye(3), {"tol": -1}, "relative"),
        (np.eye(3), {"momentum": 0.5}, "power"),
        (np.eye(3), {"start": np.zeros(3)}, "not zero"),
        (np.diag(np.arange(9.0)), {"method": "power", "minibatch": True}, "mini-batch"),
        (np.ones((2, 3)), {}, "square"),
        (np.triu(np.ones((3, 3))), {}, "symmetric"),
        (np.full((3, 3), np.nan), {}, "NaN"),
        (camber.as_operator(lambda v: v / 0, 5), {}, "NaN"),
        (camber.as_operator(lambda v: v.roll(1), 50), {}, "one symmetric"),
        (camber.as_operator(abs, 10**12), {}, "TB of memory"),
    ],
)
def test_refusals(A, options, message):
    with pytest.raises(camber.CamberError, match=message):
        camber.eigh(A, **options)


@each_library
@each_method
def test_an_interrupted_run_resumes_with_the_same_answer(cast, method, tmp_path):
    matrix = cast(with_spectrum(padded([2, 2, 1.5, 1.3])))
    options = {"k": 4, "method": method, "checkpoint_every": 7}
    whole = camber.eigh(matrix, **options)

    class Interrupted(Dense):
        calls = 0

        def _matmat(self, V):
            self.calls += V.shape[1]
            if self.calls > whole.matvecs // 2:
                raise KeyboardInterrupt
            return super()._matmat(V)

    with pytest.raises(KeyboardInterrupt):
        camber.eigh(Interrupted(matrix), checkpoint=tmp_path / "state", **options)
    resumed = camber.eigh(matrix, checkpoint=tmp_path / "state", **options)
    assert resumed.matvecs == whole.matvecs
    assert_close(resumed.values, whole.values, 1e-6)


KILLED = """
import camber, itertools, numpy, os, signal, sys
values, calls = numpy.linspace(0, 1, 500), itertools.count()
def matvec(v):
    if next(calls) == 95:
        os.kill(os.getpid(), signal.SIGKILL)
    return values * v
camber.eigh(camber.as_operator(matvec, 500, dtype=float), 3, checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_process_resumes(tmp_path):
    path, values, calls = tmp_path / "state", np.linspace(0, 1, 500), []
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    A = camber.as_operator(lambda v: calls.append(1) or values * v, 500, dtype=float)
    resumed = camber.eigh(A, 3, checkpoint=path)
    assert len(calls) < resumed.matvecs - 80
    np.testing.assert_array_equal(resumed.vectors, camber.eigh(A, 3).vectors)


def test_a_run_resumes_after_its_basis_has_grown(tmp_path):
    values = np.linspace(0, 1, 500)
    A, options = diagonal_operator(values), {"checkpoint": tmp_path / "state"}
    with pytest.warns(camber.ConvergenceWarning):
        camber.eigh(A, 3, max_matvecs=120, **options)
    assert_close(camber.eigh(A, 3, **options).values, values[:-4:-1], 1e-8)


def test_another_problem_is_refused(tmp_path):
    path, matrix = tmp_path / "state", with_spectrum(padded([3, 2]))
    camber.eigh(matrix, 2, checkpoint=path)
    with pytest.raises(camber.CamberError, match="matrix has changed"):
        camber.eigh(1.0001 * matrix, 2, checkpoint=path)
    with pytest.raises(camber.CamberError, match="its k is 2"):
        camber.eigh(matrix, 3, checkpoint=path)
    camber.save(path, {"precious": matrix})
    with pytest.raises(camber.CamberError, match="not a checkpoint"):
        camber.eigh(matrix, 2, checkpoint=path)


def test_a_start_saves_products_without_the_search():
    before = with_spectrum(1 / np.sqrt(np.arange(1.0, 301)))
    after = before + np.diag(np.linspace(0, 1e-3, 300))
    cold = camber.eigh(after, tol=1e-4)
    warm = camber.eigh(after, tol=1e-4, start=camber.eigh(before), search=False)
    assert warm.converged
    assert warm.matvecs < 0.7 * cold.matvecs
    np.testing.assert_allclose(warm.values, np.linalg.eigvalsh(after)[-1:], rtol=1e-6)
    with pytest.raises(camber.CamberError, match="lanczos"):
        camber.eigh(after, method="power", search=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["lanczos", "power"])
def test_an_outlier_is_found_behind_many_flat_directions(method, seed):
    spectrum = np.zeros(300_000, dtype=np.float32)
    spectrum[:40], spectrum[40:50] = 1000 / np.arange(1, 41), -70 / np.arange(1, 11)
    operator = camber.as_operator(lambda v: spectrum * v, len(spectrum), dtype=np.float32)
    found = camber.eigh(operator, which="smallest", tol=1e-2, method=method, seed=seed)
    assert found.values[0] == pytest.approx(-70, abs=10)
