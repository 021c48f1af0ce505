"""However a model uses its parameters, factored gradients equal JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import camber
import camber.jax as cj
from tests.jax_front.problems import close, flat


def convolutions(p, x):
    x = lax.conv_general_dilated(
        x.reshape(-1, 2, 3, 2), p["grouped"], (2, 1), [(1, 2), (0, 1)], None, (2, 1), None, 2
    )
    numbers = "NHWC", "WHOI", "NCWH"
    return lax.conv_general_dilated(
        jnp.tanh(x), p["transposed"], (1, 1), [(-1, 1), (1, 0)], (1, 2), None, numbers
    )


def tied(p, x):
    tokens = (jnp.abs(x[:, :4]) * 3).astype(int)
    hidden = p["table"][tokens] + jnp.take(p["clipped"], tokens, 1, mode="clip").transpose(1, 2, 0)
    return jnp.tanh(hidden + p["positions"][:4]) @ p["table"].T


def loops(p, x):
    @jax.checkpoint
    def layer(h, own):
        def step(state, row):
            state = jnp.tanh(state @ p["shared"] + row @ own["w"] + own["b"])
            return state, state

        return lax.scan(step, h[0], h, reverse=True)[1], None

    stack = {"w": p["w"].transpose(1, 0, 2), "b": p["b"]}
    return lax.scan(layer, x.reshape(-1, 4, 3).swapaxes(0, 1), stack)[0].swapaxes(0, 1)


def views(p, x):
    heads = jnp.einsum("nhab,bhoa->noh", x.reshape(-1, 2, 3, 2), p["heads"])
    hidden = jnp.tanh(heads.reshape(-1, 4)) * p["scale"]
    hidden = jnp.tanh(hidden @ p["packed"][0]) @ p["packed"][2].T
    return (p["wide"] @ (hidden @ lax.stop_gradient(p["wide"])).T).T + p["shift"]


@jax.custom_vjp
def doubling(x):
    return x


doubling.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))


def no_rules(p, x):
    x = doubling(x[:, :3] @ p["before"]) @ doubling(p["custom"])
    x = jnp.tanh(x @ (p["normalised"] / jnp.linalg.norm(p["normalised"])) + x @ p["normalised"])
    x = lax.cond(p["branch"][0, 0] < 9, lambda: x @ p["branch"], lambda: x)
    return x @ p["left"][:, :2] @ (p["a"] @ p["b"])


MODELS = {
    convolutions: {"grouped": (4, 1, 2, 2), "transposed": (2, 3, 1, 2)},
    tied: {"table": (5, 3), "clipped": (3, 2), "positions": (6, 3)},
    loops: {"shared": (3, 3), "w": (3, 2, 3), "b": (2, 3)},
    views: {
        "heads": (2, 2, 2, 3), "scale": (4,), "packed": (3, 4, 4), "wide": (4, 5), "shift": (),
        "unused": (2,),
    },
    no_rules: {
        "before": (3, 3), "custom": (3, 3), "normalised": (3, 3), "branch": (3, 3), "left": (3, 3),
        "a": (2, 2), "b": (2, 2),
    },
}  # fmt: skip


def loss(output, _):
    return jnp.cosh(output / 2).reshape(len(output), -1).sum(1)


def arguments(model):
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=shape) / 2 for name, shape in MODELS[model].items()}
    return params, rng.normal(size=(3, 12))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_quantities_under_jit_equal_the_dense_ones(model):
    @jax.jit
    def both(params, x):
        objective = cj.Objective(model, loss, params, x)
        quantities = camber.Variance(), camber.SampleGram(), camber.ClippedGradient(0.1)
        point, unravel = ravel_pytree(params)
        jacobian = jax.jacrev(lambda at: model(unravel(at), x).reshape(3, -1))(point)
        return cj.collect(objective, *quantities, camber.DiagGGN()), jacobian, model(params, x)

    (variance, gram, clipped, diagonal), J, output = jax.device_get(both(*arguments(model)))
    output = output.reshape(3, -1, 1)
    g = (np.sinh(output / 2) / 2 * J).sum(1)
    close(flat(variance), g.var(0))
    close(gram, g @ g.T)
    close(flat(clipped), np.mean(g * np.minimum(1, 0.1 / np.linalg.norm(g, axis=1))[:, None], 0))
    close(flat(diagonal), (np.cosh(output / 2) / 4 * J**2).sum(1).mean(0))


@pytest.mark.parametrize("model", MODELS)
def test_explain_tells_which_parameters_have_rules(model):
    found = []
    explain = jax.jit(lambda *given: found.append(cj.explain(cj.Objective(model, loss, *given))))
    explain(*arguments(model))
    slow = {name for name, path in found[0].items() if not path.fast}
    assert slow == (set(MODELS[model]) - {"before"} if model is no_rules else set())
    assert "backward passes" in repr(found[0])


@pytest.mark.slow
def test_a_scan_has_the_factors_of_the_layers_that_it_stacks():
    def scanned(p, x):
        return lax.scan(lambda h, own: (jnp.tanh(h @ own["w"] + own["b"]), None), x, p)[0]

    def unrolled(p, x):
        for k in range(2):
            x = jnp.tanh(x @ p["w"][k] + p["b"][k])
        return x

    rng = np.random.default_rng(0)
    params, x = {"w": rng.normal(size=(2, 3, 3)), "b": rng.normal(size=(2, 3))}, np.eye(3)[:, None]
    x = x + rng.normal(size=(3, 2, 3))

    @jax.jit
    def products(params, x):
        quantity = camber.EKFAC(None, bias="joint")
        each = [cj.collect(cj.Objective(f, loss, params, x), quantity) for f in (scanned, unrolled)]
        assert [len(K.parts) for K in each] == [1, 2]
        return [K @ jnp.eye(24) for K in each]

    close(*products(params, x))
