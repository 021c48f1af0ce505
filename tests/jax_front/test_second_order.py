import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import camber.jax as cj
from camber import CamberError
from tests.jax_front.problems import close, cross_entropy, mlp, problem


def mean_loss(params, x, y):
    return cross_entropy(mlp(params, x), y).mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_same_code_gives_what_optax_gives_under_jit():
    loss = mean_loss

    def user_code(library):
        @jax.jit
        def run(v, *point):
            hvp = library.hvp(loss, v, *point)
            return hvp, library.hessian_diag(loss, *point), library.fisher_diag(loss, *point)

        return run(jnp.arange(28.0), *problem())

    jax.tree.map(close, user_code(cj), user_code(optax.second_order))


def test_without_jit_the_arguments_need_not_be_arrays():
    def loss(params, power, name):
        return (params[name] ** power).sum() * params["scale"]

    point = {"w": np.array([1.0, 2.0]), "scale": 2.0, "empty": np.zeros(0)}, 3, "w"
    close(cj.hessian_diag(loss, *point), [0, 12, 24])
    tree = {"w": np.ones(2), "scale": 0.0, "empty": np.zeros(0)}
    close(ravel_pytree(cj.hvp(loss, tree, *point))[0], [15, 12, 24])
    with pytest.raises(CamberError, match=r"shape \(3,\)"):
        cj.hvp(loss, jnp.ones(4), *point)


def test_python_may_branch_on_the_parameters():
    close(cj.hvp(lambda w, *_: w**3 if w > 0 else w, jnp.ones(1), 2.0, None, None), 12)


def test_a_diagonal_of_100_000_entries_takes_little_memory():
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    params = {"first": {"w": shape(784, 128), "b": shape(128)}, "last": shape(128, 10)}
    lowered = jax.jit(cj.hessian_diag, static_argnums=0).lower(
        mean_loss, params, shape(32, 784), np.zeros(32, int)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 100e6


@pytest.mark.slow
def test_pytorch_is_not_imported():
    code = (
        "import sys, camber, camber.jax as cj, jax.numpy as jnp\n"
        "o = cj.Objective(lambda p, x: x @ p, lambda o, y: o**2, jnp.ones(2), jnp.eye(2))\n"
        "assert abs(camber.eigh(cj.Hessian(o)).values[0] - 1) < 1e-5\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
