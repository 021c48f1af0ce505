"""A small network and its dense float64 references."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def mlp(params, x):
    hidden = jnp.tanh(x @ params["first"]["w"] + params["first"]["b"])
    return hidden @ params["last"]


def problem(samples=10, seed=0):
    rng = np.random.default_rng(seed)
    first = {"w": rng.normal(size=(3, 4)), "b": rng.normal(size=4)}
    params = {"last": rng.normal(size=(4, 3)), "first": first}
    return params, rng.normal(size=(samples, 3)), rng.integers(3, size=samples)


def batches(x, y, size):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


def dense(apply, loss, params, x, y):
    """The ℓₙ, the gₙ, and the Hessian and the GGN of each ℓₙ, from the whole batch at once."""
    flat, unravel = ravel_pytree(params)

    def output(point):
        return apply(unravel(point), x)

    def losses(point):
        return loss(output(point), y)

    @jax.jit
    def compute(point):
        jacobian = jax.jacobian(output)(point).reshape(-1, flat.size)
        curvature = jax.hessian(loss)(output(point), y).reshape(len(x), len(jacobian), -1)
        ggns = jnp.einsum("ip,nij,jq->npq", jacobian, curvature, jacobian)
        return losses(point), jax.jacobian(losses)(point), jax.hessian(losses)(point), ggns

    return [np.asarray(array) for array in compute(flat)]


@cache
def dense_mlp():
    """`dense` for the default problem."""
    return dense(mlp, cross_entropy, *problem())


def flat(result, rows=None):
    """A dict of results as (P,), or as (rows, P)."""
    lead = () if rows is None else (rows,)
    return np.concatenate([np.reshape(x, (*lead, -1)) for x in result.values()], axis=-1)


def close(actual, expected, tolerance=1e-10):
    assert np.shape(actual) == np.shape(expected)
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=atol)
