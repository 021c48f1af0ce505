import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import camber
import camber.jax as cj
from tests.jax_front.problems import (
    batches,
    close,
    cross_entropy,
    dense,
    dense_mlp,
    flat,
    mlp,
    problem,
)


def diagonals(matrices):
    return np.diagonal(matrices, axis1=-2, axis2=-1)


@pytest.mark.slow
@pytest.mark.parametrize(("reduction", "reduce"), [("mean", np.mean), ("sum", np.sum)])
def test_every_quantity_matches_the_dense_one_on_uneven_batches(reduction, reduce):
    params, x, y = problem()
    losses, g, hessians, ggns = dense_mlp()
    objective = cj.Objective(mlp, cross_entropy, params, batches(x, y, 4), reduction=reduction)
    factors = np.minimum(1, 2 / np.linalg.norm(g, axis=1, keepdims=True))
    assert factors.min() < 1 == factors.max()
    expected = {
        camber.Loss(): reduce(losses),
        camber.SampleLosses(): losses,
        camber.Gradient(): reduce(g, 0),
        camber.SampleGradients(): g,
        camber.SampleGradients([9, 0, 5, 9]): g[[9, 0, 5, 9]],
        camber.SampleSquaredNorms(): np.add.reduceat(g**2, [0, 4, 16], axis=1),
        camber.SampleGram(): g @ g.T,
        camber.ClippedGradient(2.0): reduce(factors * g, 0),
        camber.SecondMoment(): np.mean(g**2, 0),
        camber.Variance(): g.var(0),
        camber.DiagGGN(): reduce(diagonals(ggns), 0),
        camber.DiagGGN(per_sample=True): diagonals(ggns),
        camber.DiagHessian(): reduce(diagonals(hessians), 0),
        camber.DiagHessian(per_sample=True): diagonals(hessians),
    }
    for result, value in zip(cj.collect(objective, *expected), expected.values(), strict=True):
        if isinstance(result, dict):
            assert list(result) == ["first.b", "first.w", "last"]
            result = flat(result, len(value) if value.ndim == 2 else None)
        close(result, value)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.permutations(range(10)), st.permutations([4, 4, 2, 0]), st.sampled_from([None, 2]))
def test_order_and_batching_do_not_matter(order, sizes, micro_batch):
    params, x, y = problem()
    data = [(x[rows], y[rows]) for rows in np.split(np.array(order), np.cumsum(sizes)[:-1])]
    cut = cj.Objective(mlp, cross_entropy, params, data, micro_batch=micro_batch)
    whole = cj.Objective(mlp, cross_entropy, params, (x, y))
    for quantity in (camber.Gradient(), camber.Variance()):
        close(flat(cj.collect(cut, quantity)), flat(cj.collect(whole, quantity)))


def test_a_small_memory_gives_the_same_gram_matrix():
    params, x, y = problem()
    small = cj.Objective(mlp, cross_entropy, params, (x, y), memory=1500)
    g = dense_mlp()[1]
    close(cj.collect(small, camber.SampleGram()), g @ g.T)


def wavy(output, target):
    return jnp.sin(output.sum(-1) + target) + (output**2).sum(-1) / 4


@pytest.mark.slow
def test_monte_carlo_samples_are_unbiased_for_an_indefinite_loss():
    params, x, y = problem(4)
    exact = diagonals(dense(mlp, wavy, params, x, y)[3]).mean(0)
    objective = cj.Objective(mlp, wavy, params, (x, y), seed=0)
    close(flat(cj.collect(objective, camber.DiagGGN(4000))), exact, 0.05)


@pytest.mark.slow
def test_each_objective_draws_afresh_unless_it_has_a_seed():
    def objective(**seed):
        x = np.random.default_rng(0).normal(size=(16, 5))
        return cj.Objective(scale, cross_entropy, np.ones(5), (x, np.zeros(16, int)), **seed)

    def draw(objective):
        return tuple(flat(cj.collect(objective, camber.DiagGGN(1))))

    first = objective()
    assert draw(first) == draw(first) != draw(objective())
    assert draw(objective(seed=3)) == draw(objective(seed=jax.random.key(3)))
    assert draw(objective(seed=3)) == draw(objective(seed=3)) != draw(objective(seed=4))


def scale(params, x):
    return x * params


def test_the_diagonal_with_thousands_of_outputs():
    x = np.random.default_rng(0).normal(size=(2, 2000))
    objective = cj.Objective(scale, lambda o, _: (o**4).sum(1), np.ones(2000), x)
    exact, sampled = cj.collect(objective, camber.DiagGGN(), camber.DiagGGN(1))
    close(exact["params"], 12 * (x**4).mean(0))
    close(sampled["params"], 12 * (x**4).mean(0))  # random signs are exact on a diagonal matrix


def total(output, _):
    return output.sum(1)


def test_the_float32_variance_is_accurate_under_a_large_mean():
    x = (1e4 + np.random.default_rng(0).normal(size=(500, 20))).astype(np.float32)
    objective = cj.Objective(scale, total, np.ones(20, np.float32), np.split(x, 50))
    variance = cj.collect(objective, camber.Variance())["params"]
    assert variance.dtype == np.float32
    close(variance, x.astype(np.float64).var(0), 1e-5)


@pytest.mark.slow
def test_bfloat16_is_summed_in_float32():
    x = jnp.asarray(np.random.default_rng(0).uniform(1, 2, (4000, 3)), jnp.bfloat16)
    objective = cj.Objective(scale, total, jnp.ones(3, jnp.bfloat16), np.split(np.array(x), 1000))
    gradient, moment = cj.collect(objective, camber.Gradient(), camber.SecondMoment())
    assert gradient["params"].dtype == np.float32
    close(gradient["params"], np.asarray(x, np.float64).mean(0), 2e-3)
    close(moment["params"], (np.asarray(x, np.float64) ** 2).mean(0), 1e-5)


@pytest.mark.slow
def test_the_penalty_enters_once_and_only_where_it_belongs():
    params, x, y = problem()
    arguments = mlp, cross_entropy, params, batches(x, y, 4)
    plain = cj.Objective(*arguments)
    penalised = cj.Objective(*arguments, penalty=lambda p: (p["last"] ** 2).sum())
    quantities = camber.Loss(), camber.Gradient(), camber.DiagHessian(), camber.DiagGGN()
    loss, gradient, hessian, ggn = jax.tree.map(
        jnp.subtract, cj.collect(penalised, *quantities), cj.collect(plain, *quantities)
    )
    close(loss, (params["last"] ** 2).sum())
    close(gradient["last"], 2 * params["last"])
    close(flat(hessian), np.repeat([0, 2], [16, 12]))
    assert not flat(ggn).any()
    close((cj.Hessian(penalised) - cj.Hessian(plain)) @ jnp.ones(28), np.repeat([0, 2], [16, 12]))


@pytest.mark.parametrize(
    ("quantity", "message"),
    [
        (camber.KFRA(), "^KFRA is"),
        (camber.Gradient, "Pass an instance"),
        (camber.SampleGradients([10]), "has 10 samples"),
    ],
)
def test_refusals(quantity, message):
    params, x, y = problem()
    with pytest.raises(camber.CamberError, match=message):
        cj.collect(cj.Objective(mlp, cross_entropy, params, (x, y)), quantity)
