"""The curvature of a loss is accurate relative to itself, at any confidence and any scale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import camber
import camber.jax as cj
from tests.jax_front.problems import cross_entropy

ONE, LABEL = np.ones((1, 1), np.float32), np.zeros(1, np.int32)


def logits(params, x):
    return x * params


def relatively_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=tolerance)


def softmax_derivatives(z):
    """The gradient and the Hessian of the cross-entropy with label 0, without any subtraction."""
    p = np.exp(z - z.max(), dtype=float)
    p /= p.sum()
    others = p @ (1 - np.eye(len(p)))
    return np.r_[-others[0], p[1:]], np.where(np.eye(len(p)), p * others, -np.outer(p, p))


SOFTMAX_LOSSES = {
    "optax": cross_entropy,
    "one-hot": lambda o, y: optax.softmax_cross_entropy(o, jax.nn.one_hot(y, 3, dtype=o.dtype)),
    "log of softmax": lambda o, y: -jnp.log(jax.nn.softmax(o))[:, 0],
    "by hand": lambda o, y: jnp.log(jnp.exp(o).sum(1)) - o[:, 0],
    "masked": lambda o, y: -jax.nn.log_softmax(o, where=np.ones(3, bool))[:, 0],
    "checkpoint": jax.checkpoint(cross_entropy),
}


@pytest.mark.parametrize("loss", SOFTMAX_LOSSES.values(), ids=SOFTMAX_LOSSES)
@pytest.mark.slow
def test_the_hessian_of_a_confident_softmax(loss):
    for z in np.float32([[20, 0, -9], [60, 1, 0], [0, 40, 1], [2, 2, 2]]):
        gradient, hessian = softmax_derivatives(z)
        # With logits w³/3 at w = 1, the Hessian in w is that of the loss plus twice its gradient.
        objective = cj.Objective(
            lambda w, x, z=z: x * ((w**3 - 1) / 3 + z), loss, np.ones(3, np.float32), (ONE, LABEL)
        )
        vector = np.float32([3, 0, -1])
        relatively_close(cj.Hessian(objective) @ vector, (hessian + 2 * np.diag(gradient)) @ vector)


def test_a_confident_softmax_inside_a_custom_derivative():
    z, label = np.float32([40, 0, -3]), np.float32([[1, 0, 0]])
    objective = cj.Objective(logits, optax.losses.safe_softmax_cross_entropy, z, (ONE, label))
    relatively_close(cj.GGN(objective) @ label[0], softmax_derivatives(z)[1][0])


SIGMOID_LOSSES = {
    "optax": optax.sigmoid_binary_cross_entropy,
    "softplus": lambda o, y: jax.nn.softplus(o) - y * o,
    "sliced twice": lambda o, y: jax.nn.softplus(o[:, ::-1]) - y * o[:, ::-1],
    "log of sigmoid": lambda o, y: -jnp.log(jax.nn.sigmoid(o)),
    "by hand": lambda o, y: jnp.log(1 + jnp.exp(o)) - y * o,
}


@pytest.mark.parametrize("loss", SIGMOID_LOSSES.values(), ids=SIGMOID_LOSSES)
@pytest.mark.slow
def test_the_hessian_of_a_confident_sigmoid(loss):
    z = np.float32([-60, -20, 0, 17, 60])
    objective = cj.Objective(logits, lambda o, _: loss(o, 1.0).sum(1), z, ONE)
    p, q = 1 / (1 + np.exp(-z, dtype=float)), 1 / (1 + np.exp(z, dtype=float))
    gradient = cj.collect(objective, camber.Gradient())["params"]
    relatively_close(gradient, -q)
    relatively_close(cj.Hessian(objective) @ np.ones(5, np.float32), p * q)


@pytest.mark.slow
def test_the_diagonals_of_a_confident_softmax():
    z = np.float32([40, 10, -10])
    hessian = softmax_derivatives(z)[1]
    objective = cj.Objective(logits, cross_entropy, z, (ONE, LABEL), seed=0)
    exact, sampled = cj.collect(objective, camber.DiagGGN(), camber.DiagGGN(400))
    relatively_close(exact["params"], np.diag(hessian))
    relatively_close(sampled["params"], np.diag(hessian), 0.2)
    diagonal = jax.jit(cj.hessian_diag, static_argnums=0)(
        lambda p, x, y: cross_entropy(x * p, y).sum(), z, ONE, LABEL
    )
    relatively_close(diagonal, np.diag(hessian))


def test_two_heads_whose_terms_differ_by_a_million():
    def loss(output, y):
        return cross_entropy(output[:, ::2], y) + 1e6 * output[:, 1::2].sum(1) ** 2

    z = np.float32([1, 5, 0, 3, -1])
    result = cj.collect(cj.Objective(logits, loss, z, (ONE, LABEL)), camber.DiagGGN())["params"]
    relatively_close(result[::2], np.diag(softmax_derivatives(z[::2])[1]))
    relatively_close(result[1::2], [2e6, 2e6])


def test_an_indefinite_loss_with_a_zero_diagonal():
    objective = cj.Objective(
        lambda w, x: x * w * np.array([2, 3]), lambda o, _: o.prod(1), 1.0, ONE
    )
    relatively_close(cj.collect(objective, camber.DiagGGN())["params"], 12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["softmax", "z-loss", "no closed form"])
def test_sampled_diagonals_of_many_outputs_are_unbiased_and_not_negative(kind):
    def loss(output, y):
        if kind == "no closed form":
            return (jnp.diff(output) ** 2).sum(1)
        return cross_entropy(output, y) + (kind == "z-loss") * jax.nn.logsumexp(output, 1) ** 2

    J = np.random.default_rng(0).normal(size=(40, 1100)) / 4 + 0.1
    p = np.exp(J.sum(0)) / np.exp(J.sum(0)).sum()
    variance, mean, total = J**2 @ p - (J @ p) ** 2, J @ p, np.log(np.exp(J.sum(0)).sum())
    expected = {
        "softmax": variance,
        "z-loss": (1 + 2 * total) * variance + 2 * mean**2,
        "no closed form": 2 * (np.diff(J) ** 2).sum(1),
    }[kind]
    data = np.ones((16, 1)), np.zeros(16, int)
    objectives = (
        cj.Objective(lambda w, x: x * (w @ J), loss, np.ones(40), data, seed=seed)
        for seed in range(2 if kind == "no closed form" else 12)
    )
    quantity = camber.DiagGGN(1, per_sample=True)
    draws = np.concatenate([cj.collect(objective, quantity)["params"] for objective in objectives])
    assert draws.min() >= 0
    relatively_close(draws.mean(0), expected, 0.5)
    relatively_close(draws.mean(), expected.mean(), 0.08)
