"""The diagonals of the GGN and of the Hessian, summed or for each sample."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.autograd.vjp import gradients, vjp
from camber.base import quantities
from camber.base.errors import CamberError
from camber.capture.linearity import piecewise_linear
from camber.capture.routes import Router
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.differentiable import (
    ggn_roots,
    loss_gradients,
    require_room,
    require_third_derivative,
)
from camber.compat.backpack.extensions.backprop_extension import (
    BackpropExtension,
    Conclusion,
    reduced,
)
from camber.per_sample.inputs import ALL
from camber.quantities.gauss_newton import DiagonalReducer
from camber.quantities.hessian_diagonal import HessianDiagonalReducer, penalty_diagonal

_MOST_ENTRIES = 1000  # Each takes a backward pass, whether or not it is ever differentiated.


class _DiagGGN(BackpropExtension):
    per_sample = False

    def start(self, found: BackwardPass) -> Conclusion:
        quantity = quantities.DiagGGN(self._mc_samples, self.per_sample)
        return reduced(found, DiagonalReducer(quantity, found.job))

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        return _ggn_diagonals(found, self._mc_samples, self.per_sample)


class DiagGGNExact(_DiagGGN):
    """`diag_ggn_exact`: the diagonal of the GGN."""

    def __init__(self) -> None:
        super().__init__("diag_ggn_exact")


class DiagGGNMC(_DiagGGN):
    """`diag_ggn_mc`: an unbiased estimate of it, from `mc_samples` draws for each sample."""

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__("diag_ggn_mc", mc_samples=mc_samples)


class BatchDiagGGNExact(_DiagGGN):
    """`diag_ggn_exact_batch`: each sample's share of the GGN's diagonal, of shape (N, …)."""

    per_sample = True

    def __init__(self) -> None:
        super().__init__("diag_ggn_exact_batch")


class BatchDiagGGNMC(_DiagGGN):
    """`diag_ggn_mc_batch`: an unbiased estimate of those shares, from `mc_samples` draws."""

    per_sample = True

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__("diag_ggn_mc_batch", mc_samples=mc_samples)


class DiagHessian(BackpropExtension):
    """`diag_h`: the diagonal of the Hessian, that of a penalty included."""

    def __init__(self) -> None:
        super().__init__("diag_h")

    def start(self, found: BackwardPass) -> Conclusion:
        diagonal = reduced(found, HessianDiagonalReducer(quantities.DiagHessian(), found.job))
        return lambda: _with_penalty(diagonal(), found)

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        return _hessian_diagonals(found, per_sample=False)


class BatchDiagHessian(BackpropExtension):
    """`diag_h_batch`: each sample's share of it, of shape (N, …), without a penalty."""

    def __init__(self) -> None:
        super().__init__("diag_h_batch")

    def start(self, found: BackwardPass) -> Conclusion:
        quantity = quantities.DiagHessian(per_sample=True)
        return reduced(found, HessianDiagonalReducer(quantity, found.job))

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        return _hessian_diagonals(found, per_sample=True)


def _with_penalty(diagonal: dict[str, Tensor], found: BackwardPass) -> dict[str, Tensor]:
    cut = found.loss_cut
    edges = [GradientEdge(*edge) for edge in cut.penalties]
    factors = cut.cotangents(cut.penalties, create_graph=True)
    with found.differentiating_twice() if edges else nullcontext():
        derivatives = vjp(edges, list(found.parameters.values()), factors, create_graph=True)
        for (name, leaf), gradient in zip(found.parameters.items(), derivatives, strict=True):
            if gradient is not None:
                share = penalty_diagonal(gradient, leaf, found.job, may_have_hooks=True)
                diagonal[name] += share.to(diagonal[name])
    return diagonal


def _ggn_diagonals(found: BackwardPass, draws: int | None, per_sample: bool) -> dict[str, Any]:
    sums: dict[str, Any] = {}
    for sign, roots in ggn_roots(found, draws):
        for name, root in roots.items():
            squares = root.materialize(ALL).square() if per_sample else root.squares()
            sums[name] = sums.get(name, 0) + sign * squares
    return sums


def _hessian_diagonals(found: BackwardPass, *, per_sample: bool) -> dict[str, Any]:
    """The GGN's where the output is piecewise linear in a parameter, and else entry by entry."""
    linear, formulas = set(), {}
    if per_sample or not found.loss_cut.penalties:
        linear = piecewise_linear(Router(found.micro_batch(found.loss), found.parameters))
    if linear:
        formulas = _ggn_diagonals(found, None, per_sample)
    if curved := {name: leaf for name, leaf in found.parameters.items() if name not in linear}:
        try:
            formulas |= _by_entries(found, curved, per_sample)
        except CamberError as error:
            formulas |= dict.fromkeys(curved, str(error))
    return formulas


def _by_entries(found: BackwardPass, leaves: dict[str, Tensor], per_sample: bool) -> dict[str, Any]:
    entries = sum(leaf.numel() for leaf in leaves.values()) * (found.samples if per_sample else 1)
    if entries > _MOST_ENTRIES:
        raise CamberError(
            f"Before a curved layer, each of {entries:,} entries would take a backward pass, and "
            f"the limit is {_MOST_ENTRIES:,}. The GGN's diagonal has no such limit."
        )
    require_third_derivative(found)
    require_room(found, entries)
    if per_sample:
        first = {n: g.materialize(ALL) for n, g in loss_gradients(found).items() if n in leaves}
    else:
        first = dict(
            zip(leaves, gradients([found.root], [*leaves.values()], create_graph=True), strict=True)
        )

    def diagonal(gradient: Tensor, leaf: Tensor) -> Tensor:
        second = [
            gradients([entry], [leaf], create_graph=True)[0].flatten()[index % leaf.numel()]
            for index, entry in enumerate(gradient.flatten())
        ]
        return torch.stack(second).view(gradient.shape)

    return {name: diagonal(g, leaves[name]) for name, g in first.items() if g.numel()}
