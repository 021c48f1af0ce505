"""Square roots, Monte-Carlo samples and Jacobians, against dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import camber
import camber.jax as cj
from tests.jax_front.problems import batches, close, cross_entropy, dense_mlp, flat, mlp, problem

PARAMS, X, Y = problem()


@pytest.mark.slow
def test_the_square_root_squares_to_the_ggn_and_the_sampled_ggn_has_its_draws():
    objective = cj.Objective(mlp, cross_entropy, PARAMS, batches(X, Y, 5), seed=0)
    ggn = dense_mlp()[3].mean(0)
    exact, sampled = cj.collect(objective, camber.SqrtGGN(), camber.SqrtGGN(500))
    assert exact["last"].shape == (3, 10, 4, 3)
    exact, sampled = flat(exact, 30), flat(sampled, 5000)
    close(exact.T @ exact, ggn)
    close(sampled.T @ sampled, ggn, 0.05)
    close(cj.GGN(objective, samples=500) @ np.ones(28), sampled.T @ sampled.sum(1))


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "quantity"), [(1030, camber.KFLR()), (70, camber.KFAC(2000))])
def test_the_output_factor_of_many_classes(classes, quantity):
    w = np.random.default_rng(0).normal(size=(1, classes))
    data = np.ones((1, 1)), np.zeros(1, int)
    objective = cj.Objective(lambda w, x: x @ w, cross_entropy, w, data, seed=0)
    p = np.exp(w[0]) / np.exp(w).sum()
    output = cj.collect(objective, quantity).factors[0]
    close(output, np.diag(p) - np.outer(p, p), 1e-10 if classes > 1000 else 0.1)


def test_a_loss_that_is_not_convex_has_no_factors():
    objective = cj.Objective(jnp.multiply, lambda o, _: -(o**2).sum(1), np.ones(3), X)
    with pytest.raises(camber.CamberError, match="not convex"):
        cj.collect(objective, camber.KFAC())


@pytest.mark.slow
def test_the_jacobian_and_the_tangent_kernel():
    def apply(params, x):
        return {"logits": mlp(params, x), "twice": 2 * mlp(params, x)[:, 0]}

    def loss(output, y):
        return cross_entropy(output["logits"], y)

    point, unravel = ravel_pytree(PARAMS)
    rows = jax.jit(jax.jacobian(lambda at: jnp.column_stack([*apply(unravel(at), X).values()])))
    J = np.asarray(rows(point)).reshape(40, 28)
    objective = cj.Objective(apply, loss, PARAMS, batches(X, Y, 5), memory=500)
    jacobian = cj.Jacobian(objective)
    close(jacobian @ PARAMS, J @ point)
    close(jacobian.T @ np.arange(40.0), np.arange(40) @ J)
    close(camber.ntk(objective, None, "full"), J @ J.T)
    other = cj.Objective(apply, loss, PARAMS, (X[5:], Y[5:]))
    close(camber.ntk(objective, other, "trace"), J.reshape(10, -1) @ J.reshape(10, -1)[5:].T)


def test_an_output_without_the_samples_first_has_no_jacobian():
    objective = cj.Objective(lambda w, x: (w * x).T, lambda o, _: o.sum(0), np.ones(3), X)
    with pytest.raises(camber.CamberError, match="samples on axis 0"):
        cj.Jacobian(objective)


def test_draws_under_jit_need_a_seed():
    def factors(params):
        return cj.collect(cj.Objective(mlp, cross_entropy, params, (X, Y)), camber.KFAC())

    with pytest.raises(camber.CamberError, match="need a `seed`"):
        jax.jit(factors)(PARAMS)
