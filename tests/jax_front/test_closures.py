"""An objective uses the values that its functions read when it is built."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import camber
import camber.jax as cj
from camber import CamberError
from tests.jax_front.problems import close, flat

X = np.array([1.0, 2.0, 3.0])
MEAN_SQUARE = np.mean(X**2)


def half_square(output, _):
    return output**2 / 2


def curvature(objective):
    return (cj.Hessian(objective) @ np.ones(1))[0]


@pytest.mark.parametrize(
    "kind", [float, int, np.float64, jnp.asarray, lambda value: np.full(1, value, float)]
)
def test_a_new_objective_reads_new_values_and_compiles_nothing(kind, compilations):
    config = SimpleNamespace()

    def apply(w, x):
        return config.scale * w * x

    def penalty(w):
        return jnp.sum(config.scale * w**2)

    counts = []
    for scale in (1, 2, 0, 5):
        config.scale = kind(scale)
        objective = cj.Objective(apply, half_square, 1.0 + scale, X + 0, penalty=penalty)
        close(curvature(objective), scale**2 * MEAN_SQUARE + 2 * scale)
        counts.append(len(compilations))
    assert counts[0] == counts[-1]


def test_a_new_function_with_the_same_trace_compiles_nothing(compilations):
    def step(shift, columns):
        apply = jax.jit(lambda w, x: jax.nn.relu(w * x + shift))
        return cj.Hessian(cj.Objective(apply, half_square, 1.0, X)) @ np.ones((1, columns))

    close(step(np.zeros(1), 9)[0, 0], MEAN_SQUARE)
    before = len(compilations)
    close(step(np.full(1, -1.5), 9)[0, 0], 13 / 3)
    assert len(compilations) == before


def test_an_objective_stays_one_matrix():
    scale = np.full(1, 2.0)
    objective = cj.Objective(lambda w, x: scale * w * x, half_square, 1.0, X, micro_batch=2)
    scale[:] = 7
    close(curvature(objective), 4 * MEAN_SQUARE)
    close(cj.collect(objective, camber.SampleGradients())["params"], 4 * X**2)


def test_values_in_loops_and_changed_branches_are_read_again():
    config = SimpleNamespace()

    def apply(w, x):
        h, _ = jax.lax.scan(lambda h, _: (config.scale * h, None), w * x, length=2)
        return 3 * h if config.triple else h

    for config.scale, config.triple, factor in ((2.0, False, 4), (3.0, False, 9), (3.0, True, 27)):
        close(curvature(cj.Objective(apply, half_square, 1.0, X)), factor**2 * MEAN_SQUARE)


def test_values_that_only_a_derivative_rule_reads_are_read_again():
    config = SimpleNamespace()
    backward, forward = jax.custom_vjp(lambda x: x), jax.custom_jvp(lambda x: x)
    backward.defvjp(lambda x: (x, None), lambda _, cotangent: (config.scale * cotangent,))
    forward.defjvp(lambda primals, tangents: (primals[0], config.scale * tangents[0]))
    for function in (forward, backward):
        for config.scale in (2.0, -3.0):
            objective = cj.Objective(lambda w, x, f=function: f(w * x), half_square, 1.0, X)
            close(cj.collect(objective, camber.Gradient())["params"], config.scale * MEAN_SQUARE)
    config.scale = 4.0
    with pytest.raises(CamberError, match="has changed since"):
        curvature(objective)


def test_donation_does_not_reach_the_objective():
    w, x, scale = jnp.ones(()), jnp.array(X), jnp.full(1, 2.0)
    objective = cj.Objective(lambda w, x: scale * w * x, half_square, w, x)
    for array in (w, x, scale):
        array.delete()
    close(curvature(objective), 4 * MEAN_SQUARE)


@pytest.mark.parametrize("apply", [lambda w, x: x, lambda w, x: jax.lax.stop_gradient(w) * x])
def test_a_loss_that_uses_no_parameter_is_refused(apply):
    objective = cj.Objective(apply, half_square, 1.0, X)
    close(cj.collect(objective, camber.Loss()), MEAN_SQUARE / 2)
    for use in (cj.Hessian, cj.GGN, lambda objective: cj.collect(objective, camber.Gradient())):
        with pytest.raises(CamberError, match="none of the parameters"):
            use(objective)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_an_nnx_model_with_dropout_and_batch_norm(mode):
    network = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)), nnx.Dropout(0.3, rngs=nnx.Rngs(1)))
    getattr(network, mode)()
    graph, weights, rest = nnx.split(network, nnx.Param, ...)

    def apply(weights, x):
        return nnx.merge(graph, weights, rest, copy=True)(x[:, None])[:, 0]

    x = np.arange(8, dtype=np.float32)
    gradient = cj.collect(cj.Objective(apply, half_square, weights, x), camber.Gradient())
    expected = jax.jit(jax.grad(lambda w: half_square(apply(w, x), None).mean()))(weights)
    close(flat(gradient), np.concatenate(jax.tree.leaves(expected)), 1e-5)
    assert not network.layers[0].mean[...].any()
