"""Many cotangents in one backward pass.

PyTorch has two ways, each with its faults. `torch.vmap` batches the most operations, but a few
wrongly or with a copy for each vector, and a gradient that is retained under it breaks every later
pass. `is_grads_batched` loops over most operations, and crashes where Python reads `.data`.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from camber.objective.nodes import Graph, is_custom, kind, pull_back, walk
from camber.objective.precision import coarsest, uniform, widened

Linear = Callable[[Tensor], dict[int, Tensor]]

# Found by comparing with plain passes, on PyTorch's sample inputs for 540 operations.
WRONG_UNDER_VMAP = frozenset({"Cdist", "Roll"})
_COPIES_MATRICES = re.compile("[Bb]mm|Linalg|Solve|Cholesky|Ormqr")


class Hooks(Enum):
    """What is known of a graph's hooks and retained gradients, which the graph does not show."""

    NONE = auto()
    SEEN = auto()
    UNKNOWN = auto()  # the user built it


def quiet_vmap(function: Linear, vectors: Tensor) -> dict[int, Tensor]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.vmap(function)(vectors)


def checked_vmap(function: Linear, vectors: Tensor) -> dict[int, Tensor] | None:
    """`torch.vmap`, or `None` if a plain call on a random sum of the vectors disagrees with it.

    This guards against faults of other versions and devices, unless larger terms hide them.
    """
    found = quiet_vmap(function, vectors)
    weights = 1 + uniform((len(vectors),), widened(vectors[:0]), torch.Generator().manual_seed(0))
    weights[::2] *= -1

    def summed(rows: Tensor) -> Tensor:
        return torch.tensordot(weights.to(rows), rows, 1)

    for key, plain in function(summed(widened(vectors)).to(vectors)).items():
        rows = widened(found[key])
        if not (summed(rows) - plain).norm() <= torch.finfo(plain.dtype).eps ** 0.5 * rows.norm():
            return None
    return found


def _suits_vmap(graph: Graph) -> bool:
    """For built-in nodes. Half precision is too coarse for the check."""
    kinds = set(map(kind, graph))
    is_risky = kinds & WRONG_UNDER_VMAP or any(map(_COPIES_MATRICES.search, kinds))
    return not is_risky and coarsest(graph).itemsize >= 4


def pull_back_many(
    output: Tensor, inputs: Sequence[Any], cotangents: Tensor, hooks: Hooks
) -> list[Tensor | None]:
    """`pull_back` for cotangents with a leading axis of k vectors, which the results have too."""

    def reached(cotangent: Tensor) -> dict[int, Tensor]:
        found = pull_back([output], inputs, [cotangent])
        return {index: gradient for index, gradient in enumerate(found) if gradient is not None}

    if len(cotangents) > 2 and hooks is not Hooks.SEEN:
        with suppress(RuntimeError):  # it cannot be batched; a true failure recurs in the loop
            if hooks is Hooks.NONE:
                graph = walk(output)
                if any(map(is_custom, graph)):  # it may hold anything, so vmap only tries it
                    quiet_vmap(reached, cotangents[:1])  # raises where the other way would crash
                elif _suits_vmap(graph) and (found := checked_vmap(reached, cotangents)):
                    return [found.get(index) for index in range(len(inputs))]
            return pull_back([output], inputs, [cotangents], batched=True)
    rows = [pull_back([output], inputs, [cotangent]) for cotangent in cotangents]
    return [None if c[0] is None else torch.stack(c) for c in zip(*rows, strict=True)]


def pull_back_each(
    output: Tensor, inputs: Sequence[Any], cotangents: Sequence[Tensor]
) -> list[list[Tensor | None]]:
    """`pull_back` for each of a few cotangents, in one pass, on a graph without Python code."""
    if len(cotangents) > 1:
        with suppress(RuntimeError):
            found = pull_back([output], inputs, [torch.stack(list(cotangents))], batched=True)
            return [[None if g is None else g[i] for g in found] for i in range(len(cotangents))]
    return [pull_back([output], inputs, [cotangent]) for cotangent in cotangents]
