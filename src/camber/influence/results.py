"""What becomes of scores as they stream past: all are kept, or the best few."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError
from camber.influence.directions import take
from camber.linalg.arrays import device
from camber.linalg.layout import Array

Gather = Callable[[Array], list[Array]]


class Top(NamedTuple):
    """The extreme scores of each query, the most extreme first.

    Attributes:
        values: (Q, k) scores.
        indices: (Q, k) positions in the training data.
    """

    values: Array
    indices: Array


class Table:
    """Keeps all scores.

    Args:
        empty: The (Q, 0, …) scores of no sample.
    """

    def __init__(self, empty: Array) -> None:
        self._positions, self._blocks = [np.zeros(0, np.int64)], [empty]

    def add(self, positions: np.ndarray, scores: Array) -> None:
        self._positions.append(positions)
        self._blocks.append(scores)

    def result(self, scale: float, start: int, size: int, gather: Gather) -> Array:
        """(Q, size, …), with zeros at the positions that no sample has."""
        own, self._blocks = join(self._blocks, 1), []
        xp = array_namespace(own)
        found = np.concatenate(gather(np.concatenate(self._positions) + start))
        blocks = gather(own)
        if len(found) < size:
            shape = (own.shape[0], 1, *own.shape[2:])
            blocks.append(xp.zeros(shape, dtype=own.dtype, device=device(own)))
        columns = np.full(size, len(found))
        columns[found] = np.arange(len(found))
        return require_finite(take(join(blocks, 1), columns, 1) * scale)


class Ranking:
    """Keeps the k largest or smallest scores of each query. Of equal ones, the first stays."""

    def __init__(self, empty: Array, k: int, largest: bool) -> None:
        self._xp, self._k, self._largest = array_namespace(empty), k, largest
        self._top = Top(empty, self._indices(np.zeros(0, np.int64), empty))
        self._sum = self._xp.sum(empty)  # A NaN anywhere must not be lost in the sorting.

    def _indices(self, positions: np.ndarray, scores: Array) -> Array:
        xp = self._xp
        return xp.broadcast_to(xp.asarray(positions, device=device(scores)), scores.shape)

    def add(self, positions: np.ndarray, scores: Array) -> None:
        self._sum = self._sum + self._xp.sum(0 * scores)
        self._top = self._best([self._top, Top(scores, self._indices(positions, scores))])

    def _best(self, candidates: Sequence[Top]) -> Top:
        xp = self._xp
        values, indices = (xp.concat(list(x), axis=1) for x in zip(*candidates, strict=True))
        order = xp.argsort(values, axis=1, descending=self._largest)[:, : self._k]
        return Top(*(xp.take_along_axis(x, order, axis=1) for x in (values, indices)))

    def result(self, scale: float, start: int, size: int, gather: Gather) -> Top:
        require_finite(self._xp.stack(gather(self._sum)))
        values, indices = gather(self._top.values), gather(self._top.indices + start)
        best = self._best(list(map(Top, values, indices)))
        return Top(best.values * scale, best.indices)


def join(blocks: list[Array], axis: int) -> Array:
    """Concatenates scores. A third axis, of terms, is first filled with zeros to one length."""
    xp = array_namespace(*blocks)
    blocks = [block for block in blocks if block.shape[axis]] or blocks[:1]
    longest = max(block.shape[-1] for block in blocks)

    def padded(block: Array) -> Array:
        if block.ndim < 3 or block.shape[2] == longest:
            return block
        shape = (*block.shape[:2], longest - block.shape[2])
        return xp.concat([block, xp.zeros(shape, dtype=block.dtype, device=device(block))], axis=2)

    return blocks[0] if len(blocks) == 1 else xp.concat(list(map(padded, blocks)), axis=axis)


def no_scores(like: Array, *shape: int) -> Array:
    return array_namespace(like).zeros(shape, dtype=like.dtype, device=device(like))


def require_finite(scores: Array) -> Array:
    xp = array_namespace(scores)
    if not xp.all(xp.isfinite(scores)):
        raise CamberError(
            "Some scores are not finite, although the losses are. Some operation has no finite "
            "derivative on a sample (a root or a norm at zero), or overflows."
        )
    return scores
