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
    owner, gradient = loss.owners(), loss.gradient()
    jacobian, rows = Linearization(loss.output, checks), []
    for query in range(directions.count):
        vector = {
            n: _one(part, query).reshape(layout.shapes[n]) for n, part in directions.parts.items()
        }
        # The output may be NaN where no target counts, and so may its derivative.
        entries = torch.where(gradient == 0, 0, gradient * jacobian.times(vector))
        rows.append(loss.sum_by_term(entries.to(like)).reshape(len(owner), -1))
    sizes, order = owner.bincount(minlength=loss.samples), owner.argsort(stable=True)
    slots = torch.arange(len(owner), device=owner.device) - (sizes.cumsum(0) - sizes)[owner[order]]
    terms = like.new_zeros(len(rows), loss.samples, int(sizes.max()), rows[0].shape[1])
    terms[:, owner[order], slots] = torch.stack(rows)[:, order]
    return terms.flatten(2)


def _one(part: Tensor | LowRank, query: int) -> Tensor:
    return part.left[query] @ part.right[query].T if isinstance(part, LowRank) else part[query]
