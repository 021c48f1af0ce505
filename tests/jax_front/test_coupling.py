import jax
import jax.numpy as jnp
import numpy as np
import pytest

import camber
import camber.jax as cj
from camber import CamberError
from tests.jax_front.problems import close, cross_entropy, dense, flat, mlp, problem


def batch_norm(params, x):
    return mlp(params, (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5))


def dropout(params, x):
    return mlp(params, x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape))


def faint(params, x):
    return mlp(params, x + 1e-4 * x.mean(0))


def fixed_size(params, x):
    return mlp(params, x.reshape(10, 3))


def contrastive(output, _):
    return -jnp.diag(jax.nn.log_softmax(output @ output.T))


def divided(output, y):
    return cross_entropy(output, y) / len(y)


@pytest.mark.parametrize(
    ("apply", "loss", "zero_head", "cause"),
    [
        (batch_norm, cross_entropy, False, "other samples are replaced"),
        (batch_norm, cross_entropy, True, "other samples are replaced"),
        (faint, cross_entropy, False, "other samples are replaced"),
        (mlp, contrastive, False, "other samples are replaced"),
        (dropout, cross_entropy, False, "alone gives another value"),
        (dropout, cross_entropy, True, "alone gives another value"),
        (mlp, divided, False, "alone gives another value"),
        (fixed_size, cross_entropy, False, "cannot be run on a single sample"),
    ],
)
def test_per_sample_numbers_are_refused(apply, loss, zero_head, cause):
    params, x, y = problem()
    params["last"] *= not zero_head
    objective = cj.Objective(apply, loss, params, (x, y))
    for quantity in (camber.Variance(), camber.DiagGGN(1), camber.DiagHessian(per_sample=True)):
        with pytest.raises(CamberError, match=cause):
            cj.collect(objective, quantity)
    with pytest.raises(CamberError, match=cause):
        cj.EmpiricalFisher(objective)


def test_a_coupled_batch_is_exact_and_never_cut():
    params, x, y = problem()
    _, g, hessians, ggns = dense(batch_norm, cross_entropy, params, x, y)
    objective = cj.Objective(batch_norm, cross_entropy, params, (x, y), micro_batch=3)
    close(flat(cj.collect(objective, camber.Gradient())), g.mean(0))
    close(flat(cj.collect(objective, camber.DiagGGN())), np.diag(ggns.mean(0)))
    close(cj.Hessian(objective) @ jnp.ones(28), hessians.mean(0).sum(1))
    with pytest.raises(CamberError, match="cannot be cut"):
        cj.Hessian(cj.Objective(batch_norm, cross_entropy, params, (x, y), memory=1000))


def test_dropout_with_a_key_for_each_sample_is_independent():
    def apply(params, inputs):
        x, keys = inputs
        return mlp(params, x * jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (3,)))(keys))

    params, x, y = problem()
    inputs = x, jax.random.split(jax.random.key(0), 10)
    objective = cj.Objective(apply, cross_entropy, params, (inputs, y))
    expected = jax.jit(jax.jacobian(lambda p: cross_entropy(apply(p, inputs), y)))(params)
    close(cj.collect(objective, camber.SampleGradients())["last"], expected["last"])
