"""Batches are split only where that changes nothing, and per-sample results are never guessed."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import camber
import camber.jax as cj
from camber import CamberError
from tests.jax_front.problems import close, cross_entropy, dense, flat, mlp, problem

X = np.random.default_rng(0).normal(size=(6, 3))
Y = np.arange(6) % 3


def square(output, _):
    return (output**2).sum(1)


def normalised(x):
    return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)


def batch_norm(params, x):
    return mlp(params, normalised(x))


@jax.custom_vjp
def centred_backward(x):
    return x


centred_backward.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0),))


def can_be_split(apply, loss=square, params=1.0, data=(X, Y)):
    """Whether a batch that is too large for `memory` is accepted."""
    objective = cj.Objective(apply, loss, params, data, memory=1)
    try:
        losses = cj.collect(objective, camber.SampleLosses())
    except CamberError as error:
        if "cannot be split" not in str(error):
            raise
        return False
    close(losses, jax.jit(lambda p: loss(apply(p, data[0]), data[1]))(params), 1e-6)
    return True


INSEPARABLE = {
    "faint": lambda h: h + 1e-30 * h.mean(0),
    "without a gradient": lambda h: h - jax.lax.stop_gradient(h.max()),
    "in the backward pass": centred_backward,
    "a reshape": lambda h: h.T.reshape(h.shape),
    "a neighbour": lambda h: jnp.roll(h, 1, 0),
    "by number": lambda h: h[jnp.arange(len(h))[::-1], jnp.zeros(len(h), int), None],
    "a capacity": lambda h: h * (jnp.cumsum(h > 0, 0) < 100),
    "one key": lambda h: h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape),
    "the batch size": lambda h: h / len(h),
    "the batch size, summed": lambda h: h / jnp.ones(len(h)).sum(),
    "a branch on the batch size": lambda h: h if len(h) > 4 else jnp.tanh(h),
    "a fixed size": lambda h: h.reshape(6, 3),
    "as many steps as samples": lambda h: repeated(jnp.tanh, h, len(h)),
}


def repeated(function, h, steps):
    return jax.lax.scan(lambda h, _: (function(h), None), h, None, steps)[0]


RENUMBERED = {  # For one sample, `squeeze()` makes axis 1 another axis of the same length.
    "a mean": lambda h: h.squeeze().mean(1),
    "a softmax": lambda h: jax.nn.softmax(h.squeeze(), 1),
    "a running sum": lambda h: h.squeeze().cumsum(1),
    "a flip": lambda h: jnp.flip(h.squeeze(), 1),
    "a sort": lambda h: h.squeeze().sort(1),
    "a contraction": lambda h: jnp.tensordot(h.squeeze(), X[0], (1, 0)),
    "a broadcast": lambda h: h.sum(2).squeeze()[:, None] * X[:3],
    "in a loop": lambda h: repeated(lambda h: h.squeeze().cumsum(1).reshape(h.shape), h, 2),
}


@pytest.mark.parametrize("layer", RENUMBERED.values(), ids=RENUMBERED)
def test_a_squeeze_that_renumbers_the_axes_of_one_sample_is_seen(layer):
    assert not can_be_split(lambda w, x: layer(w * x[:, None] * X[:3]).reshape(len(x), -1))


def scaling(backward):
    """w · x, with `backward(w, x, g)` as its derivative."""
    function = jax.custom_vjp(jnp.multiply)
    function.defvjp(lambda w, x: (w * x, (w, x)), lambda saved, g: backward(*saved, g))
    return function


def test_a_custom_derivative_is_split_only_if_a_weight_gets_a_plain_sum():
    assert can_be_split(scaling(lambda w, x, g: (2 * (x * g).sum() / 2, w * g)))
    assert can_be_split(scaling(lambda w, x, g: (jnp.tensordot(x, g, 2), w * g)))
    assert not can_be_split(scaling(lambda w, x, g: (((x - x.mean(0)) * g).sum(), w * g)))
    assert not can_be_split(scaling(lambda w, x, g: ((x * g).mean(0).sum(), w * g)))
    assert not can_be_split(scaling(lambda w, x, g: ((x * g).sum(), w * g / len(g))))


def test_a_squeeze_that_changes_nothing_is_split():
    def apply(w, x):
        return jax.nn.softmax((w * x[:, None]).squeeze(), -1) @ X[:3, :1]

    assert can_be_split(apply, lambda output, y: (output.squeeze() - y) ** 2)


@pytest.mark.parametrize("layer", INSEPARABLE.values(), ids=INSEPARABLE)
def test_what_may_couple_is_never_split(layer):
    assert not can_be_split(lambda w, x: layer(w * x))


class Layers(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(3, 2)(tokens)
        h = nn.remat(nn.MultiHeadDotProductAttention)(1)(
            nn.LayerNorm()(h), mask=nn.make_causal_mask(tokens)
        )
        h = nn.max_pool(nn.relu(nn.Conv(2, (2,))(h)), (2,))
        h = nn.RNN(nn.SimpleCell(2, param_dtype=h.dtype))(h)
        return nn.Dense(3)(h.reshape(-1, 2)).reshape(len(h), -1)


@pytest.mark.slow
def test_ordinary_layers_are_split():
    def loss(output, y):
        return -jax.nn.log_softmax(output)[jnp.arange(len(y)), y]

    tokens, rng = np.arange(12).reshape(6, 2) % 3, np.random.default_rng(0)
    shapes = jax.eval_shape(Layers().init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)
    assert can_be_split(Layers().apply, loss, params, (tokens, Y))


def masked_logit(w, x):
    return (w * x + 1e-5 * normalised(x)).at[:, 2].set(-1e9)


@pytest.mark.parametrize(
    ("apply", "loss", "w"),
    [
        (masked_logit, lambda o, y: cross_entropy(o, y % 2), 1.0),
        (lambda w, x: x + w * normalised(x), square, 0.0),
        (jnp.multiply, lambda o, _: (o @ o.T).sum(1), 1.0),
    ],
)
def test_per_sample_numbers_of_coupled_samples_are_refused(apply, loss, w):
    objective = cj.Objective(apply, loss, w, (X, Y))
    for quantity in (camber.Variance(), camber.DiagGGN(1), camber.DiagHessian(per_sample=True)):
        with pytest.raises(CamberError, match="other samples are replaced"):
            cj.collect(objective, quantity)
    with pytest.raises(CamberError, match="other samples are replaced"):
        cj.EmpiricalFisher(objective)


def test_a_coupling_in_a_later_batch_only():
    def apply(w, x):
        return w * x / jnp.maximum(1, x.max())

    data = [(X / 10, Y), (X, Y)]
    objective = cj.Objective(apply, square, 1.0, data, micro_batch=2)
    expected = ((X / 10) ** 2).sum() + ((X / X.max()) ** 2).sum()
    close(cj.collect(objective, camber.Gradient())["params"], 2 * expected / 12)
    with pytest.raises(CamberError, match="in batch 1"):
        cj.collect(objective, camber.SampleGradients())


@pytest.mark.slow
def test_independent_samples_without_a_proof_get_exact_results():
    def apply(w, x):
        return w * x * jnp.arange(len(x))[:, None] / len(x)

    objective = cj.Objective(apply, square, 1.0, (X, Y), micro_batch=3, seed=0)
    expected = 2 * (X**2).sum(1) * (np.arange(6) / 6) ** 2
    for quantity in (camber.SampleGradients(), camber.DiagGGN(per_sample=True)):
        close(cj.collect(objective, quantity)["params"], expected)
    close(cj.collect(objective, camber.DiagGGN())["params"], expected.mean())
    close(cj.collect(objective, camber.DiagGGN(2000))["params"], expected.mean(), 0.1)


@pytest.mark.slow
def test_a_coupled_batch_is_exact():
    params, x, y = problem(6)
    _, g, hessians, ggns = dense(batch_norm, cross_entropy, params, x, y)
    objective = cj.Objective(batch_norm, cross_entropy, params, (x, y), micro_batch=3)
    close(flat(cj.collect(objective, camber.Gradient())), g.mean(0))
    close(flat(cj.collect(objective, camber.DiagGGN())), np.diag(ggns.mean(0)))
    close(cj.Hessian(objective) @ jnp.ones(28), hessians.mean(0).sum(1))


def test_a_loss_with_a_custom_derivative_is_split():
    assert can_be_split(jnp.multiply, lambda o, _: jax.nn.softplus(o).sum(1))


def test_dropout_with_a_key_for_each_sample_is_split():
    def apply(w, inputs):
        x, keys = inputs
        return w * x * jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (3,)))(keys)

    assert can_be_split(apply, data=((X, jax.random.split(jax.random.key(0), 6)), Y))


@pytest.mark.parametrize(
    "change", [lambda g: jnp.clip(g, -0.1, 0.1), lambda g: g / jnp.linalg.norm(g), jnp.nan_to_num]
)
def test_a_backward_rule_must_be_linear(change):
    layer = scaling(lambda w, x, g: ((x * g).sum(), change(w * g)))
    objective = cj.Objective(
        lambda w, x: repeated(lambda h: layer(1.0, h), w * x, 1), square, 2.0, (X, Y)
    )
    if change is jnp.nan_to_num:
        close(cj.GGN(objective) @ np.ones(1), [2 * (X**2).sum(1).mean()])
        return
    with pytest.raises(CamberError, match="not linear"):
        cj.GGN(objective) @ np.ones(1)
