"""JJᵀ and the dense GGN from factored gradients, in one backward pass for each output."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.capture.capture import Capture
from camber.capture.stacking import Stacker
from camber.curvature.outputs import column_count, outputs_only, unit_cotangents, visit_graphs
from camber.linalg.layout import Layout
from camber.objective.losses.base import BlockLoss
from camber.objective.objective import Objective
from camber.per_sample.pairing import Pairing
from camber.per_sample.stacked import Stacks
from camber.per_sample.workspace import Workspace
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan

Units = Callable[[MicroBatch, range], Iterable[Tensor]]
Side = tuple[Objective, Plan]

_MOST_CLASSES = 128  # Beyond this, a Jacobian's rows cost more than a product for each column.


def tangent_kernel(
    sides: Sequence[Side],
    outputs: str,
    units: Units = unit_cotangents,
    check: Callable[[Capture], None] = lambda capture: None,
) -> Tensor:
    """J Jᵀ for one objective from `outputs_only`, or J₁ J₂ᵀ for two. `outputs` is `Pairing`'s."""
    plan, widths = sides[0][1], set[int]()
    pairing = Pairing(Workspace(plan.like, plan.memory), outputs)
    counts = [objective.data.expected_samples() or 0 for objective, _ in sides]

    def visit(side: int, capture: Capture) -> None:
        check(capture)
        micro_batch = capture.micro_batch
        widths.add(columns := column_count(micro_batch))
        if outputs != "full" and len(widths) > 1:
            raise CamberError(
                f"outputs={outputs!r} needs the same number of outputs for all samples, not "
                f'{sorted(widths)}. Pad them to one length, or use outputs="full".'
            )
        counts[side] = max(counts[side], micro_batch.offset + micro_batch.samples)
        each = min(widths) ** {"full": 2, "diagonal": 1, "trace": 0}[outputs]
        require_fit(
            f"The kernel of {counts[0]:,} and {counts[-1]:,} samples with {columns:,} outputs",
            counts[0] * counts[-1] * each * plan.like.element_size(),
            'Use fewer samples, or outputs="trace".',
            budget=plan.memory,
        )
        stacker = Stacker(capture, columns, pairing.skip(micro_batch.samples, columns))
        for samples, stacks in stacker.pieces(partial(units, micro_batch, range(columns))):
            pairing.add(samples, columns, stacks)
            del stacks  # They must be gone before the next are made.

    def one_pass(side: int, **roles: bool) -> bool:
        objective, own = sides[side]
        pairing.start_pass(**roles)
        visit_graphs(objective, replace(own, ordered=True), partial(visit, side))
        return pairing.end_pass()

    is_complete = False
    while not is_complete:
        is_complete = one_pass(0, visits=len(sides) == 1)
        if len(sides) > 1:
            one_pass(1, holds=False)
    return pairing.result()


class _Unsuited(Exception):
    """The matrix must be formed from its products, which hold for every model."""


def _require_suited(capture: Capture) -> None:
    """Dropout masks depend on how batches are split, which may differ for the products."""
    micro_batch = capture.micro_batch
    if micro_batch.is_random or micro_batch.coupling or capture.router.slow:
        raise _Unsuited


def _attempt(passes: Sequence[Passes], compute: Callable[[], Tensor]) -> Tensor | None:
    """The result of `compute`, unless it needs what per-sample gradients cannot give.

    An operator's products need no separate samples, no convex loss, and less memory. They also
    report any fault of the objective itself, so a refusal here is not lost.
    """
    if any(own.objective.group is not None for own in passes):
        return None
    try:
        matrix = compute()
    except (_Unsuited, CamberError):
        return None
    return matrix if bool(matrix.sum().isfinite()) else None


def jacobian_product(passes: Sequence[Passes], shape: tuple[int, int]) -> Tensor | None:
    """J Jᵀ or J₁ J₂ᵀ for the passes of `Jacobian` operators, where this way is open."""
    if any(own.objective.loss is None for own in passes):  # Its rows need not be the logits.
        return None
    sides = [(outputs_only(own.objective), own.plan) for own in passes]
    matrix = _attempt(passes, partial(tangent_kernel, sides, "full", check=_require_suited))
    return matrix if matrix is not None and matrix.shape == shape else None


