"""One Kronecker operator for a weighted sum of several.

A sum of Kronecker products is no Kronecker product. As for the uses of a tied weight, each block is
the product that has the same partial traces as the sum.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import InvalidArgument
from camber.linalg.derivatives import is_tracked
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.assembly import nearest_product
from camber.linalg.kronecker.block import KroneckerBlock, Run


def kronecker_sum(terms: Sequence[tuple[Any, KroneckerOperator]]) -> KroneckerOperator:
    """Takes each operator with its weight."""
    operators = [K * weight for weight, K in terms]
    if len(operators) == 1:
        return operators[0]
    if any(is_tracked(weight) for weight, _ in terms):
        raise InvalidArgument(
            "The Kronecker factors of a sum are not differentiable in its weights. Detach those."
        )
    # A term that does not reach a parameter has no say in the form of its block.
    parts = [part for K in operators for part in K.parts if part.trace() != 0]
    partners: dict[str, set[tuple[Run, ...]]] = {}
    for part in parts:
        for run in part.runs:
            partners.setdefault(run.name, set()).add(part.runs)
    alike: dict[tuple[Run, ...], list[KroneckerBlock]] = {}
    for part in parts:
        # A bias stays joined with its weight only if that holds in all terms.
        rivals = (runs for run in part.runs for runs in partners[run.name] if runs != part.runs)
        is_parted = part.bias is not None and any(set(runs) & set(part.runs) for runs in rivals)
        for own in map(part.without_partner, part.runs) if is_parted else [part]:
            assert own is not None
            alike.setdefault(own.runs, []).append(own)
    return _covering([b for own in alike.values() if (b := _merged(own)) is not None], operators)


def _covering(blocks: list[KroneckerBlock], terms: list[KroneckerOperator]) -> KroneckerOperator:
    """A parameter that the blocks do not cover exactly once gets the diagonal of the sum."""
    layout = terms[0].layout

    def is_tiled(name: str) -> bool:
        ends = sorted((r.start, r.stop) for b in blocks for r in b.runs if r.name == name)
        size = layout.slices[name].stop - layout.slices[name].start
        return [0, *(stop for _, stop in ends)] == [*(start for start, _ in ends), size]

    while lost := [b for b in blocks if not all(is_tiled(run.name) for run in b.runs)]:
        blocks = [block for block in blocks if block not in lost]
    for name in [name for name in layout.shapes if not is_tiled(name)]:
        diagonal = torch.stack([K.diagonal()[name].flatten() for K in terms]).sum(0, keepdim=True)
        blocks.append(KroneckerBlock(Run(name, 0, diagonal.numel()), diagonal, None))
    blocks.sort(key=lambda block: layout.slices[block.run.name].start + block.run.start)
    return KroneckerOperator(layout, blocks)


def _places(block: KroneckerBlock) -> Tensor:
    """(G, O, I) which entry of the block's runs each of its entries is."""
    lengths = [run.length for run in block.runs]
    return block.to_matrices(*torch.arange(sum(lengths), device="cpu").split(lengths))


def _merged(blocks: list[KroneckerBlock]) -> KroneckerBlock | None:
    """One block for several on the same runs, unless they factor those in different ways."""
    first, places, pairs = blocks[0], _places(blocks[0]), []
    if len(blocks) == 1:
        return first
    for block in blocks:
        output, own = block.output.array, _places(block)
        input = block.input.array if block.input else output.new_ones(len(output), 1)
        if torch.equal(own, places):
            pairs.append((output, input))
        elif torch.equal(own.mT, places):
            pairs.append((input, output))
        else:
            return None
    groups = [
        nearest_product([(b[g, None], a[g, None]) for b, a in pairs]) for g in range(len(places))
    ]
    output, input = (torch.cat(side) for side in zip(*groups, strict=True))
    if places.shape[2] == 1 and first.input is None:  # This sum is exact, and needs one factor.
        scale = input.view(-1, *[1] * (output.ndim - 1))
        return KroneckerBlock(first.run, output * scale, None, arrangement=first.arrangement)
    return KroneckerBlock(first.run, output, input, arrangement=first.arrangement, bias=first.bias)
