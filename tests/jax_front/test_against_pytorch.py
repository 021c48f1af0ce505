"""One network, written in PyTorch and in Flax, has the same curvature."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import camber
import camber.jax as cj
from tests.jax_front.problems import batches, close, cross_entropy

NAMES = {
    f"{index}.{theirs}": f"params.{layer}.{ours}"
    for index, layer, weight in (
        (0, "Conv_0", "kernel"),
        (3, "LayerNorm_0", "scale"),
        (4, "Dense_0", "kernel"),
    )
    for theirs, ours in (("weight", weight), ("bias", "bias"))
}


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Conv(2, (3,), padding="VALID")(x.mT)).mT
        return nn.Dense(3)(nn.LayerNorm(epsilon=1e-5)(x.reshape(len(x), -1)))


def to_flax(tensors, lead=0):
    """Flax stores a kernel with its axes reversed."""
    return {
        NAMES[name]: x.detach().permute(*range(lead), *range(x.ndim - 1, lead - 1, -1)).numpy()
        for name, x in tensors.items()
    }


@pytest.fixture
def twins():
    model = torch.nn.Sequential(
        torch.nn.Conv1d(2, 2, 3),
        torch.nn.Tanh(),
        torch.nn.Flatten(),
        torch.nn.LayerNorm(6),
        torch.nn.Linear(6, 3),
    ).double()
    layers = {}
    for path, value in to_flax(dict(model.named_parameters())).items():
        _, layer, name = path.split(".")
        layers.setdefault(layer, {})[name] = value
    x, y = torch.randn(7, 2, 5, dtype=torch.float64), torch.randint(3, (7,))
    # The batches differ on purpose: they must not matter.
    in_flax = cj.Objective(
        Network().apply, cross_entropy, {"params": layers}, (x.numpy(), y.numpy())
    )
    return camber.Objective(model, torch.nn.CrossEntropyLoss(), batches(x, y, 3)), in_flax


@pytest.mark.slow
def test_the_quantities_agree(twins):
    in_torch, in_flax = twins
    sample_axes = {
        camber.Loss(): 0,
        camber.SampleLosses(): 1,
        camber.SampleGram(): 2,
        camber.Gradient(): 0,
        camber.SampleGradients(): 1,
        camber.SampleSquaredNorms(): 1,
        camber.ClippedGradient(1.0): 0,
        camber.SecondMoment(): 0,
        camber.Variance(): 0,
        camber.DiagGGN(): 0,
        camber.DiagGGN(per_sample=True): 1,
        camber.DiagHessian(): 0,
    }
    results = camber.collect(in_torch, *sample_axes), cj.collect(in_flax, *sample_axes)
    for lead, theirs, ours in zip(sample_axes.values(), *results, strict=True):
        if isinstance(theirs, dict):
            for name, value in to_flax(theirs, lead).items():
                close(ours[name], value, 1e-8)
        else:
            close(ours, np.asarray(theirs), 1e-8)


@pytest.mark.parametrize("kind", ["Hessian", "GGN", "EmpiricalFisher"])
def test_the_operators_agree(twins, kind):
    in_torch, in_flax = twins
    gradient = camber.collect(in_torch, camber.Gradient())
    vector = {name: torch.randn_like(value) for name, value in gradient.items()}
    ours = getattr(cj, kind)(in_flax) @ to_flax(vector)
    for name, value in to_flax(getattr(camber, kind)(in_torch) @ vector).items():
        close(ours[name], value, 1e-8)
