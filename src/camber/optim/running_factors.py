"""The running Kronecker factors of `KFAC`, as plain values that any checkpoint can hold."""

from dataclasses import astuple
from typing import Any

from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run, moving_averages

Stored = dict[str, Any]
"""A block. `place` is its run, bias and arrangement, `factors` is [B, A], and `count` is the number
of batches in their average. Checkpoints hold these keys, so they never change."""


def averaged(old: list[Stored], new: KroneckerOperator, decay: float) -> list[Stored]:
    """The running blocks after one more batch.

    A block that is new, or that has changed its form, starts afresh. One that the batch did not
    reach, such as an idle expert's, stays as it was.
    """
    idle = _idle(old, new)
    skipped = {name for stored in idle for name in _names(stored)}
    earlier = {as_block(s).form: s for s in old if s["factors"][0].dtype == new.dtype}
    parts = [part for part in new.parts if skipped.isdisjoint(run.name for run in part.runs)]
    known = [(earlier[part.form], part) for part in parts if part.form in earlier]
    counts = [stored["count"] + 1 for stored, _ in known]
    # The first batches get equal weights, until `decay` would forget faster than that.
    decays = [min(float(decay), 1 - 1 / count) for count in counts]
    blocks = moving_averages([(as_block(s), p, d) for (s, p), d in zip(known, decays, strict=True)])
    fresh = [_stored(part, 1) for part in parts if part.form not in earlier]
    return [*idle, *map(_stored, blocks, counts), *fresh]


def as_block(stored: Stored) -> KroneckerBlock:
    run, bias, arrangement = stored["place"]
    return KroneckerBlock(
        Run(*run),
        *stored["factors"],
        bias=bias and Run(*bias),
        arrangement=arrangement and Arrangement(*arrangement),
    )


def _stored(block: KroneckerBlock, count: int) -> Stored:
    arrangement = block.arrangement and tuple(map(tuple, astuple(block.arrangement)))
    return {
        "place": (astuple(block.run), block.bias and astuple(block.bias), arrangement),
        "factors": [block.output.array, block.input and block.input.array],
        "count": count,
    }


def _names(stored: Stored) -> set[str]:
    return {run[0] for run in stored["place"][:2] if run}


def _idle(old: list[Stored], new: KroneckerOperator) -> list[Stored]:
    """The old blocks of parameters that have no curvature in the new batch."""
    reached = {run.name for part in new.parts if part.trace() != 0 for run in part.runs}
    idle = new.layout.shapes.keys() - reached
    # A weight and its joint bias are idle only if both are.
    while tied := [names for names in map(_names, old) if names & idle and names - idle]:
        idle = idle.difference(*tied)
    return [stored for stored in old if _names(stored) <= idle]