def summed_ggn(passes: Passes, layout: Layout) -> Tensor | None:
    """The GGN of the summed loss for the parameters in `layout`, where this way is open."""
    plan = replace(passes.plan, parameters={n: passes.plan.parameters[n] for n in layout.shapes})

    def columns(loss: BlockLoss) -> Iterable[Tensor]:
        for sign, column in loss.sqrt_hessian():
            if sign < 0:
                raise _Unsuited
            yield column

    def visit(matrix: Tensor, capture: Capture) -> None:
        _require_suited(capture)
        loss = capture.micro_batch.loss
        if not isinstance(loss, BlockLoss) or loss.bypass or loss.rank() > _MOST_CLASSES:
            raise _Unsuited
        if (count := loss.column_count()) > layout.size:
            raise _Unsuited
        for _, stacks in Stacker(capture, count).pieces(partial(columns, loss)):
            with torch.no_grad():
                _add_outer_products(matrix, layout, stacks, capture.workspace)

    def compute() -> Tensor:
        size = 3 * layout.size**2 * plan.like.element_size()
        require_fit("The dense GGN's blocks", size, "", budget=plan.memory)
        matrix = plan.like.new_zeros(layout.size, layout.size)
        visit_graphs(passes.objective, plan, partial(visit, matrix), is_part=True)
        return matrix.triu_().add_(matrix.triu(1).T)

    return _attempt([passes], compute)


class _Outer(NamedTuple):
    """Gradients s aᵀ, from (n, C, O) cotangents and (n, I) inputs, or with no inputs s itself."""

    cotangents: Tensor
    inputs: Tensor | None
    stride: tuple[int, ...]
    offset: int


def _add_outer_products(
    matrix: Tensor, layout: Layout, stacks: Stacks, workspace: Workspace
) -> None:
    """Adds Σ g gᵀ over samples and columns to the blocks on and above the diagonal."""
    if not stacks:
        return
    samples, columns = next(iter(stacks.values())).size
    views = [None if (own := stack.one_row()) is None else own[2] for stack in stacks.values()]
    dense = sum(
        layout.slices[name].stop - layout.slices[name].start
        for name, view in zip(stacks, views, strict=True)
        if view is None
    )
    sides = [min(view.size[1:]) for view in views if view is not None]
    each = columns * dense + layout.size * max(sides, default=0)
    for chunk in workspace.chunks(samples, each, cached=False):
        outers = []
        for name in filter(stacks.__contains__, layout.shapes):
            stack, start = stacks[name].take(chunk), layout.slices[name].start
            if (factors := stack.one_row()) is None:
                outers.append(_Outer(stack.rows(), None, (1, 0), start))
            else:
                cotangents, inputs, view = factors
                outers.append(_Outer(cotangents, inputs, view.stride[1:], start + view.offset))
        for left, right in combinations_with_replacement(outers, 2):
            block = _block(left, right)
            stride = (*(step * layout.size for step in left.stride), *right.stride)
            offset = left.offset * layout.size + right.offset
            matrix.as_strided(block.shape, stride, offset).add_(block)


def _block(left: _Outer, right: _Outer) -> Tensor:
    """(O, I, O', I'). The columns are summed before the inputs come in, which saves a factor C."""
    s, t, a, b = left.cotangents, right.cotangents, left.inputs, right.inputs
    if a is None and b is None:
        return (s.flatten(0, 1).T @ t.flatten(0, 1))[:, None, :, None]
    a, b = (s.new_ones(len(s), 1) if x is None else x for x in (a, b))
    summed = s.mT @ t
    if b.shape[1] <= a.shape[1] and summed[0].numel() < a.shape[1]:
        return torch.einsum("nopj,ni->oipj", summed[..., None] * b[:, None, None], a)
    if summed[0].numel() < b.shape[1]:
        return torch.einsum("nopi,nj->oipj", summed[..., None] * a[:, None, None], b)
    return torch.einsum("nop,nij->oipj", summed, a[:, :, None] * b[:, None])
