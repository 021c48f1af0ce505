import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import camber
import camber.jax as cj
from tests.jax_front.problems import batches, close, cross_entropy, dense, flat, mlp, problem


@pytest.fixture
def case():
    params, x, y = problem()
    _, g, hessians, ggns = dense(mlp, cross_entropy, params, x, y)
    matrices = {
        cj.Hessian: hessians.mean(0),
        cj.GGN: ggns.mean(0),
        cj.EmpiricalFisher: g.T @ g / len(g),
    }
    return params, cj.Objective(mlp, cross_entropy, params, batches(x, y, 4)), matrices


def test_each_operator_is_its_dense_matrix(case):
    _, objective, matrices = case
    for kind, matrix in matrices.items():
        close(kind(objective).to_dense(), matrix)
    parts = [part @ jnp.ones(28) for part in cj.Hessian(objective)._minibatches()]
    close(np.mean(parts, 0), matrices[cj.Hessian].sum(1))


def test_the_answer_has_the_form_of_the_question(case):
    params, objective, matrices = case
    hessian, (vector, unravel) = cj.Hessian(objective), ravel_pytree(params)
    expected = matrices[cj.Hessian] @ vector
    close(hessian @ vector, expected)
    close(jax.jit(lambda v: hessian @ v)(vector), expected)
    jax.tree.map(close, hessian @ params, unravel(expected))
    first = params["first"]
    named = {"last": params["last"], "first.w": first["w"], "first.b": first["b"]}
    close(flat(hessian @ named), expected)
    close(hessian.block("first.*", "last").to_dense(), matrices[cj.Hessian][:16, 16:])
    with pytest.raises(camber.CamberError, match="has shapes"):
        hessian @ {**params, "last": params["last"].T}
    with pytest.raises(camber.CamberError, match="vector holds NaN"):
        hessian @ (vector * np.nan)


def test_the_algorithms_run_unchanged_and_return_jax_arrays(case):
    _, objective, matrices = case
    ggn, matrix, b = cj.GGN(objective), matrices[cj.GGN], jnp.ones(28)
    top, solution = camber.eigh(ggn, 2, tol=1e-8), camber.solve(ggn, b, damping=1, tol=1e-9)
    trace, diagonal, density = camber.trace(ggn), camber.diagonal(ggn), camber.density(ggn, 2, 8)
    for array in (top.values, top.vectors, solution.x, trace.value, diagonal.value, density.nodes):
        assert isinstance(array, jax.Array)
    close(top.values, np.linalg.eigvalsh(matrix)[:-3:-1], 1e-7)
    close(solution.x, np.linalg.solve(matrix + np.eye(28), b), 1e-7)
    close(trace.value, np.trace(matrix), 0.02)
    close(diagonal.value, np.diag(matrix), 0.1)
    close(density.nodes.max(), top.values[0], 1e-3)


def test_new_parameters_and_data_compile_nothing():
    traces = []

    def apply(params, x):
        traces.append(None)
        return mlp(params, x)

    def step(seed, columns):
        params, x, y = problem(seed=seed)
        cj.Hessian(cj.Objective(apply, cross_entropy, params, (x, y))) @ jnp.ones((28, columns))
        return len(traces)

    assert step(0, 9) == step(1, 19) == step(2, 3)


def test_a_custom_vjp_works():
    @jax.custom_vjp
    def cube(x):
        return x**3

    cube.defvjp(lambda x: (cube(x), x), lambda x, cotangent: (3 * x**2 * cotangent,))
    objective = cj.Objective(lambda p, x: cube(p * x), lambda o, _: o**2, 1.0, jnp.ones(2))
    for kind, value in ((cj.Hessian, 30), (cj.GGN, 18), (cj.EmpiricalFisher, 36)):
        close(kind(objective) @ jnp.ones(1), [value])


def test_a_log_softmax_inside_apply_is_pointed_out():
    params, x, y = problem()
    objective = cj.Objective(
        lambda p, x: jax.nn.log_softmax(mlp(p, x)), lambda o, y: -o[:, 0], params, (x, y)
    )
    with pytest.warns(camber.CamberWarning, match="move the log-softmax"):
        cj.GGN(objective)


def test_float32_keeps_its_precision():
    def apply(params, x):
        seen.add(jax.config.jax_default_matmul_precision)
        return jnp.tanh(x @ params["first"]) @ params["second"]

    def results(dtype):
        first, second, x = (jnp.asarray(array, dtype) for array in arrays)
        params, y = {"first": first, "second": second}, jnp.arange(64)
        objective = cj.Objective(apply, cross_entropy, params, (x, y))
        product = cj.Hessian(objective) @ params
        return product["first"], cj.collect(objective, camber.Variance())["first"]

    seen, arrays = set(), np.random.default_rng(0).normal(size=(3, 64, 64)) / 4
    with jax.default_matmul_precision("tensorfloat32"):
        for actual, expected in zip(results(jnp.float32), results(jnp.float64), strict=True):
            assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)
    assert seen == {"highest"}
