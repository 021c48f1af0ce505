import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import camber
import camber.jax as cj
from tests.jax_front.problems import batches, close, cross_entropy, dense_mlp, flat, mlp, problem


@pytest.fixture
def case():
    params, x, y = problem()
    _, g, hessians, ggns = dense_mlp()
    matrices = {
        cj.Hessian: hessians.mean(0),
        cj.GGN: ggns.mean(0),
        cj.EmpiricalFisher: g.T @ g / len(g),
    }
    return params, cj.Objective(mlp, cross_entropy, params, batches(x, y, 5)), matrices


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_any_number_of_vectors(case):
    _, objective, matrices = case
    for count in (9, 19):
        close(cj.Hessian(objective) @ np.eye(28, count), matrices[cj.Hessian][:, :count])


def test_a_custom_vjp_works():
    @jax.custom_vjp
    def cube(x):
        return x**3

    cube.defvjp(lambda x: (cube(x), x), lambda x, cotangent: (3 * x**2 * cotangent,))
    objective = cj.Objective(lambda p, x: cube(p * x), lambda o, _: o**2, 1.0, jnp.ones(2))
    for kind, value in ((cj.Hessian, 30), (cj.GGN, 18), (cj.EmpiricalFisher, 36)):
        close(kind(objective) @ jnp.ones(1), [value])
    close(cj.hvp(lambda p, x, _: cube(p * x) ** 2, jnp.ones(1), 1.0, 1.0, None), 30)


def test_the_output_may_hold_integers():
    objective = cj.Objective(
        lambda w, x: (w * x, (w * x).argmax(1)),
        lambda o, _: o[0][:, 0] ** 2 * o[1],
        1.0,
        np.eye(2) + 1,
    )
    close(cj.GGN(objective) @ np.ones(1), [1])


def test_a_log_softmax_inside_apply_is_pointed_out():
    params, x, y = problem()
    objective = cj.Objective(
        lambda p, x: jax.nn.log_softmax(mlp(p, x)), lambda o, y: -o[:, 0], params, (x, y)
    )
    with pytest.warns(camber.CamberWarning, match="move the log-softmax"):
        cj.GGN(objective)


@pytest.mark.slow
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
