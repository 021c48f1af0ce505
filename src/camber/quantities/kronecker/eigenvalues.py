"""EKFAC: a second pass that refits the eigenvalues in the factors' eigenbases."""

from typing import Any

import torch
from torch import Tensor

from camber.base.quantities import EKFAC
from camber.graph.chunking import chunks
from camber.graph.forms import Inputs, Lookup, Outer
from camber.graph.place import Place, stand_in
from camber.graph.sample_gradient import SQUARES, SampleGradient
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.objective.evaluation import Piece
from camber.objective.ranks import Tally
from camber.quantities.kronecker.assembly import sites_by_name
from camber.quantities.kronecker.factors import FactorReducer
from camber.quantities.kronecker.sites import Site
from camber.quantities.reducer import Gradients, Job, reduces


@reduces(EKFAC)
class EigenvalueReducer(FactorReducer):
    def __init__(self, quantity: EKFAC, job: Job) -> None:
        super().__init__(quantity, job)
        self.factors: KroneckerOperator | None = None
        self._structured: dict[str, list[Site]] = {}

    def add(self, piece: Piece, gradients: Gradients, sign: int) -> None:
        if self.factors is None:
            return super().add(piece, gradients, sign)
        sites = self.sites(gradients)
        for block in self.factors.parts:
            if block.run.name in self._structured and any(
                run.name in gradients for run in block.runs
            ):
                own = [site for site in self._structured[block.run.name] if site.run == block.run]
                if len(own) == 1 and own[0] in sites and own[0].role != "bias":
                    squares = _rotated_factors(block, own[0], sites[own[0]], self.job.like)
                else:
                    squares = _rotated_gradients(block, gradients, piece.samples, self.job.like)
                self.accumulate(block.run, squares)

    def conclude(self, tally: Tally) -> bool:
        if self.factors is None and super().conclude(tally):
            self._structured = dict(sites_by_name(self.sums))
            self.factors, self.sums = super().result(tally), {}
            for block in self.factors.parts:  # now, while no graph takes memory
                if block.run.name in self._structured:
                    block.eigenbases()
            return False
        return self.factors is not None

    def result(self, tally: Tally) -> KroneckerOperator:
        assert self.factors is not None
        blocks = [
            block.with_eigenvalues(self.sums[block.run] * self.scale(tally))
            if block.run in self.sums
            else block
            for block in self.factors.parts
        ]
        return KroneckerOperator(self.factors.layout, blocks)


def _rotate(rows: Tensor, basis: Tensor | None) -> Tensor:
    return rows if basis is None else torch.einsum("ntgi,gij->ntgj", rows, basis)


def _rotated_factors(block: KroneckerBlock, site: Site, uses: list[Any], like: Tensor) -> Tensor:
    """(G, O, I) Σₙ (Q_Bᵀ gₙ Q_A)², by rotating the cotangents and the inputs."""
    output_basis, input_basis = block.eigenbases()
    if site.role == "table":
        left, indices = (
            torch.cat([getattr(use, part) for use in uses], 1) for part in ("left", "indices")
        )
        left = _rotate(left[:, :, None], output_basis)[:, :, 0]
        return Lookup(uses[0].place, left, indices, indices >= 0, None).squares().T[None]
    use = uses[0] if len(uses) == 1 else Outer.joined(uses)

    def inputs(samples: slice) -> Tensor:
        rows = site.in_parameter_order(use.right[samples])
        if block.bias is not None:
            rows = torch.cat([rows, torch.ones_like(rows[..., :1])], -1)
        return _rotate(rows, input_basis)

    right = Inputs(inputs, (*use.right.shape[:3], block.shape[2]), copies=True)
    rotated = Outer(Place.of(stand_in(block.shape)), _rotate(use.left, output_basis), right)
    return SampleGradient(block.shape, [rotated], len(use.left), like).moment(SQUARES)


def _rotated_gradients(
    block: KroneckerBlock, gradients: Gradients, count: int, like: Tensor
) -> Tensor:
    """The same from explicit gradients, as a tied weight and a bias need."""

    def entries(run: Run, samples: slice) -> Tensor:
        if run.name not in gradients:
            return like.new_zeros(samples.stop - samples.start, run.length)
        explicit = gradients[run.name].explicit(samples)
        return explicit.reshape(len(explicit), -1)[:, run.start : run.stop]

    squares = like.new_zeros(block.shape)
    for samples in chunks(count, block.run.length, like):
        matrices = block.to_matrices(*(entries(run, samples) for run in block.runs))
        squares += block.to_eigenbasis(matrices).square().sum(0)
    return squares
