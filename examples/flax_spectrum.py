"""The Hessian spectrum of a Flax CNN, before and after training.

The images are noisy copies of ten random patterns, so nothing is downloaded. Training leaves a
bulk of eigenvalues near zero and about one outlier per class (Sagun et al. 2017).

    python -m examples.flax_spectrum [--small] [--plot spectrum.png]
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import camber
import camber.jax as cj
from examples.common import figure, parser

CLASSES = 10
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class CNN(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, images):
        x = nn.gelu(nn.Conv(self.channels, (3, 3), strides=2)(images))
        x = nn.gelu(nn.Conv(2 * self.channels, (3, 3), strides=2)(x))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1))


def make_batches(count, side):
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((CLASSES, side, side, 1), np.float32)
    return [
        (0.3 * patterns[labels] + rng.standard_normal((128, side, side, 1), np.float32), labels)
        for labels in rng.integers(CLASSES, size=(count, 128))
    ]


def train(model, params, batches, epochs):
    optimizer = optax.adam(3e-3)

    @jax.jit
    def step(params, state, images, labels):
        gradient = jax.grad(lambda p: cross_entropy(model.apply(p, images), labels).mean())(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for images, labels in batches * epochs:
        params, state = step(params, state, images, labels)
    return params


def main(argv=None):
    arguments = parser(__doc__, plot=True).parse_args(argv)
    channels, side, count, top, steps = (2, 8, 1, 3, 10) if arguments.small else (8, 16, 8, 12, 60)

    model, batches = CNN(channels), make_batches(count, side)
    initial = jax.jit(model.init)(jax.random.key(0, impl="rbg"), batches[0][0])
    results = {}
    for stage, params in (("initial", initial), ("trained", train(model, initial, batches, 10))):
        objective = cj.Objective(model.apply, cross_entropy, params, batches)
        hessian = cj.Hessian(objective)
        largest = camber.eigh(hessian, top)
        trace = camber.trace(hessian, matvecs=steps)
        density = camber.density(hessian, probes=2, steps=steps)
        results[stage] = {"hessian": hessian, "top": largest, "trace": trace, "density": density}
        print(f"{stage}: loss {cj.collect(objective, camber.Loss()):.3f}, {hessian}")
        print("  largest eigenvalues:", np.array2string(np.asarray(largest.values), precision=2))
        print(f"  lowest node of the density: {density.nodes.min():.2f}")
        print(f"  trace: {trace.value:.1f} ± {trace.stderr:.1f}")

    if arguments.plot:
        with figure(arguments.plot, 2) as panels:
            for axes, (stage, result) in zip(panels, results.items(), strict=True):
                result["density"].plot(ax=axes).set_title(stage)
    return results


if __name__ == "__main__":
    main()
