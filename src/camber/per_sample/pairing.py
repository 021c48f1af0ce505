"""The inner products of all pairs of per-sample gradients, in bounded memory."""

import math
from typing import NamedTuple

from torch import Tensor

from camber.per_sample.stacked import Form, Stacks, joined
from camber.per_sample.workspace import Workspace

_GROUP_ROWS = 512  # Enough that a product of two groups costs more than calling it.


class _Group(NamedTuple):
    """Consecutive samples, from the result's row `start` on."""

    start: int
    samples: int
    columns: int
    stacks: Stacks


class Pairing:
    """Holds as many samples as fit, and pairs them with others that go by.

    A further pass does the same for the samples that did not fit. Samples are first joined into
    groups, so the number of products does not depend on how small the batches are.

    Args:
        outputs: With `"full"`, each of a sample's C columns is a row of the result. With
            `"diagonal"` a column meets only the same column, and `"trace"` adds those products.

    Attributes:
        rows: How many rows this pass has seen.
    """

    def __init__(self, workspace: Workspace, outputs: str = "full") -> None:
        self._workspace, self._outputs = workspace, outputs
        self._blocks: list[tuple[int, int, Tensor]] = []  # Each has its first row and column.
        self._held: list[_Group] = []
        self._waiting: list[_Group] = []
        self._widths: dict[tuple[str, Form], int] = {}  # The entries of a waiting sample.
        self._held_entries = self._next = 0  # `_next` is the first row that was never held.
        self.start_pass()

    def start_pass(self, *, holds: bool = True, visits: bool = True) -> None:
        """One set of samples does both. Of two sets, the first is held and the second visits."""
        self._holds, self._visits, self.rows = holds, visits, 0
        if holds:
            self._held, self._held_entries = [], 0

    def end_pass(self) -> bool:
        """Whether all the rows of this pass have been held by now."""
        self._flush()
        return self._next == self.rows

    def skip(self, samples: int, columns: int) -> int:
        """Passes over those of the next samples that are not needed, and returns how many."""
        height, skipped = self._height(columns), 0
        if self._holds:
            waiting = sum(group.samples * self._height(group.columns) for group in self._waiting)
            is_full = not self._visits and self._next + waiting < self.rows
            skipped = samples if is_full else min(max(self._next - self.rows, 0) // height, samples)
        self.rows += skipped * height
        return skipped

    def add(self, samples: int, columns: int, stacks: Stacks) -> None:
        """Takes the next samples."""
        height, chunk = self._height(columns), self._workspace.chunk_entries()
        rows = min(_GROUP_ROWS, math.isqrt(chunk * height // columns))
        most, widths = max(rows // height, 1), _widths(stacks)
        for start in range(0, samples, most):
            count = min(most, samples - start)
            padded = {key: max(size, self._widths.get(key, 0)) for key, size in widths.items()}
            total = count + sum(group.samples for group in self._waiting)
            is_alike = not self._waiting or self._waiting[0].columns == columns
            if (
                total > most
                or total * sum((self._widths | padded).values()) > chunk
                or not is_alike
            ):
                self._flush()
            self._widths |= padded if self._waiting else widths
            part = slice(start, start + count)
            own = stacks if count == samples else {n: x.take(part) for n, x in stacks.items()}
            self._waiting.append(_Group(self.rows, count, columns, own))
            self.rows += count * height
        if samples > most or samples * sum(widths.values()) > chunk:
            self._flush()

    def _height(self, columns: int) -> int:
        return columns if self._outputs == "full" else 1

    def _flush(self) -> None:
        waiting, self._waiting, self._widths = self._waiting, [], {}
        if not waiting:
            return
        group = waiting[0]._replace(
            samples=sum(own.samples for own in waiting),
            stacks=joined([(own.samples, own.stacks) for own in waiting]),
        )
        del waiting
        entries = group.samples * sum(_widths(group.stacks).values())
        room = self._workspace.memory // (3 * self._workspace.like.element_size())
        fits = not self._held or self._held_entries + entries <= room
        if self._holds and group.start == self._next and fits:
            self._held.append(group)
            self._held_entries += entries
            self._next += group.samples * self._height(group.columns)
        for held in self._held if self._visits else ():
            self._blocks.append((held.start, group.start, self._block(held, group)))

    def _block(self, left: _Group, right: _Group) -> Tensor:
        """(rows, rows), with a last axis C for the diagonal."""
        heights = self._height(left.columns), self._height(right.columns)
        shape = left.columns // heights[0], left.samples, heights[0], right.samples, heights[1]
        block = self._workspace.like.new_zeros(shape)
        for name, stack in left.stacks.items():
            if name in right.stacks:
                stack.add_inner(right.stacks[name], block)
        block = block.view(len(block), left.samples * heights[0], -1)
        if left is right:  # The two sides may have rounded differently.
            block = (block + block.mT).div_(2)
        if self._outputs == "diagonal":
            return block.permute(1, 2, 0)
        return block[0] if len(block) == 1 else block.sum(0)

    def result(self) -> Tensor:
        """The whole matrix, after the last pass. It uses the blocks up."""
        self._held = []
        trailing = self._blocks[0][2].shape[2:] if self._blocks else ()
        matrix = self._workspace.like.new_empty(self._next, self.rows, *trailing)
        while self._blocks:
            row, column, block = self._blocks.pop()
            rows, columns = slice(row, row + len(block)), slice(column, column + block.shape[1])
            matrix[rows, columns] = block
            if self._holds and row != column:
                matrix[columns, rows] = block.transpose(0, 1)
        return matrix


def _widths(stacks: Stacks) -> dict[tuple[str, Form], int]:
    return {
        (name, form): own.entries_each
        for name, stack in stacks.items()
        for form, own in stack.parts.items()
    }
