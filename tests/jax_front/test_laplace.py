"""`Laplace` and `ntk` on JAX objectives, against dense formulas and against PyTorch."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

import camber
import camber.jax as cj
from tests.jax_front import twins as networks
from tests.jax_front.problems import batches, close, cross_entropy, dense_mlp, mlp, problem
from tests.jax_front.twins import twins

PARAMS, X, Y = problem()
TARGETS = np.random.default_rng(1).uniform(size=(10, 3))


@cache
def jacobian():
    """(N, C, P)."""
    return np.concatenate(
        [np.reshape(x, (10, 3, -1)) for x in jax.tree.leaves(jax.jacobian(mlp)(PARAMS, X))], 2
    )


def objective(loss=cross_entropy, targets=Y, apply=mlp, **options):
    return cj.Objective(apply, loss, PARAMS, batches(X, targets, 5), **options)


def evidence(loss, H, prior):
    squares = sum((x**2).sum() for x in jax.tree.leaves(PARAMS))
    return -loss - (np.linalg.slogdet(H / prior + np.eye(28))[1] + prior * squares) / 2


@pytest.mark.slow
@pytest.mark.parametrize("curvature", ["full", 3, camber.DiagGGN(), camber.KFLR(bias="joint")])
def test_the_posterior_is_that_of_the_dense_matrix(curvature):
    train, H, J = objective(), dense_mlp()[3].sum(0), jacobian()
    if curvature == 3:
        values, vectors = np.linalg.eigh(H)
        H = vectors[:, -3:] * values[-3:] @ vectors[:, -3:].T
    elif isinstance(curvature, camber.DiagGGN):
        H = np.diag(H.diagonal())
    elif curvature != "full":
        H = 10 * np.asarray(cj.collect(train, curvature).to_dense())
    posterior = camber.Laplace(train, curvature, prior_precision=0.7)
    covariance = J @ np.linalg.solve(H + 0.7 * np.eye(28), J.mT)
    close(posterior.log_evidence(), evidence(dense_mlp()[0].sum(), H, 0.7), 1e-6)
    close(posterior.predict(X, covariance=True).covariance, covariance, 1e-6)
    prediction = posterior.predict(X)
    close(prediction.mean, mlp(PARAMS, X))
    close(prediction.variance, covariance.diagonal(axis1=1, axis2=2), 1e-6)


@pytest.mark.slow
def test_draws_chosen_outputs_gradients_and_files(tmp_path):
    posterior = camber.Laplace(objective(seed=0, reduction="sum"), "full")
    exact, H = posterior.predict(X, covariance=True), dense_mlp()[3].sum(0)
    close(posterior.predict(X, outputs=[2, 0]).variance, exact.variance[:, ::-2])
    close(posterior.predict(X, outputs=1).mean, exact.mean[:, 1])
    close(posterior.predict(X, True, draws=400).covariance, exact.covariance, 0.25)
    assert posterior.sample(2)["first.w"].shape == (2, 3, 4)
    slope = (evidence(0, H, 1 + 1e-6) - evidence(0, H, 1 - 1e-6)) / 2e-6
    close(jax.grad(posterior.log_evidence)(1.0), slope, 1e-6)
    with pytest.raises(camber.CamberError, match="no value"):
        jax.jit(posterior.log_evidence)(1.0)
    camber.save(tmp_path / "posterior", posterior)
    loaded = camber.load(tmp_path / "posterior")
    with pytest.raises(camber.CamberError, match="attached to an objective"):
        loaded.attach(mlp)
    with pytest.raises(camber.CamberError, match="differs from the one"):
        loaded.attach(cj.Objective(mlp, None, problem(seed=1)[0], X))
    close(loaded.attach(cj.Objective(mlp, None, PARAMS, X)).predict(X).variance, exact.variance)


def by_hand(f, y):
    return (jnp.maximum(f, 0) - f * y + jnp.log1p(jnp.exp(-jnp.abs(f)))).sum(1)


LOSSES = {
    "sigmoid": (lambda f, y: optax.sigmoid_binary_cross_entropy(f, y).sum(1), nn.BCEWithLogitsLoss),
    "by hand": (by_hand, nn.BCEWithLogitsLoss),
    "halved": (lambda f, y: optax.l2_loss(f, y).sum(1) + 3, nn.MSELoss),
    "mean": (lambda f, y: ((f - y) ** 2).mean(1), nn.MSELoss),
    "soft labels": (optax.softmax_cross_entropy, nn.CrossEntropyLoss),
}


def same_posteriors(objectives, curvature, *, tunes=True):
    theirs, ours = (camber.Laplace(own, curvature) for own in objectives)
    assert ours.likelihood == theirs.likelihood
    close(ours.log_evidence(), theirs.log_evidence().numpy(), 1e-8)
    for validations in [(None, None), objectives][: 2 * tunes]:
        theirs.tune(validations[0])
        ours.tune(validations[1])
        close([ours.prior_precision, ours.noise], [theirs.prior_precision, theirs.noise], 1e-6)
    return theirs.predict(objectives[0]), ours.predict(objectives[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_each_likelihood_is_read_as_in_pytorch(name):
    torch.manual_seed(0)
    (model, apply, _), (loss, kind) = networks.mlp(), LOSSES[name]
    params = {name: p.detach().numpy() for name, p in model.double().named_parameters()}
    x = np.random.default_rng(0).normal(size=(10, 4))
    in_torch = camber.Objective(model, kind(), (torch.tensor(x), torch.tensor(TARGETS)))
    in_jax = cj.Objective(apply, loss, params, batches(x, TARGETS, 5))
    theirs, ours = same_posteriors((in_torch, in_jax), camber.DiagGGN())
    close(ours.variance, theirs.variance.numpy(), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "curvature"),
    [
        ("cnn", camber.EKFAC(None)),
        ("transformer", camber.KFLR()),
        ("transformer", camber.KFAC(empirical=True)),
    ],
)
def test_networks_have_the_posterior_that_they_have_in_pytorch(name, curvature):
    theirs, ours = same_posteriors(twins(name), curvature, tunes=not curvature.empirical)
    close(ours.probabilities, theirs.probabilities.movedim(1, -1).numpy(), 1e-6)
    close(ours.variance, theirs.variance.movedim(1, -1).numpy(), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [-1e9, -np.inf])
def test_the_classes_may_be_on_any_axis_of_a_shifted_and_masked_sequence(masked):
    rng = np.random.default_rng(0)
    params = {"table": rng.normal(size=(5, 2)), "w": rng.normal(size=(2, 5))}
    tokens = rng.integers(5, size=(3, 5))

    def apply(p, tokens):
        return jnp.where(np.arange(5) == 0, masked, p["table"][tokens] @ p["w"]).mT

    def loss(logits, tokens):
        terms = cross_entropy(logits.mT[:, :-1], jnp.maximum(tokens[:, 1:], 1))
        return (terms * (tokens[:, 1:] > 0)).sum(1)

    train = cj.Objective(apply, loss, params, tokens)
    posterior = camber.Laplace(train, camber.DiagGGN(), prior_precision=1.0)
    J = jax.jacobian(apply)(params, tokens)
    weights = {name: 1 / (3 * x + 1) for name, x in cj.collect(train, camber.DiagGGN()).items()}
    rest = sum((np.log(x) - params[name] ** 2).sum() for name, x in weights.items()) / 2
    close(posterior.log_evidence(), rest - loss(apply(params, tokens), tokens).sum())
    J = np.concatenate([(J[n] * x**0.5).reshape(3, 25, -1) for n, x in weights.items()], 2)
    prediction = posterior.predict(tokens)
    assert (prediction.probabilities[:, 0] == 0).all()
    close(prediction.variance, (J**2).sum(2).reshape(3, 5, 5))
    close(posterior.predict(tokens, covariance=True).covariance, J @ J.mT)


@pytest.mark.slow
def test_a_squeezed_regression_predicts_one_sample():
    def apply(w, x):
        return (x @ w).squeeze()

    train = cj.Objective(apply, optax.l2_loss, np.ones((3, 1)), (X, TARGETS[:, 0]))
    variance = X[:1] @ np.linalg.solve(X.T @ X / 0.25 + np.eye(3), X[0])
    close(camber.Laplace(train, noise=0.5).predict(X[:1]).variance, variance)


def with_z_loss(f, y):
    return optax.softmax_cross_entropy(f, y) + 1e-4 * jax.nn.logsumexp(f, 1) ** 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda f, y: optax.huber_loss(f, y, delta=20).sum(1), "does not recognise"),
        (lambda f, y: optax.softmax_cross_entropy(f / 2, y), "does not recognise"),
        (lambda f, y: optax.sigmoid_focal_loss(f, y).sum(1), "does not recognise"),
        (lambda f, y: -(f * y).sum(1), "does not recognise"),
        (lambda f, y: (f - y).sum(1) ** 2, "does not recognise"),
        (with_z_loss, "does not recognise"),
        (lambda f, y: (y * (f - y) ** 2).sum(1), "one noise"),
    ],
)
@pytest.mark.slow
def test_other_losses_are_refused_in_float32_too(loss, message):
    with jax.enable_x64(False), pytest.raises(camber.CamberError, match=message):
        camber.Laplace(objective(loss, TARGETS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "smooths"), [("float32", False), ("float32", True), ("bfloat16", False)]
)
def test_many_classes_are_recognised_in_low_precision(dtype, smooths):
    w = jnp.asarray(np.random.default_rng(0).normal(size=(3, 50_000)), dtype)
    x = jnp.asarray(4 * X, dtype)

    def smoothed(logits, y):
        labels = jax.nn.one_hot(y, 50_000, dtype="float32")
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, 0.1))

    loss = smoothed if smooths else cross_entropy
    train = cj.Objective(lambda w, x: x @ w, loss, w, (x, Y), seed=0)
    assert camber.Laplace(train, camber.DiagGGN(samples=1)).likelihood == "softmax"


@pytest.mark.slow
def test_a_mean_over_terms_warns_and_other_outputs_are_refused():
    with pytest.warns(camber.CamberWarning, match="sum them"):
        camber.Laplace(objective(lambda f, y: by_hand(f, y) / 3, TARGETS), camber.DiagGGN())
    two = objective(lambda f, y: cross_entropy(f[0], y), apply=lambda p, x: (mlp(p, x),) * 2)
    with pytest.raises(camber.CamberError, match="one real array"):
        camber.Laplace(two)
    with pytest.raises(camber.CamberError, match="outside"):
        jax.jit(lambda: camber.Laplace(objective()))()


@pytest.mark.slow
def test_the_tangent_kernel_is_the_product_of_the_jacobians():
    a, b = cj.Objective(mlp, None, PARAMS, X[:4]), objective()
    full = np.einsum("ncp,mdp->ncmd", jacobian(), jacobian())
    close(camber.ntk(b), full.reshape(30, 30))
    close(camber.ntk(a, b, "diagonal"), np.einsum("ncmc->nmc", full[:4]))
    traced = jax.jit(lambda p: camber.ntk(cj.Objective(mlp, None, p, X), outputs="trace"))
    close(traced(PARAMS), np.einsum("ncmc->nm", full))
    with pytest.raises(camber.CamberError, match="same `params`"):
        camber.ntk(a, cj.Objective(mlp, None, problem(seed=1)[0], X))
    with pytest.raises(camber.CamberError, match="affect each other"):
        camber.ntk(cj.Objective(lambda p, x: mlp(p, x - x.mean(0)), None, PARAMS, X))


@pytest.mark.slow
def test_sequences_of_two_lengths_have_a_full_kernel():
    data = [X[:4].reshape(2, 2, 3), X[4:].reshape(2, 3, 3)]
    sequences, J = cj.Objective(mlp, None, PARAMS, data, single_batch=False), jacobian()
    close(camber.ntk(sequences), J.reshape(30, 28) @ J.reshape(30, 28).T)
    with pytest.raises(camber.CamberError, match="same number of outputs"):
        camber.ntk(sequences, outputs="trace")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_the_tangent_kernel_is_that_of_pytorch(name):
    theirs, ours = (camber.ntk(own, outputs="trace") for own in twins(name))
    close(ours, theirs.numpy())
