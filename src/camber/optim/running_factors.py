"""Moving averages of Kronecker factors, kept as values that any checkpoint can hold."""

from dataclasses import astuple
from functools import cache
from typing import Any

import torch
from torch import Tensor

from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run
from camber.linalg.layout import Layout

Block = dict[str, Any]
"""`place`: where it lies. `factors`: B and A. `count`: the batches in their average."""


def averaged(old: list[Block], new: KroneckerOperator, decay: float) -> list[Block]:
    """The running blocks after one more batch.

    A block that is new, or that has changed its form, starts afresh. One that the batch did not
    reach, such as an idle expert's, stays as it was.
    """

    @cache  # factors that several blocks share stay shared
    def blend(before: Tensor | None, now: Tensor | None, count: int) -> Tensor | None:
        if before is None or now is None:
            return None
        return torch.lerp(before, now, max(1 - decay, 1 / count))  # a plain mean at first

    earlier, idle = {form(block): block for block in old}, _idle(old, new)
    blocks, covered = list(idle), {name for block in idle for name in _names(block)}
    for block in map(_plain, new.parts):
        if _names(block) & covered:
            continue
        if (before := earlier.get(form(block))) is not None:
            count = block["count"] = before["count"] + 1
            pairs = zip(before["factors"], block["factors"], strict=True)
            block["factors"] = [blend(*pair, count) for pair in pairs]
        blocks.append(block)
    return blocks


def form(block: Block) -> tuple:
    """What two blocks must have in common to be averaged."""
    shapes = (None if f is None else (f.shape, f.dtype) for f in block["factors"])
    return block["place"], *shapes


def as_operator(blocks: list[Block], layout: Layout) -> KroneckerOperator:
    def part(block: Block) -> KroneckerBlock:
        run, bias, arrangement = block["place"]
        return KroneckerBlock(
            Run(*run),
            *block["factors"],
            bias=bias and Run(*bias),
            arrangement=arrangement and Arrangement(*arrangement),
        )

    return KroneckerOperator(layout, map(part, blocks))


def _plain(part: KroneckerBlock) -> Block:
    arrangement = part.arrangement and tuple(map(tuple, astuple(part.arrangement)))
    return {
        "place": (astuple(part.run), part.bias and astuple(part.bias), arrangement),
        "factors": [part.output.array, part.input and part.input.array],
        "count": 1,
    }


def _names(block: Block) -> set[str]:
    return {run[0] for run in block["place"][:2] if run}


def _idle(old: list[Block], new: KroneckerOperator) -> list[Block]:
    """The old blocks of parameters that have no curvature in the new batch."""
    reached = {run.name for part in new.parts if part.trace() != 0 for run in part.runs}
    idle = new.layout.shapes.keys() - reached
    # A weight and its bias stay or go together.
    while tied := [names for names in map(_names, old) if names & idle and names - idle]:
        idle = idle.difference(*tied)
    return [block for block in old if _names(block) <= idle]
