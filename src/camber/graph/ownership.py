"""Which rows of a tensor belong to which sample, found by experiment.

A cotangent is sent back twice: as it is, and with each sample's part scaled by a power of two of
its own. Such scaling is exact in floating point. So a row that belongs to one sample comes back
scaled by just that sample's factor, which names it; any other row serves several samples.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.graph.passing import after_hooks
from camber.objective.evaluation import Piece
from camber.objective.nodes import Node, kind, pull_back
from camber.objective.precision import noise_like, widened

Rows = tuple[Node, tuple[int, ...]]
"""A node, and the axes of its output that run over rows."""

_SKETCH = 4


@dataclass(frozen=True)
class Ownership:
    """Row r belongs to sample (r // inner) % N, unless an `index` lists each sample's rows.

    Attributes:
        index: (N, T) rows, filled up where `valid` is false.
        certain: Whether it also holds for rows that no cotangent reached in the experiment.
    """

    samples: int
    inner: int
    index: Tensor | None = None
    valid: Tensor | None = None
    certain: bool = True

    def is_identity(self, rows: int) -> bool:
        """Whether row n of so many is all that sample n has."""
        return self.index is None and rows == self.samples and self.inner == 1

    def has_blocks(self, blocks: int, rows: int) -> bool:
        """Whether block n, of so many equal ones, is all that sample n has of these rows."""
        return self.index is None and blocks == self.samples and rows == blocks * self.inner

    def group(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """A tensor whose first `axes` axes run over the rows, as (N, T, …)."""
        rest, rows = tensor.shape[axes:], math.prod(tensor.shape[:axes])
        if self.index is not None and self.valid is not None:
            picked = tensor.reshape(rows, *rest)[self.index.to(tensor.device)]
            missing = ~self.valid.to(tensor.device)
            return picked.masked_fill_(missing.view(*missing.shape, *[1] * len(rest)), 0)
        if rows != self.samples * self.inner:
            tensor = tensor.reshape(-1, self.samples, self.inner, *rest).transpose(0, 1)
        return tensor.reshape(self.samples, rows // self.samples, *rest)


def rows_first(tensor: Tensor, axes: tuple[int, ...], leading: int = 0) -> Tensor:
    if axes == tuple(range(len(axes))):
        return tensor
    return tensor.movedim(
        [leading + axis for axis in axes], [leading + i for i in range(len(axes))]
    )


def find_owners(piece: Piece, questions: Sequence[Rows]) -> list[Ownership | None]:
    """For each tensor its ownership, or `None` if some row serves several samples."""
    output, samples = piece.loss.output, piece.samples
    edges = {node: GradientEdge(node, 0) for node, _ in questions}
    half = any(node._input_metadata[0].dtype == torch.float16 for node in edges)
    base = 8 if half else 16  # half precision overflows early
    probe = noise_like(output, torch.Generator().manual_seed(0))

    def sketches(cotangent: Tensor) -> list[Tensor | None]:
        with after_hooks(edges, piece.hooks) as hooked:
            reached = pull_back([output], list(edges.values()), [cotangent])
        found = dict(zip(edges, reached, strict=True)) | hooked
        return [
            None if (g := found[node]) is None else _sketch(g, axes) for node, axes in questions
        ]

    with ExitStack() as stack:
        for node in piece.graph if piece.coupling else ():
            if "BatchNorm" in kind(node):  # rows stay in place, which "approximate" relies on
                stack.callback(node.register_hook(_pass_through).remove)
        plain, scaled, unit = sketches(probe), [], 1
        while unit < samples:
            digits = torch.arange(samples, device="cpu") // unit % base
            factors = 2.0 ** (digits // 2) * (1 - 2 * (digits % 2))
            scaled.append(sketches(probe * piece.loss.spread(factors).to(probe)))
            unit *= base
    coarsest = max((torch.finfo(n._input_metadata[0].dtype) for n in edges), key=lambda f: f.eps)
    return [
        _decode(plain[i], [run[i] for run in scaled], base, samples, coarsest, row_count(question))
        for i, question in enumerate(questions)
    ]


def row_count(rows: Rows) -> int:
    shape = rows[0]._input_metadata[0].shape
    return math.prod(shape[axis] for axis in rows[1])


def _pass_through(
    inputs: tuple[Tensor | None, ...], outputs: tuple[Tensor | None, ...]
) -> tuple | None:
    return None if inputs[0] is None else (outputs[0], *inputs[1:])


def _sketch(cotangent: Tensor, axes: tuple[int, ...]) -> Tensor:
    """(R, 4) random projections of the rows, which stand for them."""
    rows = rows_first(cotangent, axes)
    rows = widened(rows.reshape(math.prod(rows.shape[: len(axes)]), -1))
    directions = noise_like(
        rows.new_empty(rows.shape[1], _SKETCH), torch.Generator().manual_seed(1)
    )
    return (rows @ directions).div_(rows.shape[1] ** 0.5).cpu().double()


def _decode(
    plain: Tensor | None,
    scaled: list[Tensor | None],
    base: int,
    samples: int,
    precision: torch.finfo,
    rows: int,
) -> Ownership | None:
    if plain is None:
        plain = torch.zeros(rows, _SKETCH, dtype=torch.float64, device="cpu")
    underflow = 16 * precision.tiny * precision.eps
    size = plain.norm(dim=1)
    live, owner = size > 64 * underflow, torch.zeros_like(size, dtype=torch.long)
    for power, run in enumerate(scaled):
        run = torch.zeros_like(plain) if run is None else run
        ratio = torch.where(live, (run * plain).sum(1) / size.square(), 1)
        exponent = ratio.abs().log2().round().clamp(0, base // 2 - 1).nan_to_num()
        factor = torch.where(live, exponent.exp2() * ratio.sign(), 0)
        error = (run - factor[:, None] * plain).norm(dim=1)
        slack = torch.where(
            live, factor.abs() * (precision.eps**0.5 * size + underflow), 2**14 * underflow
        )
        if not bool((error <= slack).all()):
            return None
        owner += (2 * exponent.long() + (ratio < 0)) * base**power
    return _describe(owner, live, samples) if int(owner.max()) < samples else None


def _describe(owner: Tensor, live: Tensor, samples: int) -> Ownership:
    rows, found = len(owner), owner[live]
    places = live.nonzero()[:, 0]
    each = 0 if rows % samples else rows // samples
    sizes = [inner for inner in range(each, 0, -1) if each % inner == 0]
    fitting = [inner for inner in sizes if torch.equal(places // inner % samples, found)]
    counts = found.bincount(minlength=samples)
    if fitting:
        seen = int(counts.count_nonzero()) > samples // 2  # dead units may silence some samples
        return Ownership(samples, fitting[0], certain=len(fitting) == 1 and seen)
    valid = torch.arange(max(int(counts.max()), 1), device="cpu") < counts[:, None]
    index = torch.zeros_like(valid, dtype=torch.long)
    index[valid] = places[found.argsort(stable=True)]
    return Ownership(samples, 0, index, valid, certain=bool(live.all()))
