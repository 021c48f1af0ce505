"""The diagonals of the GGN and of the Hessian, summed or for each sample."""

from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.autograd.vjp import vjp
from camber.base import quantities
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.extensions.base import BackpropExtension, Conclusion, reduced
from camber.quantities.gauss_newton import DiagonalReducer
from camber.quantities.hessian_diagonal import HessianDiagonalReducer, penalty_diagonal


class _DiagGGN(BackpropExtension):
    per_sample = False

    def start(self, found: BackwardPass) -> Conclusion:
        quantity = quantities.DiagGGN(self._mc_samples, self.per_sample)
        return reduced(found, DiagonalReducer(quantity, found.job))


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


class BatchDiagHessian(BackpropExtension):
    """`diag_h_batch`: each sample's share of it, of shape (N, …), without a penalty."""

    def __init__(self) -> None:
        super().__init__("diag_h_batch")

    def start(self, found: BackwardPass) -> Conclusion:
        quantity = quantities.DiagHessian(per_sample=True)
        return reduced(found, HessianDiagonalReducer(quantity, found.job))


def _with_penalty(diagonal: dict[str, Tensor], found: BackwardPass) -> dict[str, Tensor]:
    cut = found.loss_cut
    edges = [GradientEdge(*edge) for edge in cut.penalties]
    factors = cut.cotangents(cut.penalties, create_graph=True)
    slopes = vjp(edges, list(found.parameters.values()), factors, create_graph=True)
    for (name, leaf), slope in zip(found.parameters.items(), slopes, strict=True):
        if slope is not None:
            diagonal[name] += penalty_diagonal(slope, leaf, found.job, may_have_hooks=True).to(
                diagonal[name]
            )
    return diagonal
