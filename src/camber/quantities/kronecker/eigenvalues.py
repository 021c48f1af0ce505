"""EKFAC: a second pass that refits the eigenvalues in the factors' eigenbases."""

import torch
from torch import Tensor

from camber.base.quantities import EKFAC
from camber.capture.capture import Gradients
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.per_sample.factored import Factored
from camber.per_sample.gradient import SampleGradient
from camber.quantities.job import Job
from camber.quantities.kronecker.assembly import sites_by_name
from camber.quantities.kronecker.factors import FactorReducer
from camber.quantities.kronecker.sites import Site
from camber.quantities.reducer import Column, SumOverRanks, reduces
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts


@reduces(EKFAC)
class EigenvalueReducer(FactorReducer):
    def __init__(self, quantity: EKFAC, job: Job) -> None:
        super().__init__(quantity, job)
        self._factors: KroneckerOperator | None = None
        self._is_refitting = False
        # For each parameter, the blocks that contain it and are refitted, with their sites.
        self._blocks: dict[str, list[tuple[KroneckerBlock, list[Site]]]] = {}

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        if not self._is_refitting:
            return super().update(micro_batch, gradients, column)
        uses = self._sites(gradients)
        blocks = {entry[0].run: entry for name in gradients for entry in self._blocks_of(name)}
        for run, (block, (site, *others)) in blocks.items():
            squares = None
            if not others and site in uses:
                squares = _from_factors(block, site, uses[site], gradients[site.name].samples)
            self.accumulate(run, _from_gradients(block, gradients) if squares is None else squares)

    def merge(self, counts: Counts, sum_over_ranks: SumOverRanks) -> bool:
        if self._is_refitting or not super().merge(counts, sum_over_ranks):
            return self._is_refitting
        self._is_refitting = True
        self._decompose(counts)
        return False

    def _blocks_of(self, name: str) -> list[tuple[KroneckerBlock, list[Site]]]:
        return self._blocks.get(name, [])

    def _decompose(self, counts: Counts) -> None:
        sites, self._factors = sites_by_name(self.sums), super().finalize(counts)
        self.reset()
        for block in self._factors.parts:
            if own := [site for site in sites.get(block.run.name, ()) if site.run == block.run]:
                block.eigenbases()  # This caches them now, while no graph takes memory.
                for run in block.runs:
                    self._blocks.setdefault(run.name, []).append((block, own))

    def finalize(self, counts: Counts) -> KroneckerOperator:
        assert self._factors is not None
        sums, scale = self.sums, self.scale(counts)
        blocks = [
            block.with_eigenvalues(sums[block.run] * scale) if block.run in sums else block
            for block in self._factors.parts
        ]
        return KroneckerOperator(self._factors.layout, blocks)


def _from_factors(
    block: KroneckerBlock, site: Site, uses: list[Factored], samples: int
) -> Tensor | None:
    """(G, O, I) Σₙ (Q_Bᵀ gₙ Q_A)² without forming the gradients gₙ, or `None` if it cannot."""
    (outputs, inputs), offset = block.eigenbases(), None
    if site.role == "bias" or (inputs is None and block.bias is not None):
        return None
    if inputs is not None:  # Its rows are in the storage's order, and the inputs in the view's.
        order = site.in_parameter_order(torch.arange(site.inputs, device=inputs.device)).argsort()
        inputs, offset = inputs[:, order], None if block.bias is None else inputs[:, -1]
    use = uses[0].joined(uses[1:]) if len(uses) > 1 else uses[0]
    projected = use and use.project(outputs, inputs, offset)
    assert projected is not None
    squares = SampleGradient(projected.view.size, [projected], samples).squares()
    if site.role == "table":
        return squares.T[None]
    return site.in_parameter_order(squares) if inputs is None else squares


def _from_gradients(block: KroneckerBlock, gradients: Gradients) -> Tensor:
    """The same sum from the per-sample gradients themselves, for a tied weight or a bias."""
    some = next(iter(gradients.values()))
    like = some.workspace.like

    def entries(run: Run, chunk: slice) -> Tensor:
        if run.name not in gradients:
            return like.new_zeros(chunk.stop - chunk.start, run.length)
        rows = gradients[run.name].materialize(chunk)
        return rows.reshape(len(rows), -1)[:, run.start : run.stop]

    squares = like.new_zeros(block.shape)
    for chunk in some.workspace.chunks(some.samples, block.run.length):
        matrices = block.to_matrices(*(entries(run, chunk) for run in block.runs))
        squares += block.to_eigenbasis(matrices).square().sum(0)
    return squares
