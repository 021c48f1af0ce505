"""The cost of `camber.jax` quantities in gradients, beside jitted `vmap(grad)` and kfac-jax.

Each figure is the least time of several calls, which take turns. Results are compared first.
kfac-jax is timed if it is installed and runs: its version 0.0.8 does not run on JAX 0.10.

    python benchmarks/jax_quantities.py [model ...]
"""

import sys
import time
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import camber
import camber.jax as cj

SAMPLES, CLASSES, ROUNDS = 128, 10, 9
loss = optax.softmax_cross_entropy_with_integer_labels


def mlp(p, x):
    return jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]


def cnn(p, x):
    for name in "12":
        layout = "NHWC", "HWIO", "NHWC"
        x = jax.lax.conv_general_dilated(x, p[f"k{name}"], (2, 2), "SAME", dimension_numbers=layout)
        x = jax.nn.relu(x + p[f"c{name}"])
    return mlp(p, x.reshape(len(x), -1))


HEAD = {"b1": (128,), "w2": (128, CLASSES), "b2": (CLASSES,)}
FILTERS = {"k1": (3, 3, 1, 16), "c1": (16,), "k2": (3, 3, 16, 16), "c2": (16,)}
MODELS = {
    "MLP": (mlp, (784,), {"w1": (784, 128), **HEAD}),
    "CNN": (cnn, (28, 28, 1), {**FILTERS, "w1": (784, 128), **HEAD}),
}


def sample_gradients(apply, params, x, y):
    gradient = jax.grad(lambda p, x, y: loss(apply(p, x[None]), y[None])[0])
    return jax.vmap(gradient, (None, 0, 0))(params, x, y)


def variance(*given):
    return jax.tree.map(lambda g: g.var(0), sample_gradients(*given))


def clipped(*given):
    each = sample_gradients(*given)
    squares = sum((g**2).reshape(SAMPLES, -1).sum(1) for g in each.values())
    factors = jnp.minimum(1, squares**-0.5) / SAMPLES
    return jax.tree.map(lambda g: jnp.tensordot(factors, g, 1), each)


def diagonal(apply, params, x, y):
    """The GGN's diagonal is the expected squared gradient under the model's own labels."""
    p = jax.nn.softmax(apply(params, x)) / SAMPLES
    terms = []
    for label in range(CLASSES):
        each = sample_gradients(apply, params, x, jnp.full_like(y, label))
        terms.append({name: jnp.tensordot(p[:, label], g**2, 1) for name, g in each.items()})
    return jax.tree.map(lambda *own: sum(own), *terms)


def kfac_jax_factors(apply, params, x, y):
    import kfac_jax

    def registered(params, batch):
        logits = apply(params, batch[0])
        kfac_jax.register_softmax_cross_entropy_loss(logits, batch[1])
        return loss(logits, batch[1]).mean()

    estimator, key = kfac_jax.BlockDiagonalCurvature(registered), jax.random.key(0)
    state = estimator.init(key, (params, (x, y)), None, None, False)
    state = estimator.update_curvature_matrix_estimate(
        state=state,
        ema_old=0.0,
        ema_new=1.0,
        identity_weight=0.0,
        batch_size=SAMPLES,
        rng=key,
        func_args=(params, (x, y)),
    )
    return [block.factors for block in state.blocks_states]


ROWS = [
    (camber.Variance(), "`vmap(grad)`", variance),
    (camber.ClippedGradient(1.0), "`vmap(grad)`", clipped),
    (camber.DiagGGN(), "`vmap(grad)`", diagonal),
    (camber.KFAC(bias="joint"), "kfac-jax", kfac_jax_factors),
]


def fastest(calls, arguments):
    def seconds(call):
        start = time.perf_counter()
        jax.block_until_ready(call(*arguments))
        return time.perf_counter() - start

    return np.min([[seconds(call) for call in calls] for _ in range(ROUNDS)], axis=0)


def why_no_kfac_jax(call, arguments):
    if not find_spec("kfac_jax"):
        return "not installed"
    try:
        call(*arguments)
    except (AttributeError, ImportError, ValueError) as error:  # It uses JAX's internals.
        return f"{type(error).__name__} on JAX {jax.__version__}"
    return None


def rows(name):
    apply, shape, shapes = MODELS[name]
    rng = np.random.default_rng(0)
    params = {key: rng.normal(0, 0.05, own) for key, own in shapes.items()}
    data = rng.normal(size=(SAMPLES, *shape)), rng.integers(CLASSES, size=SAMPLES)
    arguments = jax.device_put((params, *data))
    gradient = jax.jit(jax.grad(lambda p, x, y: loss(apply(p, x), y).mean()))

    def ours(quantity, params, x, y):
        return cj.collect(cj.Objective(apply, loss, params, (x, y), seed=0), quantity)

    for quantity, peer, theirs in ROWS:
        calls = [gradient, jax.jit(partial(ours, quantity)), jax.jit(partial(theirs, apply))]
        absence = why_no_kfac_jax(calls[2], arguments) if peer == "kfac-jax" else None
        if absence:
            calls.pop()
        elif peer != "kfac-jax":
            first, second = (ravel_pytree(call(*arguments))[0] for call in calls[1:])
            if jnp.abs(first - second).max() > 1e-3 * jnp.abs(second).max():
                raise RuntimeError(f"The results of {quantity} differ.")
        unit, *times = fastest(calls, arguments)
        cells = [f"{own * 1e3:.3g} ms | {own / unit:.1f}" for own in times] + [f"{absence} | "]
        yield f"| {name} | `{type(quantity).__name__}` | {cells[0]} | {peer} | {cells[1]} |"


def main(names):
    print("| Model | Quantity | camber | Gradients | Peer | Its time | Gradients |")
    print("|---|---|--:|--:|---|--:|--:|")
    for name in names:
        for row in rows(name):
            print(row, flush=True)
    print(flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
