"""Compares results on a mesh of four CPU devices with those on one. It needs its own process."""

import sys
from contextlib import nullcontext
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import camber
import camber.jax as cj

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)

LOSS = optax.softmax_cross_entropy_with_integer_labels
rng = np.random.default_rng(0)
params = {"table": rng.normal(size=(6, 4)), "w": rng.normal(size=(4, 2))}
data = rng.integers(6, size=(4, 3)), rng.integers(2, size=4)


def apply(p, gain, tokens):
    return jnp.tanh(p["table"][tokens].mean(1) * gain) @ p["w"]


def results(params, gain, data):
    objective = cj.Objective(apply, LOSS, params, data, state=gain, seed=0)
    quantities = camber.Variance(), camber.SampleGram(), camber.KFAC()
    variance, gram, K = cj.collect(objective, *quantities, as_tree=True)
    return variance, gram, K @ jnp.ones(32), cj.Hessian(objective) @ params


def kronecker(params, gain, data):
    """A tied table, a parameter that is not used, and a loss whose Hessian is constant."""

    def tied(p, tokens):
        return jnp.tanh(p["table"][tokens].mean(1)) @ p["table"].T

    objective = cj.Objective(tied, lambda output, _: (output**2).sum(1), params, data)
    K, vector = cj.collect(objective, camber.KFLR()), np.arange(32.0)
    return K.to_dense(), K.inverse(0.1) @ vector, K.logdet(0.1), K.diagonal()


def influence(params, gain, data):
    objective, found = cj.Objective(apply, LOSS, params, data, state=gain, seed=0), []
    for curvature in (camber.DiagGGN(), camber.KFLR()):
        own = camber.Influence(objective, curvature, 0.1)
        found += [own.scores(objective), own.self_scores()]
    with TemporaryDirectory() as folder:
        found.append(own.index(folder).scores(objective))
    exact = camber.Influence(objective, cj.GGN(objective), 0.1, preconditioner=own.curvature)
    return found, own.top(objective, 2, rank=1), exact.scores(objective)


def laplace(params, gain, data):
    objective = cj.Objective(apply, LOSS, params, data, state=gain, seed=0)
    found = [camber.ntk(objective)]
    for curvature in ("full", camber.DiagGGN(), camber.KFLR()):
        posterior = camber.Laplace(objective, curvature)
        found += [posterior.log_evidence(), posterior.predict(data[0], True).covariance]
        assert posterior.sample(3)["w"].shape == (3, 4, 2)
    assert posterior.predict(objective, draws=2).variance.shape == (4, 2)
    return found, posterior.tune(objective).predict(objective).probabilities


def same(found, expected, rtol, atol):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


def main(kind, part):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType[kind],) * 2)
    specs = {"table": P(None, "model"), "w": P("model")}, P("model"), P("data")
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    sharded = jax.device_put((params, np.ones(4), data), shardings)
    if part != "quantities":
        function = {"kronecker": kronecker, "influence": influence, "laplace": laplace}[part]
        expected = function(params, np.ones(4), data)
        same(function(*sharded), expected, 1e-3, 1e-4)
        with jax.set_mesh(mesh):
            same(function(*sharded), expected, 1e-3, 1e-4)
        return
    expected = jax.jit(results)(params, np.ones(4), data)
    for context, function in (
        (nullcontext, results),
        (lambda: jax.set_mesh(mesh), jax.jit(results)),
    ):
        with context():
            found = function(*sharded)
        same(found, expected, 1e-4, 1e-6)
        if function is results or kind == "Explicit":
            assert found[0]["w"].sharding.is_equivalent_to(shardings[0]["w"], 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
    assert "torch" not in sys.modules
