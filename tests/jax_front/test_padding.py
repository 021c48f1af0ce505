"""Padding is left out of a Kronecker factor, however the rows are arranged."""

import jax
import numpy as np
import pytest

import camber
import camber.jax as cj
from tests.jax_front.problems import close

rng = np.random.default_rng(0)
X, W = rng.normal(size=(2, 4, 3, 2)), rng.normal(size=(2, 2, 1))
MASKS = np.arange(3) < np.array([[3, 1, 2, 1], [1, 3, 1, 2]])[..., None]


def assert_input_factors(apply, data):
    """Each weight's A is the mean over its own sequence's real positions."""

    @jax.jit
    def factors(params, data):
        objective = cj.Objective(apply, lambda o, _: (o**2).sum(1), params, data)
        return [block.input.entries() for block in cj.collect(objective, camber.KFLR()).parts]

    found = factors(list(W[: len(data)]), data)
    for factor, x, mask in zip(found, X, MASKS, strict=False):
        close(factor[0], x[mask].T @ x[mask] / mask.sum())


def test_two_sequences_do_not_share_a_mask():
    def apply(params, batch):
        pairs = zip(params, batch.values(), strict=True)
        return sum((own["x"] @ w)[..., 0] * own["attention_mask"] for w, own in pairs)

    pairs = zip("ab", X, MASKS, strict=True)
    assert_input_factors(apply, {k: {"x": x, "attention_mask": mask} for k, x, mask in pairs})


@pytest.mark.parametrize("is_time_first", [False, True])
def test_a_batch_that_stays_whole(is_time_first):
    def apply(params, batch):
        x, mask = batch["a"]["x"], batch["a"]["attention_mask"]
        rows = (x.swapaxes(0, 1) @ params[0]).swapaxes(0, 1) if is_time_first else x @ params[0]
        return rows[..., 0] * mask / len(x)

    assert_input_factors(apply, {"a": {"x": X[0], "attention_mask": MASKS[0]}})
