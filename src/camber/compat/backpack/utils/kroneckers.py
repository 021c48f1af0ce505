"""Algebra on a list of matrices that stands for their Kronecker product."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from camber.base.errors import InvalidArgument
from camber.base.float32 import at_full_precision

Shift = float | Sequence[float] | None

_LARGEST_INVERSE = 1e8


def _matrices(factors: Sequence[Tensor]) -> list[Tensor]:
    if not len(factors) or any(factor.ndim != 2 for factor in factors):
        shapes = [tuple(factor.shape) for factor in factors]
        raise InvalidArgument(f"factors must be a list of matrices, not of shapes {shapes}.")
    return [factor.contiguous() for factor in factors]


def kfacs_to_mat(factors: Sequence[Tensor]) -> Tensor:
    """The dense product."""
    return reduce(torch.kron, _matrices(factors))


def two_kfacs_to_mat(A: Tensor, B: Tensor) -> Tensor:
    """A ⊗ B."""
    return kfacs_to_mat([A, B])


@at_full_precision
def apply_kfac_mat_prod(factors: Sequence[Tensor], mat: Tensor) -> Tensor:
    """The product times a (P,) vector or a (P, k) matrix, one factor at a time."""
    widths = [factor.shape[1] for factor in _matrices(factors)]
    if mat.ndim not in (1, 2) or len(mat) != torch.Size(widths).numel():
        raise InvalidArgument(
            f"Factors of widths {widths} cannot multiply a tensor of shape {tuple(mat.shape)}."
        )
    result = mat.reshape(*widths, *mat.shape[1:])
    for axis, factor in enumerate(factors):
        result = torch.tensordot(factor, result, ([1], [axis])).movedim(0, axis)
    return result.reshape(-1, *mat.shape[1:])


def kfac_mat_prod(factors: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """`apply_kfac_mat_prod` as a function of `mat`."""
    return partial(apply_kfac_mat_prod, _matrices(factors))


@at_full_precision
def inv_kfacs(factors: Sequence[Tensor], shift: Shift = None) -> list[Tensor]:
    """The inverse of each symmetric factor plus `shift` · I, with eigenvalues within ±1e8.

    This is not the inverse of the damped product, which `camber.KFAC`'s `.inverse` gives.

    Args:
        factors: Symmetric matrices.
        shift: One number, or one for each factor.
    """
    shifts = shift if isinstance(shift, Sequence) else [shift or 0.0] * len(factors)
    if len(shifts) != len(factors):
        raise InvalidArgument(f"There are {len(shifts)} shifts for {len(factors)} factors.")
    inverses = []
    for factor, amount in zip(_matrices(factors), shifts, strict=True):
        values, vectors = torch.linalg.eigh(factor)
        scales = (values + amount).reciprocal().clamp(-_LARGEST_INVERSE, _LARGEST_INVERSE)
        inverses.append((vectors * scales) @ vectors.T)
    return inverses


def inv_kfac_mat_prod(factors: Sequence[Tensor], shift: Shift = None) -> Callable[[Tensor], Tensor]:
    """The function that multiplies by the product of `inv_kfacs`."""
    return kfac_mat_prod(inv_kfacs(factors, shift))


def apply_inv_kfac_mat_prod(factors: Sequence[Tensor], mat: Tensor, shift: Shift = None) -> Tensor:
    """The product of `inv_kfacs` times a (P,) vector or a (P, k) matrix."""
    return apply_kfac_mat_prod(inv_kfacs(factors, shift), mat)
