"""Every way to get scores, against the dense formula on every model of the zoo."""

import pytest
import torch

import camber
from tests import zoo
from tests.influence.references import (
    damped,
    expected_scores,
    expected_self_scores,
    query_gradients,
    share,
)
from tests.reference import assert_near, flat


@pytest.mark.parametrize("name", zoo.PROBLEMS)
@pytest.mark.slow
def test_scores_equal_the_dense_formula(name, tmp_path):
    problem = zoo.make(name)
    train, queries = problem.objective(1, 4), problem.objective(3, 2)
    bias = "joint" if len(name) % 2 else "separate"
    quantity = camber.EKFAC(bias=bias, empirical=name == "loss_that_is_not_convex")
    influence = camber.Influence(train, quantity, 0.05)
    matrix = damped(influence.curvature.to_dense(), 0.05)
    expected = expected_scores(problem, matrix)

    assert_near(influence.scores(queries), expected)
    assert_near(influence.self_scores(), expected_self_scores(problem, matrix))
    assert_near(influence.index(tmp_path / "whole", rank=64).scores(queries), expected)

    solved = torch.linalg.solve(matrix, query_gradients(problem).T).T
    by_name, low_rank = influence.scores(queries, per="parameter"), {}
    for key, span in train.layout.slices.items():
        assert_near(
            by_name[key] + expected,
            share(problem) * solved[:, span] @ problem.sample_gradients[:, span].T + expected,
        )
        shape, low_rank[key] = train.layout.shapes[key], solved[:, span]
        if len(shape) > 1:
            U, S, Vh = torch.linalg.svd(solved[:, span].reshape(5, shape[0], -1), False)
            low_rank[key] = U[..., :1] * S[:, None, :1] @ Vh[:, :1]
    assert_near(
        influence.scores(queries, rank=1),
        share(problem) * flat(low_rank, 1) @ problem.sample_gradients.T,
        1e-7,
    )


@pytest.mark.parametrize("name", zoo.PROBLEMS)
def test_terms_sum_to_their_sample(name):
    problem = zoo.make(name)
    influence = camber.Influence(problem.objective(3, 2), None)
    expected = share(problem) * query_gradients(problem) @ problem.sample_gradients.T
    try:
        terms = influence.scores(problem.objective(), per="term")
    except camber.CamberError as error:
        is_foreign = not isinstance(problem.loss, torch.nn.Module) or name == "huber_loss"
        assert is_foreign and "terms of this loss are not known" in str(error)  # noqa: PT017, PT018
    else:
        assert_near(terms.sum(2), expected)


@pytest.mark.parametrize(
    "name",
    ["tied_table_and_positions", "norm_layers", "summed_squared_error", "loss_that_is_not_convex"],
)
@pytest.mark.slow
def test_exact_solves(name):
    problem = zoo.make(name)
    train = problem.objective(1, 4)
    for operator, dense in ((camber.GGN, problem.ggn), (camber.Hessian, problem.hessian)):
        influence = camber.Influence(train, operator(train), 3.0)
        matrix = damped(dense, 3.0)
        assert_near(influence.scores(problem.objective()), expected_scores(problem, matrix), 1e-5)
    assert_near(influence.self_scores(), expected_self_scores(problem, matrix), 1e-5)
