"""Networks that are written in PyTorch and in JAX have the same curvature."""

import jax
import numpy as np
import pytest
import torch

import camber
import camber.jax as cj
from tests.jax_front.problems import close, flat
from tests.jax_front.twins import twins


def in_order(result):
    return {name: np.asarray(result[name]) for name in sorted(result)}


def same_products(theirs, ours):
    shapes = theirs.column_layout.shapes
    vector = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    product = jax.jit(lambda v: ours @ v)(in_order(vector))
    close(flat(product), flat(in_order(theirs @ vector)), 1e-8)


COMMON = [camber.Loss(), camber.Variance(), camber.DiagGGN(), camber.KFLR()]
QUANTITIES = {
    "mlp": [camber.KFLR(max_factor=3, bias="joint"), camber.DiagHessian(), camber.Gradient()],
    "cnn": [camber.KFLR(sharing="reduce", bias="joint"), camber.EKFAC(None, bias="joint")],
    "transformer": [
        camber.SampleLosses(),
        camber.SampleSquaredNorms(),
        camber.ClippedGradient(1.0),
        camber.KFAC(empirical=True, sharing="reduce"),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTITIES)
def test_the_quantities_and_the_factors_agree(name):
    (in_torch, in_jax), quantities = twins(name), COMMON + QUANTITIES[name]
    results = camber.collect(in_torch, *quantities), cj.collect(in_jax, *quantities)
    for quantity, theirs, ours in zip(quantities, *results, strict=True):
        if isinstance(theirs, dict):
            close(flat(ours), flat(in_order(theirs)), 1e-8)
        elif isinstance(theirs, torch.Tensor):
            close(ours, theirs.numpy(), 1e-8)
        else:
            blocks = {block.runs: block for block in theirs.parts}
            assert set(blocks) == {block.runs for block in ours.parts}, quantity
            for block in ours.parts:
                for one, other in zip(block.sides, blocks[block.runs].sides, strict=True):
                    close(one.array, other.array.numpy(), 1e-8)
            same_products(theirs, ours)


@pytest.mark.parametrize("kind", ["Hessian", "GGN", "EmpiricalFisher"])
@pytest.mark.slow
def test_the_operators_agree(kind):
    in_torch, in_jax = twins("transformer" if kind == "EmpiricalFisher" else "cnn")
    same_products(getattr(camber, kind)(in_torch), getattr(cj, kind)(in_jax))
