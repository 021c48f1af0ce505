"""Inner products of Q directions with the factored gradients of N samples.

They are linear in the gradient, so each use of a parameter is taken alone.
"""

import torch
from torch import Tensor

from camber.influence.directions import Directions, LowRank
from camber.per_sample.factored import Factored
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.linear import Linear
from camber.per_sample.lookup import Lookup
from camber.per_sample.views import StridedView


class Products:
    """Takes the directions over. Each is stored once, in the layout that its first use reads."""

    def __init__(self, directions: Directions) -> None:
        self._count, self._parts = directions.count, directions.parts
        self._views: dict[str, StridedView] = {}

    def __call__(self, name: str, gradient: SampleGradient) -> Tensor:
        """(Q, N)."""
        part, shape, samples = self._parts[name], gradient.shape, gradient.samples
        first, *others = (
            _low_rank(use, part, shape, samples)
            if isinstance(part, LowRank)
            else _dense(use, self._arranged(name, use.view, shape), samples)
            for use in gradient.uses
        )
        return sum(others, first)

    def _arranged(self, name: str, view: StridedView, shape: tuple[int, ...]) -> Tensor:
        """The (Q, *view.size) entries that a use reads."""
        stack = self._parts[name]
        if name not in self._views:
            stack = self._parts[name] = stack.contiguous()
            is_whole = view.is_slice and view.entries == stack[0].numel()
            self._views[name] = view if is_whole else StridedView.whole(shape)
            stack = self._parts[name] = self._views[name].within(stack, 1).contiguous()
        if view == self._views[name]:
            return stack
        return view.within(self._views[name].expand(stack, shape, 1).contiguous(), 1)


def _dense(use: Factored, stack: Tensor, samples: int) -> Tensor:
    count = len(stack)
    if isinstance(use, Lookup) and len(use.view.size) == 2:
        chunks = use.workspace.chunks(samples, count * use.cotangents[0].numel())
        found = [
            torch.linalg.vecdot(stack[:, use.inputs[c]].flatten(2), use.cotangents[c].flatten(1))
            for c in chunks
        ]
    elif isinstance(use, Linear) and 1 in (count, use.cotangents.shape[1]):
        matrices = stack.reshape(count, *use.cotangents.shape[2:], -1)
        chunks = use.inputs.chunks(use.workspace)
        found = [_bilinear(use, use.cotangents[c], matrices, use.inputs[c]) for c in chunks]
    else:
        # Each chunk reads all the directions, so many of them call for large chunks.
        chunks = use.workspace.chunks(samples, use.working_entries, cached=count < 8)
        rows = stack.reshape(count, -1)
        found = [rows @ use.materialize(c).reshape(c.stop - c.start, -1).T for c in chunks]
    return found[0] if len(found) == 1 else torch.cat(found, 1)


def _bilinear(use: Linear, cotangents: Tensor, matrices: Tensor, inputs: Tensor) -> Tensor:
    """Σₜ sₜᵀ V aₜ for (Q, G, O, I) matrices V, without forming the gradients."""
    samples, found = len(inputs), []
    left, right = (x.flatten(0, 1).transpose(0, 1) for x in (cotangents, inputs))  # (G, R, ·)
    is_wide = matrices.shape[3] >= matrices.shape[2]
    for chunk in use.workspace.chunks(len(matrices), min(left.numel(), right.numel())):
        own = matrices[chunk]
        if not is_wide:
            products = (left @ own).mul_(right)
        elif len(left) > 1:
            products = (right @ own.mT).mul_(left)
        else:  # One large product is faster than a batch of them.
            products = (own.flatten(0, 2) @ right[0].T).view(*own.shape[:3], -1).mT
            products = products.mul_(left.mT.contiguous().mT)
        found.append(products.sum((1, 3)).view(len(own), samples, -1).sum(2))
    return torch.cat(found)


def _low_rank(use: Factored, part: LowRank, shape: tuple[int, ...], samples: int) -> Tensor:
    (count, height, rank), width = part.left.shape, part.right.shape[1]
    if isinstance(use, Lookup) and use.view == StridedView.whole((height, width)):
        chunks = use.workspace.chunks(samples, 2 * count * rank * use.inputs.shape[1])
        pairs = (
            (part.left[:, use.inputs[c]], _times(use.cotangents[c], part.right)) for c in chunks
        )
        return torch.cat([(left * right).sum((2, 3)) for left, right in pairs], 1)
    if isinstance(use, Linear) and (sides := _sides(use.view, part)) is not None:
        rows = use.cotangents.shape[1]
        factored = samples * rows * count * rank * (height + width)
        if factored < (samples * (rows + count) + count * rank) * height * width:
            each = 2 * count * rank * rows + use.inputs.copied_entries
            pairs = (
                (_times(use.cotangents[c], sides[0]), _times(use.inputs[c], sides[1]))
                for c in use.workspace.chunks(samples, each)
            )
            return torch.cat([(left * right).sum((2, 3)) for left, right in pairs], 1)
    stacks = (
        (part.left[chunk] @ part.right[chunk].mT).view(-1, *shape)
        for chunk in use.workspace.chunks(count, height * width, cached=False)
    )
    return torch.cat([_dense(use, use.view.within(stack, 1), samples) for stack in stacks])


def _sides(view: StridedView, part: LowRank) -> tuple[Tensor, Tensor] | None:
    """The factors for a use's outputs and inputs, if it reads the matrix or its transpose."""
    height, width = part.left.shape[1], part.right.shape[1]
    if view == StridedView((1, height, width), (0, width, 1), 0):
        return part.left, part.right
    if view == StridedView((1, width, height), (0, 1, width), 0):
        return part.right, part.left
    return None


def _times(rows: Tensor, factors: Tensor) -> Tensor:
    """(n, T, 1, W) rows times (Q, W, r) factors, as (Q, n, T, r)."""
    return torch.einsum("ntw,qwr->qntr", rows[:, :, 0], factors)
