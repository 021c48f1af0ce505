"""Compares results on a mesh of four CPU devices with those on one. It needs its own process."""

import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import camber
import camber.jax as cj

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)

rng = np.random.default_rng(0)
params = {"table": rng.normal(size=(6, 4)), "w": rng.normal(size=(4, 2))}
data = rng.integers(6, size=(4, 3)), rng.integers(2, size=4)


def apply(p, gain, tokens):
    return jnp.tanh(p["table"][tokens].mean(1) * gain) @ p["w"]


def results(params, gain, data):
    loss = optax.softmax_cross_entropy_with_integer_labels
    objective = cj.Objective(apply, loss, params, data, state=gain, seed=0)
    quantities = camber.Variance(), camber.SampleGram(), camber.KFAC()
    variance, gram, K = cj.collect(objective, *quantities, as_tree=True)
    return variance, gram, K @ jnp.ones(32), cj.Hessian(objective) @ params


def main(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType[kind],) * 2)
    expected = jax.jit(results)(params, np.ones(4), data)
    specs = {"table": P(None, "model"), "w": P("model")}, P("model"), P("data")
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    sharded = jax.device_put((params, np.ones(4), data), shardings)
    for context, function in (
        (nullcontext, results),
        (lambda: jax.set_mesh(mesh), jax.jit(results)),
    ):
        with context():
            found = function(*sharded)
        for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
        if function is results or kind == "Explicit":
            assert found[0]["w"].sharding.is_equivalent_to(shardings[0]["w"], 2)


if __name__ == "__main__":
    main(sys.argv[1])
