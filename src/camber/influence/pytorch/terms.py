"""Scores for each term of a sample's loss, such as a token.

A term's gradient has no cheap factors, since the term depends on every earlier position. But its
inner product with a direction v is the term's derivative along v, and one product with the
output's Jacobian gives that for all terms.
"""

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.curvature.jacobian import Linearization
from camber.influence.directions import Directions, LowRank
from camber.linalg.layout import Layout
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.weighted_sum import WeightedSum
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch


def term_products(
    micro_batch: MicroBatch, directions: Directions, layout: Layout, checks: DerivativeChecks
) -> Tensor:
    """(Q, N, T), with each sample's terms in the order of the loss, and then zeros."""
    loss, like = micro_batch.loss, checks.plan.like
    loss.require_no_bypass()
    if micro_batch.coupling:
        raise CamberError(
            f'per="term" is not defined where samples affect each other: {micro_batch.coupling}.'
        )
    gradient, found = loss.gradient(), []
    jacobian = Linearization(loss.output, micro_batch.cuts, checks)
    for query in range(directions.count):
        vector = {
            n: _one(part, query).reshape(layout.shapes[n]) for n, part in directions.parts.items()
        }
        # The output may be NaN where no target counts, and so may its derivative.
        entries = torch.where(gradient == 0, 0, gradient * jacobian.times(vector))
        parts = _parts(loss, entries.to(like))
        found.append([part.sum_by_term(x).reshape(len(x), -1) for part, x in parts])
    columns = zip(parts, zip(*found, strict=True), strict=True)
    return torch.cat([_by_sample(part, torch.stack(rows)) for (part, _), rows in columns], 2)


def _parts(loss: BatchLoss, entries: Tensor) -> list[tuple[BatchLoss, Tensor]]:
    """The losses that this one adds up, as with several heads, each with its own entries."""
    if isinstance(loss, WeightedSum):
        return [(term.loss, own) for term, own in loss.split(entries)]
    return [(loss, entries)]


def _by_sample(loss: BatchLoss, rows: Tensor) -> Tensor:
    """(Q, R, t) values of the output's rows as (Q, N, T)."""
    owner = loss.owners()
    sizes, order = owner.bincount(minlength=loss.samples), owner.argsort(stable=True)
    slots = torch.arange(len(owner), device=owner.device) - (sizes.cumsum(0) - sizes)[owner[order]]
    terms = rows.new_zeros(len(rows), loss.samples, int(sizes.max()), rows.shape[2])
    terms[:, owner[order], slots] = rows[:, order]
    return terms.flatten(2)


def _one(part: Tensor | LowRank, query: int) -> Tensor:
    return part.left[query] @ part.right[query].T if isinstance(part, LowRank) else part[query]
