"""Hessian backpropagation through a whole objective: a block-diagonal operator."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.base.float32 import in_full_float32
from camber.hbp.factors import Factors
from camber.hbp.operators import BackpropagatedHessian, Options, finite, sub_blocks
from camber.hbp.passes import ChainPasses
from camber.hbp.recursion import backpropagate
from camber.linalg.block_diagonal import BlockDiagonal, row_slices
from camber.linalg.derivatives import differentiable_product
from camber.linalg.kronecker.block import KroneckerBlock
from camber.linalg.operator import Operator
from camber.objective.objective import Objective
from camber.runtime.graph_cache import GraphCache
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Sums

# The memory of a forward graph with the graphs of its stages' derivatives, relative to its own.
_KEPT_FACTOR = 3


@in_full_float32
def curvature(
    objective: Objective,
    *,
    residual: str = "exact",
    average_input: str | None = None,
    average_params: str | None = None,
    split: int = 1,
) -> BlockDiagonal:
    """The diagonal blocks of an objective's curvature, by Hessian backpropagation.

    Args:
        objective: Its penalty does not enter.
        residual: `"exact"` for the Hessian, `"zero"` for the GGN, and `"clip"` or `"abs"` for a
            positive curvature (Chen et al. 2018).
        average_input: `None`, `"outer"` or `"mean"`, as for `backward_hessian`. Averages are
            taken batch by batch.
        average_params: The same for the blocks.
        split: Divide each block by output rows into at most this many independent sub-blocks, as
            `torch.chunk` does.

    Returns:
        An operator with each parameter's block in `.blocks`. With averages, those of linear
        layers are Kronecker operators.
    """
    return Curvature(_Blocks(objective, Options(residual, average_input, average_params, split)))


class _Blocks:
    """The blocks, summed over the data. Kronecker blocks are computed at once, products on demand.

    Attributes:
        kronecker: The blocks that have factors, by parameter name.
    """

    def __init__(self, objective: Objective, options: Options) -> None:
        self.options = options
        self.passes = ChainPasses(objective, "hbp.curvature", whole_batches=not options.is_exact)
        self._cache = GraphCache[dict[str, Any]](self.passes, self._kept_bytes)
        self.require_unchanged = self._cache.fingerprint.require_unchanged
        matrix_free: set[str] = set()

        def take_factors(blocks: dict[str, Any]) -> dict[str, Factors]:
            factors = {
                name: blocks.pop(name) for name in list(blocks) if not callable(blocks[name])
            }
            matrix_free.update(blocks)
            return factors

        self.kronecker = self.passes.summed_blocks(
            lambda work: self._cache.run(self._blocks, lambda data: work(map(take_factors, data)))
        )
        if mixed := matrix_free & self.kronecker.keys():
            raise CamberError(f"{min(mixed)} is used in another way in each batch. Pass one batch.")

    def _blocks(self, micro_batch: MicroBatch) -> dict[str, Any]:
        """For each parameter, its factors or a function that multiplies with its block."""
        rules, residual = self.options.rules(micro_batch.samples), self.options.residual
        return backpropagate(
            *self.passes.chain(micro_batch, rules, residual), rules, residual
        ).blocks

    def _kept_bytes(self, micro_batch: MicroBatch) -> float:
        """The memory that a micro-batch's products hold: graphs, and any dense Hessians."""
        calls = [] if self.options.is_exact else micro_batch.notes
        dense = sum((call.output.size // micro_batch.samples) ** 2 for call in calls if call.output)
        return _KEPT_FACTOR * micro_batch.graph_bytes + dense * self.passes.plan.like.element_size()

    def products(self, jobs: list[tuple[str, Tensor]]) -> list[Tensor]:
        """The product for each pair of a parameter name and a flat vector, in one pass."""
        if self.kronecker:  # Products must not follow a new setting that these blocks have missed.
            self.require_unchanged()

        def zeros() -> Sums:
            return {i: torch.zeros_like(vector) for i, (_, vector) in enumerate(jobs)}

        def work(data: Iterator[dict[str, Any]]) -> Sums:
            sums = zeros()
            for blocks in data:
                for i, (name, vector) in enumerate(jobs):
                    if name in blocks:
                        sums[i] += blocks[name](vector)
                del blocks
            return sums

        sums, counts = self._cache.run(self._blocks, work, zeros)
        return [total * counts.scale for total in sums.values()]

    def product(self, name: str, vector: Tensor) -> Tensor:
        return self.products([(name, vector)])[0]


class Curvature(BlockDiagonal):
    """What `curvature` returns. One pass over the data serves all of its matrix-free parts."""

    def __init__(self, source: _Blocks) -> None:
        layout, split = source.passes.objective.layout, source.options.split
        parts: list[Operator] = []
        self._source = source
        self._matrix_free: dict[int, tuple[str, slice]] = {}
        for name, shape in layout.shapes.items():
            block: Operator | KroneckerBlock | None = source.kronecker.get(name)
            if block is None:
                product = partial(source.product, name)
                parameter = source.passes.plan.parameters[name]
                block = BackpropagatedHessian(product, parameter, source.require_unchanged, name)
                slices = enumerate(row_slices(shape, split), len(parts))
                self._matrix_free |= {index: (name, span) for index, span in slices}
            parts += sub_blocks(block, shape, split)
        super().__init__(parts, layout)

    def _matmat(self, V: Tensor) -> Tensor:
        return differentiable_product(self._multiply, self._multiply, V)

    def _multiply(self, V: Tensor) -> Tensor:
        shares, jobs = V.split(self.runs), []
        for index, (name, span) in self._matrix_free.items():
            after = self._source.passes.plan.parameters[name].numel() - span.stop
            padded = torch.nn.functional.pad(shares[index].T, (span.start, after))
            jobs += [(name, vector) for vector in padded]
        products = iter(self._source.products(jobs) if jobs else ())
        results = []
        for index, (part, share) in enumerate(zip(self.parts, shares, strict=True)):
            if index in self._matrix_free:
                span = self._matrix_free[index][1]
                results.append(torch.stack([next(products)[span] for _ in share.T], dim=1))
            else:
                results.append(part._matmat(share))
        return finite(torch.cat(results), V)

    def _rmatmat(self, U: Tensor) -> Tensor:
        return self._matmat(U)
