"""The formula of the manual, in dense float64 from plain autograd."""

from dataclasses import replace

import torch

from tests.reference import cut


def query_gradients(problem, batch=None):
    """(Q, P) gradients of the loss on each sample alone. One without a target has none."""
    batch = problem.batch if batch is None else batch
    rows = []
    for one in cut(batch, *[1] * replace(problem, batch=batch).samples):
        alone = replace(problem, batch=one)
        value = alone.value(*alone.run())
        rows.append(alone.slope(value) * value.isfinite())
    return torch.stack(rows).nan_to_num()


def share(problem):
    """r."""
    is_mean = getattr(problem.loss, "reduction", problem.reduction) == "mean"
    return 1 / problem.samples if is_mean else 1


def damped(matrix, damping):
    return matrix + damping * torch.eye(len(matrix), dtype=matrix.dtype)


def expected_scores(problem, matrix, queries=None):
    """For the damped `matrix`."""
    solved = torch.linalg.solve(matrix, problem.sample_gradients.T)
    return share(problem) * query_gradients(problem, queries) @ solved


def expected_self_scores(problem, matrix):
    gradients = problem.sample_gradients
    return share(problem) * (gradients @ torch.linalg.solve(matrix, gradients.T)).diagonal()
