"""Hessian backpropagation through a whole objective: a block-diagonal operator."""

from functools import partial

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.base.float32 import in_full_float32
from camber.hbp.derivatives import Product
from camber.hbp.factors import Factors
from camber.hbp.operators import BackpropagatedHessian, Options, spans, sub_blocks
from camber.hbp.passes import ChainSweep, RecordedPiece
from camber.hbp.recursion import backpropagate
from camber.linalg.block_diagonal import BlockDiagonal
from camber.linalg.operator import Operator
from camber.objective.evaluation import Piece
from camber.objective.objective import Objective
from camber.objective.parameters import Fingerprint
from camber.objective.ranks import Sums, Tally

_KEPT_FACTOR = 4  # a graph with those of its stages' derivatives, relative to the first alone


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
        split: Cut each block by output rows into at most this many independent sub-blocks.

    Returns:
        An operator with each parameter's block in `.blocks`. With averages, those of linear
        layers are Kronecker operators.
    """
    return Curvature(_Blocks(objective, Options(residual, average_input, average_params, split)))


class _Blocks:
    """The sums over the data: factors at once, and products on demand."""

    def __init__(self, objective: Objective, options: Options) -> None:
        self.options = options
        self.sweep = ChainSweep(objective, "hbp.curvature", twice=True, whole=not options.is_exact)
        self._kept: list[dict[str, Product]] | None = []
        self._kept_bytes, self._tally, self._matrix_free = 0, Tally(), set[str]()
        self.factors = self.sweep.summed_factors(self._first_visit)
        if mixed := self._matrix_free & self.factors.keys():
            raise CamberError(f"{min(mixed)} is used in another way in each batch. Pass one batch.")
        if len(self.factors) < len(self.sweep.parameters):
            self.require_unchanged = Fingerprint(objective.model).require_unchanged
            self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [parameter._version for parameter in self.sweep.objective.model.parameters()]

    def _of(self, piece: Piece) -> dict:
        rules, residual = self.options.rules(piece.samples), self.options.residual
        return backpropagate(*self.sweep.chain(piece, rules, residual), rules, residual).blocks

    def _first_visit(self, piece: Piece) -> dict[str, Factors]:
        blocks, sweep = self._of(piece), self.sweep
        products = {name: block for name, block in blocks.items() if callable(block)}
        self._matrix_free |= products.keys()
        self._tally = sweep.tally
        if products and self._kept is not None:
            self._kept.append(products)
            self._kept_bytes += _KEPT_FACTOR * piece.graph_bytes
            if not self.options.is_exact:  # each product holds a dense Hessian
                assert isinstance(piece, RecordedPiece)
                sizes = [call.output.size for call in piece.calls if call.output]
                self._kept_bytes += (
                    sum((s // piece.samples) ** 2 for s in sizes) * sweep.dtype.itemsize
                )
            if len(self._kept) > 1 and self._kept_bytes > sweep.objective.budget(sweep.device):
                self._kept = None
        return {name: block for name, block in blocks.items() if name not in products}

    def products(self, jobs: list[tuple[str, Tensor]]) -> list[Tensor]:
        """For each name and flat vector the block's product, in one pass over the data."""
        sweep = self.sweep
        if self._versions != self._current_versions():  # the same values were written again
            self._kept = None

        def zeros() -> Sums:
            return {i: torch.zeros_like(vector) for i, (_, vector) in enumerate(jobs)}

        def work() -> Sums:
            sums = zeros()
            if self._kept is not None:
                sweep.tally = self._tally
            for blocks in map(self._of, sweep.pieces()) if self._kept is None else self._kept:
                for i, (name, vector) in enumerate(jobs):
                    if name in blocks:
                        sums[i] += blocks[name](vector)
                del blocks
            return sums

        return [total * sweep.tally.scale for total in sweep.run(work, zeros).values()]

    def product(self, name: str, vector: Tensor) -> Tensor:
        return self.products([(name, vector)])[0]


class Curvature(BlockDiagonal):
    """What `curvature` returns. One pass over the data serves all of its matrix-free parts."""

    def __init__(self, source: _Blocks) -> None:
        layout, split = source.sweep.objective.layout, source.options.split
        parts: list[Operator] = []
        self._source = source
        self._matrix_free: dict[int, tuple[str, slice]] = {}
        for name, shape in layout.shapes.items():
            block: Operator | Factors | None = source.factors.get(name)
            if block is None:
                product, parameter = partial(source.product, name), source.sweep.parameters[name]
                block = BackpropagatedHessian(product, parameter, source.require_unchanged, name)
                pieces = enumerate(spans(shape, split), len(parts))
                self._matrix_free |= {index: (name, span) for index, span in pieces}
            parts += sub_blocks(block, shape, split)
        super().__init__(parts, layout)

    def _matmat(self, V: Tensor) -> Tensor:
        shares, jobs = V.detach().split(self.runs), []
        for index, (name, span) in self._matrix_free.items():
            after = self._source.sweep.parameters[name].numel() - span.stop
            padded = torch.nn.functional.pad(shares[index].T, (span.start, after))
            jobs += [(name, vector) for vector in padded]
        if jobs:
            self._source.require_unchanged()
        products = iter(self._source.products(jobs) if jobs else ())
        results = []
        for index, (part, share) in enumerate(zip(self.parts, shares, strict=True)):
            if index in self._matrix_free:
                span = self._matrix_free[index][1]
                results.append(torch.stack([next(products)[span] for _ in share.T], dim=1))
            else:
                results.append(part._matmat(share))
        return torch.cat(results)

    def _rmatmat(self, U: Tensor) -> Tensor:
        return self._matmat(U)
