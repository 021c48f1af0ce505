"""Default tolerances: below a large outlier, at zero, and with coarse products."""

import numpy as np
import pytest
import torch

import camber
from camber.linalg.dense import Dense
from camber.linalg.layout import Layout
from tests.linalg.matrices import assert_close, diagonal_operator, padded, with_spectrum

DECAYING = 1 / np.arange(1.0, 2000)


def below(outlier, rest, dtype=np.float32):
    return np.concatenate([[outlier], rest]).astype(dtype)


@pytest.mark.parametrize("method", ["lanczos", "power"])
@pytest.mark.parametrize(("sign", "which"), [(1, "largest"), (-1, "smallest"), (-1, "magnitude")])
@pytest.mark.parametrize(
    ("outlier", "dtype"), [(1e3, np.float32), (1e5, np.float32), (1e7, np.float32), (1e12, float)]
)
def test_eigenvalues_below_an_outlier(method, sign, which, outlier, dtype):
    values = sign * below(outlier, DECAYING, dtype)
    found = camber.eigh(diagonal_operator(values), 4, which=which, method=method)
    assert found.converged
    np.testing.assert_allclose(found.values, values[:4], rtol=1e-4)


def test_copies_below_an_outlier_and_beside_a_negative_one():
    matrix = with_spectrum(padded([1e9, -1e9, 2, 2, 2, 1.5], size=200))
    np.testing.assert_allclose(camber.eigh(matrix, 4).values, [1e9, 2, 2, 2], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_eigenvalues_converge_to_the_rounding_error(dtype):
    values = np.concatenate([np.geomspace(1, 1e-4, 80), np.zeros(320)])
    found = camber.eigh(with_spectrum(values).astype(dtype), 2, which="smallest")
    assert found.converged
    assert found.matvecs < 400
    assert np.abs(found.values).max() < 4 * np.finfo(dtype).eps


def test_atol_saves_products_on_small_eigenvalues():
    A = diagonal_operator(np.linspace(0, 1, 500))
    rough = camber.eigh(A, which="smallest", atol=1e-4)
    assert rough.converged
    assert abs(rough.values[0]) < 1e-4
    assert rough.matvecs < camber.eigh(A, which="smallest").matvecs / 2


@pytest.mark.parametrize("method", ["minres", "cg"])
@pytest.mark.parametrize("damping", [0, 0.1])
def test_solve_with_a_right_hand_side_along_the_outlier(method, damping):
    values = below(1e6, np.linspace(0.2, 1, 1999))
    found = camber.solve(
        diagonal_operator(values), values + damping, damping=damping, method=method
    )
    assert found.converged
    assert np.linalg.norm(found.x - 1) < 0.03 * np.sqrt(2000)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_system_with_a_solution_keeps_its_least_norm(dtype):
    matrix = with_spectrum(np.concatenate([np.linspace(1, 5, 30), np.zeros(30)]))
    expected = matrix @ np.ones(60)
    found = camber.solve(matrix.astype(dtype), (matrix @ expected).astype(dtype))
    assert_close(found.x, expected, 1e-3)


def test_quadrature_below_an_outlier():
    values = below(1e6, np.linspace(0.5, 1.5, 4999))
    A = diagonal_operator(values)
    assert float(camber.logdet(A, 2)) == pytest.approx(np.log(values, dtype=float).sum(), abs=0.2)
    found = camber.density(A, 1)
    assert found.weights[found.nodes < 0.75].sum() == pytest.approx(0.25, abs=0.03)


def test_logdet_takes_more_steps_where_it_needs_them():
    values = np.geomspace(1e-4, 1, 600)
    found = camber.logdet(diagonal_operator(values), 2)
    assert float(found) == pytest.approx(np.log(values).sum(), abs=1e-3)


def test_an_outlier_does_not_hide_an_asymmetry():
    matrix = np.float32([[1e5, 0, 0], [0, 1, 2], [0, 0, 1]])
    with pytest.raises(camber.CamberError, match="symmetric"):
        camber.eigh(matrix, 2)


class Rounded(Dense):
    """Rounds its products to bfloat16, and says so once it has made one."""

    product_eps = 2.0**-23

    def _matmat(self, V):
        self.product_eps = 2.0**-7
        return (self.matrix @ V.bfloat16().float()).bfloat16().float()


def rounded():
    matrix = torch.tensor(with_spectrum(padded([10, 7], low=1, high=3)), dtype=torch.float32)
    return Rounded(matrix, rows=Layout({"a": (20,), "b": (40,)}))


@pytest.mark.parametrize("method", ["lanczos", "power"])
def test_eigh_takes_its_default_from_the_products(method):
    found = camber.eigh(rounded().damped(1), 2, method=method)
    assert found.converged
    assert_close(found.values, [11, 8], 2e-2)


@pytest.mark.parametrize("method", ["minres", "cg"])
def test_solve_takes_its_default_from_the_products(method):
    A, b = rounded(), torch.randn(60)
    found = camber.solve(A, b, method=method)
    assert found.converged
    assert found.matvecs < 12
    assert_close(found.x, torch.linalg.solve(A.matrix, b), 5e-2)


def test_derived_operators_take_the_coarsest_rounding():
    A, exact = rounded(), Dense(torch.ones(60, 60).triu())
    derived = [exact + A, (exact @ A).T, 2 * A, A.damped(1), A.block("a"), A.block_diagonal()]
    A @ torch.ones(60)
    assert [B.product_eps for B in derived] == [2.0**-7] * 6
    assert exact.product_eps == 2.0**-23


def test_a_function_that_returns_half_precision_has_its_rounding():
    matrix = rounded().matrix.bfloat16()
    A = camber.as_operator(lambda v: matrix @ v.bfloat16(), 60)
    assert camber.eigh(A).converged
    assert A.product_eps == 2.0**-7
