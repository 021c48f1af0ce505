"""Damping that differs from one parameter, or one block, to the next."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from camber.base.errors import InvalidArgument
from camber.linalg.derivatives import Scalar, constant, is_tracked
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.linalg.operator import Operator

Damping = Scalar | Mapping[str, Scalar]


def by_name(A: Operator, damping: Mapping[str, Any]) -> dict[str, Scalar]:
    """A checked scalar for each of the operator's parameters."""
    if A.column_layout is None or A.row_layout != A.column_layout:
        raise InvalidArgument(f"{A!r} is not over named parameters. Give one number as damping.")
    names = A.column_layout.shapes
    if set(damping) != set(names):
        raise InvalidArgument(
            f"damping needs one entry for each parameter. Missing: "
            f"{sorted(set(names) - set(damping))}. Unknown: {sorted(set(damping) - set(names))}."
        )
    return {name: A._scalar(f"The damping of {name}", damping[name]) for name in names}


def by_block(A: Operator, blocks: Sequence[KroneckerBlock], damping: Any) -> list[Scalar]:
    """A checked scalar for each block, from one for all, a dict by name, or one for each block."""
    if isinstance(damping, Mapping):
        named = by_name(A, damping)
        found = [_shared(block, named, damping) for block in blocks]
    elif isinstance(damping, list | tuple):
        if len(damping) != len(blocks):
            raise InvalidArgument(f"There are {len(damping)} dampings for {len(blocks)} blocks.")
        found = [A._scalar("damping", own) for own in damping]
    else:
        found = [A._scalar("damping", damping)] * len(blocks)
    for own in found:
        if constant(own) < 0:
            raise InvalidArgument(f"damping must be at least 0, not {constant(own)}.")
    return found


def _shared(block: KroneckerBlock, named: dict[str, Scalar], given: Mapping[str, Any]) -> Scalar:
    """Only a multiple of the identity keeps a block's eigenvectors."""
    weight, bias = block.runs[0].name, block.runs[-1].name
    # Two tensors of equal value would each need their own share of the gradient.
    is_plain = not (is_tracked(named[weight]) or is_tracked(named[bias]))
    if given[weight] is not given[bias] and not (is_plain and named[weight] == named[bias]):
        raise InvalidArgument(
            f"{weight} and {bias} share a block, and so need one damping: the same number, or the "
            'same tensor. Collect with bias="separate" to damp them apart.'
        )
    return named[weight]


def identity_blocks(A: Operator, values: Iterable[tuple[Run, Scalar]]) -> list[KroneckerBlock]:
    """Blocks that hold a multiple of the identity on each run, in the kind of arrays of `A`."""
    return [
        KroneckerBlock(
            run, value * A.xp.ones((1, run.length), dtype=A.dtype, device=A.device), None
        )
        for run, value in values
        if run.length
    ]
