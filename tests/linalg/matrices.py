"""Matrices with chosen spectra, in each array library."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import camber

# NumPy works in float64 here, and the other two in float32.
LIBRARIES = {
    "numpy": lambda array: np.asarray(array, dtype=np.float64),
    "torch": lambda array: torch.tensor(np.asarray(array), dtype=torch.float32),
    "jax": lambda array: jnp.asarray(array, dtype=jnp.float32),
}
each_library = pytest.mark.parametrize(
    "cast",
    [
        pytest.param(cast, id=name, marks=[pytest.mark.slow] * (name == "jax"))  # JAX compiles
        for name, cast in LIBRARIES.items()
    ],
)
SIZE = 60  # one size for most tests, as JAX compiles anew for each


def with_spectrum(values, seed=0):
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))[0]
    matrix = (rotation * np.asarray(values)) @ rotation.T
    return (matrix + matrix.T) / 2


def padded(leading, low=0.0, high=1.0, size=SIZE):
    """A spectrum of some chosen values, and the rest spread evenly."""
    return np.concatenate([leading, np.linspace(low, high, size - len(leading))])


def diagonal_operator(values):
    return camber.as_operator(lambda v: values * v, len(values), dtype=values.dtype)


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest expected entry."""
    expected = np.asarray(expected, dtype=np.float64)
    assert np.shape(actual) == expected.shape
    bound = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual, dtype=np.float64), expected, rtol=0, atol=bound)
