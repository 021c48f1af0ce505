import tracemalloc

import numpy as np
import pytest
from matplotlib.figure import Figure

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

INDEX = np.arange(1.0, 201)
SPECTRA = {"flat": 1 + INDEX / 200, "decaying": INDEX**-1.5, "signed": (-1) ** INDEX / INDEX}


@pytest.mark.parametrize("matvecs", [6, 45])
@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
def test_two_standard_errors_cover_the_truth(spectrum, matvecs):
    A = Dense(with_spectrum(spectrum))
    traces = [camber.trace(A, matvecs, seed=seed) for seed in range(100)]
    assert 0.85 <= np.mean([abs(t.value - spectrum.sum()) <= 2 * t.stderr for t in traces]) < 1
    diagonals = [camber.diagonal(A, matvecs, seed=seed) for seed in range(10)]
    covered = [np.abs(d.value - np.diag(A.matrix)) <= 2 * d.stderr for d in diagonals]
    assert 0.92 <= np.mean(covered) <= 0.98
    assert traces[0].matvecs == diagonals[0].matvecs == matvecs


def test_the_sketch_beats_plain_sampling():
    matrix = with_spectrum(SPECTRA["decaying"])
    plain = np.sqrt(2 * (np.sum(matrix**2) - np.sum(np.diag(matrix) ** 2)) / 99)
    assert camber.trace(matrix, 99).stderr < plain / 10


@each_library
@pytest.mark.parametrize(
    ("matrix", "matvecs"),
    [
        (with_spectrum(padded([5], high=0)), 30),
        (1e-20 * with_spectrum(padded([5, 2], high=0)), 30),
        (1e20 * with_spectrum(padded([5, 2], high=0)), 30),
        (np.diag(np.arange(SIZE) + 1.0), 30),
        (np.zeros((SIZE, SIZE)), 30),
        (np.random.default_rng(0).uniform(size=(SIZE, SIZE)), SIZE),
    ],
    ids=["rank one", "tiny", "huge", "diagonal", "zero", "whole budget"],
)
def test_exact_cases(cast, matrix, matvecs):
    found = camber.trace(cast(matrix), matvecs)
    assert type(found.value) is type(cast(matrix))
    assert_close(found.value, np.trace(matrix), 1e-5)
    assert found.stderr <= 1e-5 * np.trace(matrix)
    assert_close(camber.diagonal(cast(matrix), matvecs).value, np.diag(matrix), 1e-5)


def test_a_matrix_without_symmetry():
    left, right = np.random.default_rng(0).normal(size=(2, 200, 3))
    matrix = left @ right.T
    found = camber.diagonal(matrix, 90)
    assert np.mean(np.abs(found.value - np.diag(matrix)) <= 2 * found.stderr) > 0.85


@pytest.mark.parametrize("algorithm", [camber.trace, camber.diagonal, camber.density, camber.eigh])
def test_memory_stays_within_the_budget(algorithm):
    A = diagonal_operator(1 / np.arange(1.0, 20_001))
    algorithm(A)  # loads the modules
    A._memory = 20 * 8 * 20_000
    tracemalloc.start()
    algorithm(A)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 1.1 * A._memory
    A._memory //= 10
    with pytest.raises(camber.CamberError, match="of memory"):
        algorithm(A)


@each_library
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_density_of_four_values(cast, scale):
    values = scale * np.repeat([3.0, 5, 7, 10], [30, 15, 9, 6])
    found = camber.density(cast(np.diag(values)), probes=2, steps=80)
    nodes, weights = np.asarray(found.nodes) / scale, np.asarray(found.weights)
    assert_close(
        [weights[np.abs(nodes - v) < 1e-3].sum() for v in (3, 5, 7, 10)], [0.5, 0.25, 0.15, 0.1]
    )


@pytest.mark.parametrize("vectors", [10, 1000], ids=["recurrence only", "with a basis"])
def test_density_has_the_moments_of_the_spectrum(vectors):
    values = padded([30, 20, -10], size=500)
    A = diagonal_operator(values)  # on a diagonal matrix, signs have no sampling error
    A._memory = vectors * values.nbytes
    found = camber.density(A, probes=2, steps=60)
    for power in range(6):
        assert_close(found.weights @ found.nodes**power, np.mean(values**power), 1e-9)


@pytest.mark.parametrize("values", [padded([3.0]), np.zeros(5), np.ones(5)])
def test_the_plot_has_area_one(values):
    ax = camber.density(np.diag(values)).plot(Figure().subplots(), label="H")
    grid, heights = ax.lines[0].get_data()
    assert np.trapezoid(heights, grid) == pytest.approx(1, abs=0.05)
    assert ax.get_yscale() == "log"


@each_library
@pytest.mark.parametrize("scale", [1, 1e-12])
def test_logdet(cast, scale):
    values = scale * padded([10, 5])
    matrix, expected = cast(with_spectrum(values)), np.log(values + scale / 2).sum()
    exact = camber.logdet(matrix, damping=scale / 2)
    assert_close(exact.value, expected)
    assert exact.stderr == 0
    found = camber.logdet(matrix, probes=4, steps=14, damping=scale / 2)
    assert abs(found.value - expected) <= 3 * found.stderr < 30


def test_logdet_errors_are_honest():
    values = np.geomspace(0.3, 3, 300)
    A = Dense(with_spectrum(values))
    found = [camber.logdet(A, probes=8, steps=25, seed=seed) for seed in range(60)]
    assert 0.85 <= np.mean([abs(f.value - np.log(values).sum()) <= 2 * f.stderr for f in found]) < 1
    assert found[0].matvecs < 8 * 25


@pytest.mark.parametrize("size", [SIZE, 20_000])
def test_logdet_refuses_one_negative_eigenvalue(size):
    with pytest.raises(camber.CamberError, match="positive definite"):
        camber.logdet(diagonal_operator(padded([-0.1], low=1, high=2, size=size)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logdet_refuses_a_singular_matrix_however_its_zero_is_rounded(dtype):
    for seed in range(50):
        with pytest.raises(camber.CamberError, match="Raise damping"):
            camber.logdet(with_spectrum(padded([]), seed).astype(dtype))


def test_logdet_warns_of_too_few_steps():
    with pytest.warns(camber.ConvergenceWarning, match="Raise steps"):
        camber.logdet(diagonal_operator(np.geomspace(1e-6, 1, 5000)), probes=4, steps=10)


@pytest.mark.parametrize(
    "algorithm", [camber.trace, camber.diagonal, camber.density, camber.logdet]
)
def test_products_that_are_not_finite_are_refused(algorithm):
    with pytest.raises(camber.CamberError, match="NaN"):
        algorithm(diagonal_operator(padded([np.nan])))


def test_results_print_readably():
    assert repr(camber.trace(np.eye(3))) == "Estimate 3 ± 0 from 3 products"
    assert "from 2 to 2" in repr(camber.density(2 * np.eye(3)))
    assert "values     [2, 2]" in repr(camber.eigh(2 * np.eye(3), 2))
    assert "x         [0.5, 0.5]" in repr(camber.solve(2 * np.eye(2), np.ones(2)))
