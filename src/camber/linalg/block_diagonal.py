"""Block-diagonal operators."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from camber.base.errors import InvalidArgument
from camber.linalg.algebra import Derived, Restricted
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator


class BlockDiagonal(Derived):
    """Square operators along the diagonal, and zeros elsewhere.

    Args:
        parts: The operators, for consecutive slices of the flat vector.
        layout: The parameters that they cover together.

    Attributes:
        parts: As given.
        runs: The size of each part.
    """

    def __init__(self, parts: Sequence[Operator], layout: Layout) -> None:
        self.parts = list(parts)
        self.runs = [part.shape[0] for part in parts]
        if (
            not parts
            or sum(self.runs) != layout.size
            or any(A.shape[0] != A.shape[1] for A in parts)
        ):
            raise InvalidArgument(
                f"The blocks must be square and cover all {layout.size} entries, but their shapes "
                f"are {[part.shape for part in parts]}."
            )
        super().__init__(
            self.parts,
            (layout.size, layout.size),
            symmetric=all(part.symmetric for part in parts),
            rows=layout,
            columns=layout,
        )
        self._layout = layout
        self._spans = [slice(*ends) for ends in pairwise(accumulate(self.runs, initial=0))]

    @cached_property
    def blocks(self) -> dict[str, Operator]:
        """The diagonal block of each parameter, by name."""
        return {name: self.block(name) for name in self._layout.shapes}

    def _matmat(self, V: Array) -> Array:
        pairs = zip(self.parts, self._spans, strict=True)
        return self.xp.concat([self._own(part @ V[span]) for part, span in pairs])

    def _rmatmat(self, U: Array) -> Array:
        pairs = zip(self.parts, self._spans, strict=True)
        return self.xp.concat([self._own(part.T @ U[span]) for part, span in pairs])

    def _block(self, rows: Layout, columns: Layout) -> Operator:
        chosen = [self._layout.slices[name] for name in rows.shapes]
        inside = [
            part
            for part, span in zip(self.parts, self._spans, strict=True)
            if any(run.start <= span.start and span.stop <= run.stop for run in chosen)
        ]
        if rows != columns or not inside or sum(A.shape[0] for A in inside) != rows.size:
            return super()._block(rows, columns)
        if len(inside) == 1 and inside[0].row_layout == rows:
            return inside[0]
        return BlockDiagonal(inside, rows)


def row_slices(shape: tuple[int, ...], split: int) -> list[slice]:
    """At most `split` slices of a flattened tensor, divided along axis 0 as `torch.chunk` does.

    All but the last have the same number of rows: 10 rows in 3 slices are 4, 4 and 2.
    """
    rows, size = (shape[0] if shape else 1), math.prod(shape)
    if size == 0:
        return [slice(0, 0)]
    step = math.ceil(rows / split) * (size // rows)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def diagonal_blocks(operator: Operator, layout: Layout, split: int) -> BlockDiagonal:
    """The diagonal blocks of an operator, with each parameter in at most `split` of them."""
    parts: list[Operator] = []
    for name, shape in layout.shapes.items():
        chosen = layout.select(name)
        block = operator._block(chosen, chosen)
        spans = row_slices(shape, split)
        parts += [block] if len(spans) == 1 else [Restricted(block, [s], [s]) for s in spans]
    return BlockDiagonal(parts, layout)
