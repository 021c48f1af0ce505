import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import camber
import camber.jax as cj
from camber import CamberError
from tests.jax_front.problems import batches, close, cross_entropy, flat, mlp, problem

PARAMS, X, Y = problem()


def gradient(data, apply=mlp, loss=cross_entropy, params=PARAMS, **options):
    return flat(cj.collect(cj.Objective(apply, loss, params, data, **options), camber.Gradient()))


def loader(**options):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(dataset, batch_size=4, **options)


def test_every_form_of_data_gives_the_same():
    expected = gradient((X, Y))
    for data in (
        [X, Y],
        tuple(batches(X, Y, 5)),
        iter(batches(X, Y, 4)),
        loader(shuffle=True),
    ):
        close(gradient(data), expected)
    by_name = gradient(
        {"x": X, "y": Y}, lambda p, b: mlp(p, b["x"]), lambda o, b: cross_entropy(o, b["y"])
    )
    close(by_name, expected)


def test_a_pair_of_containers_is_told_from_two_batches():
    def apply(params, inputs):
        x, mask = inputs
        return mlp(params, x * mask)

    def loss(output, targets):
        return cross_entropy(output, targets[0]) * targets[1]

    data = (X, np.ones_like(X)), (Y, np.ones(10))
    close(gradient(data, apply, loss), gradient((X, Y)))
    with pytest.raises(CamberError, match="accept both"):
        gradient(
            ((X, X), (X, X)), lambda w, x: w * sum(jax.tree.leaves(x)), lambda o, _: o[:, 0], 1.0
        )


def test_a_loader_that_drops_samples_at_random_is_one_matrix():
    data = loader(shuffle=True, drop_last=True)
    hessian = cj.Hessian(cj.Objective(mlp, cross_entropy, PARAMS, data))
    assert np.array_equal(hessian @ jnp.ones(28), hessian @ jnp.ones(28))


def test_data_that_is_too_large_to_keep_must_repeat():
    close(gradient(loader(), memory=3e2), gradient((X, Y)))
    with pytest.raises(CamberError, match="differs from one pass"):
        gradient(loader(shuffle=True), memory=300)
    with pytest.raises(CamberError, match="only once"):
        gradient(iter(batches(X, Y, 4)), memory=300)


def test_reused_buffers_and_later_writes_do_not_reach_the_objective():
    def reuse():
        x, y = X[:5].copy(), Y[:5].copy()
        yield x, y
        x[:], y[:] = X[5:], Y[5:]
        yield x, y

    params = problem()[0]
    objective = cj.Objective(mlp, cross_entropy, params, reuse())
    params["last"][:] = 0
    close(flat(cj.collect(objective, camber.Gradient())), gradient((X, Y)))


def test_the_batch_with_a_nan_is_named():
    x = X.copy()
    x[9, 0] = np.nan
    with pytest.raises(CamberError, match="NaN or infinite in batch 2"):
        gradient(batches(x, Y, 4))
    with pytest.raises(CamberError, match="NaN or infinite in batch 1"):  # in the derivative only
        gradient([np.ones(1), np.zeros(1), np.ones(1)], jnp.multiply, lambda o, _: o**0.5, 1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "empty"),
        ({"data": (X[:0], Y[:0])}, "empty"),
        ({"data": (X, Y[:5])}, "samples on axis 0"),
        ({"data": [(X, X, Y)]}, "not a pair"),
        ({"data": [X, X]}, "single_batch"),
        ({"data": None}, "must be a batch"),
        ({"loss": lambda o, y: cross_entropy(o, y).mean()}, "one value per sample"),
        ({"loss": 3}, "loss must be a function"),
        ({"params": {**PARAMS, "step": np.zeros(1, int)}}, "'step' is of type int"),
        ({"params": {**PARAMS, "first.w": 1.0}}, "Two parameters"),
        ({"data": loader().dataset}, "Wrap it in a DataLoader"),
        ({"seed": 0.5}, "seed must be"),
        ({"memory": -1.0}, "positive number of bytes"),
        ({"micro_batch": 0}, "positive integer"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(CamberError, match=message):
        gradient(**{"data": (X, Y), **arguments})
