"""Models from Flax and Equinox, with state, and the optax transformation."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

import camber
import camber.jax as cj
from tests.jax_front.problems import close, cross_entropy, mlp, problem

PARAMS, X, Y = problem(4)


def in_float64(tree):
    def widened(x):
        return x.astype(float) if eqx.is_inexact_array(x) else x

    return jax.tree.map(widened, tree)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(4, (2,))(x[..., None]))
        stack = nn.scan(nn.remat(Block), {"params": 0}, split_rngs={"params": True}, length=2)
        return nn.Dense(3)(stack()(x, None)[0].mean(1))


def linen():
    shapes, rng = jax.eval_shape(Linen().init, jax.random.key(0), X), np.random.default_rng(0)
    variables = jax.tree.map(lambda x: rng.uniform(0.1, 0.6, x.shape), shapes)

    def apply(params, statistics, x):
        return Linen().apply({"params": params, "batch_stats": statistics}, x)

    return apply, variables["params"], variables["batch_stats"]


def in_nnx(training=False):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(3, rngs=rngs, dtype=float)
    layers = nnx.Linear(3, 3, rngs=rngs), norm, nnx.Dropout(0.3, rngs=rngs)
    network = nnx.Sequential(*layers, nnx.Linear(3, 3, rngs=rngs))
    network.train() if training else network.eval()
    graph, params, rest = nnx.split(network, nnx.Param, ...)

    def apply(params, rest, x):
        return nnx.merge(graph, params, rest)(x)

    return apply, *in_float64((params, rest))


def equinox():
    key = jax.random.key(0)
    layers = eqx.nn.Conv1d(1, 2, 2, key=key), eqx.nn.Lambda(jnp.ravel)
    model = eqx.nn.Sequential([*layers, eqx.nn.MLP(4, 3, 3, 1, jnp.tanh, key=key)])

    def apply(params, rest, x):
        return jax.vmap(eqx.combine(params, rest))(x[:, None])

    return apply, *eqx.partition(model, eqx.is_inexact_array)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [linen, in_nnx, equinox])
def test_every_layer_has_a_rule_and_every_bias_finds_its_weight(recipe):
    apply, params, state = recipe()
    objective = cj.Objective(apply, cross_entropy, params, (X, Y), state=state, seed=0)
    assert all(path.fast for path in cj.explain(objective).values())
    each = jax.jit(jax.jacrev(lambda p: cross_entropy(apply(p, state, X), Y)))(params)
    moments = cj.collect(objective, camber.SecondMoment(), as_tree=True)
    assert jax.tree.structure(moments) == jax.tree.structure(params)
    expected = [(np.asarray(g) ** 2).mean(0).ravel() for g in jax.tree.leaves(each)]
    close(np.concatenate(jax.tree.leaves(moments), None), np.concatenate(expected), 1e-6)
    kinds = []
    jax.eval_shape(lambda: kinds.extend(cj.collect(objective, camber.KFAC(bias="joint")).parts))
    assert all((block.bias is not None) == (block.kind == "kronecker") for block in kinds)


@pytest.mark.slow
def test_batch_statistics_and_dropout_in_training_mode_have_kronecker_factors():
    apply, params, state = in_nnx(training=True)
    objective = cj.Objective(apply, cross_entropy, params, (X, Y), state=state)
    blocks = {block.run.name: block for block in cj.collect(objective, camber.KFLR()).parts}
    p = np.asarray(jax.jit(lambda *given: jax.nn.softmax(apply(*given)))(params, state, X))
    close(blocks["layers.3.kernel.value"].factors[0], np.diag(p.mean(0)) - p.T @ p / 4, 1e-6)
    close(blocks["layers.0.kernel.value"].factors[1], X.T @ X / 4)
    with pytest.raises(camber.CamberError, match="do not affect each other"):
        jax.jit(lambda: cj.collect(objective, camber.Variance()))()


@pytest.mark.slow
def test_the_transformation_solves_with_the_average_of_the_factors():
    def factors(x):
        return cj.collect(cj.Objective(mlp, cross_entropy, PARAMS, (x, Y)), camber.KFLR())

    objective = cj.Objective(mlp, cross_entropy, PARAMS, (X, Y))
    optimizer = optax.chain(cj.kfac(objective, 0.1, curvature=camber.KFLR()), optax.sgd(2.0))
    state, update = optimizer.init(PARAMS), jax.jit(optimizer.update)
    for x in (X, X**2):
        updates, state = update(PARAMS, state, PARAMS, batch=(x, Y))
    K = jax.jit(factors)(X).moving_average(jax.jit(factors)(X**2), 0.5)
    dense = jax.jit(lambda K: K @ jnp.eye(28))(K) + 0.1 * np.eye(28)
    close(ravel_pytree(updates)[0], -2 * np.linalg.solve(dense, ravel_pytree(PARAMS)[0]))
    close(ravel_pytree(jax.jit(cj.precondition)(K, PARAMS, 0.1))[0], ravel_pytree(updates)[0] / -2)
    with pytest.raises(camber.CamberError, match="batch=batch"):
        optimizer.update(PARAMS, state, PARAMS)
