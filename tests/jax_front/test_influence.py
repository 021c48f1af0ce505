"""`Influence` on JAX objectives, against dense solves and against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import camber
import camber.jax as cj
from tests.jax_front.problems import batches, close, cross_entropy, dense, dense_mlp, mlp, problem
from tests.jax_front.twins import twins

PARAMS, X, Y = problem()


def objective(rows=slice(None), size=5, params=PARAMS, **options):
    return cj.Objective(mlp, cross_entropy, params, batches(X[rows], Y[rows], size), **options)


def expected(curvature, damping=0.1):
    """The scores of all samples on all samples."""
    g = dense_mlp()[1]
    return g @ np.linalg.solve(curvature + damping * np.eye(28), g.T) / 10


@pytest.mark.slow
@pytest.mark.parametrize("curvature", [None, camber.DiagGGN(), camber.EKFAC(None, bias="joint")])
def test_scores_are_those_of_a_dense_solve(curvature, tmp_path):
    influence, queries = camber.Influence(objective(), curvature, 0.1), objective(slice(5))
    if curvature is None:
        scores = expected(0, 1.0)
    elif isinstance(curvature, camber.DiagGGN):
        scores = expected(np.diag(dense_mlp()[3].mean(0).diagonal()))
    else:
        scores = expected(np.asarray(influence.curvature.to_dense()))
    close(influence.scores(queries), scores[:5])
    close(influence.self_scores(), scores.diagonal())
    close(influence.index(tmp_path, rank=5).scores(queries), scores[:5])


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_an_operator_is_solved_with(reduction):
    train, size = objective(reduction=reduction, seed=0), 10 if reduction == "sum" else 1
    influence = camber.Influence(train, cj.GGN(train), 0.1 * size, tol=1e-12)
    scores = expected(dense_mlp()[3].mean(0))
    close(influence.scores(train), scores, 1e-8)
    close(influence.self_scores(), scores.diagonal(), 1e-8)


@pytest.mark.slow
def test_groups_of_queries_rankings_parameters_and_low_ranks():
    influence, queries = camber.Influence(objective(memory=1800), None), objective()
    scores, g = expected(0, 1.0), dense_mlp()[1]
    close(influence.scores(queries), scores)
    top = influence.top(queries, 3, largest=False)
    assert np.array_equal(top.indices, scores.argsort(1)[:, :3])
    close(top.values, np.sort(scores, 1)[:, :3])
    influence = camber.Influence(objective(), None)
    close(influence.scores(queries, per="parameter")["last"], g[:, 16:] @ g[:, 16:].T / 10)
    close(influence.scores(queries, rank=1), scores)  # One sample's gradient has rank 1.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_scores_are_those_of_pytorch(name, tmp_path):
    objectives, curvature = twins(name), camber.KFLR(bias="joint")
    theirs, ours = (camber.Influence(own, curvature) for own in objectives)
    scores = theirs.scores(objectives[0]).numpy()
    close(ours.scores(objectives[1]), scores, 1e-7)
    close(ours.self_scores(), theirs.self_scores().numpy(), 1e-7)
    close(ours.scores(objectives[1], rank=2), theirs.scores(objectives[0], rank=2).numpy(), 1e-7)
    close(ours.index(tmp_path, rank=32).scores(objectives[1]), scores, 1e-7)
    with pytest.raises(camber.CamberError, match="one framework"):
        theirs.scores(objectives[1])


@pytest.mark.slow
def test_an_index_resumes_and_refuses_other_weights_and_data(tmp_path):
    def build(train):
        return camber.Influence(train, None).index(tmp_path, rank=5, shard=4)

    build(objective(size=2))
    for name in ("complete", "shard-000-000002"):
        (tmp_path / f"{name}.safetensors").unlink()
    with pytest.raises(camber.CamberError, match=r"other batches"):
        build(objective(size=1))
    build(objective(size=2))
    index = camber.load_index(tmp_path)
    close(index.scores(objective()), expected(0, 1.0))
    with pytest.raises(camber.CamberError, match="other weights"):
        index.scores(objective(params=problem(seed=1)[0]))


@pytest.mark.slow
def test_a_batch_that_cannot_be_split_trains_but_is_no_query():
    def loss(logits, y):
        return cross_entropy(logits, y) / len(y)

    train = cj.Objective(mlp, loss, PARAMS, (X, Y))
    influence, g = camber.Influence(train, None), dense(mlp, loss, PARAMS, X, Y)[1]
    with pytest.raises(camber.CamberError, match="batches of one"):
        influence.scores(train)
    alone = cj.Objective(mlp, loss, PARAMS, batches(X, Y, 1))
    close(influence.scores(alone), dense_mlp()[1] @ g.T / 10)


def test_what_cannot_be_done_is_refused():
    train = objective()
    influence = camber.Influence(train, None)
    with pytest.raises(camber.CamberError, match="same `params`"):
        influence.scores(objective(params=problem(seed=1)[0]))
    with pytest.raises(camber.CamberError, match='per="term"'):
        influence.scores(train, per="term")
    with pytest.raises(camber.CamberError, match="PyTorch only"):
        camber.Influence(train, camber.KFRA())
    with pytest.raises(camber.CamberError, match="outside"):
        jax.jit(influence.self_scores)()
    with pytest.raises(camber.CamberError, match="loss=None"):
        camber.Influence(cj.Objective(mlp, None, PARAMS, X))
    centred = cj.Objective(lambda p, x: mlp(p, x - jnp.mean(x, 0)), cross_entropy, PARAMS, (X, Y))
    with pytest.raises(camber.CamberError, match="affect each other"):
        camber.Influence(centred, None)
