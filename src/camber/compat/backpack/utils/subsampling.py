"""Choosing samples."""

from collections.abc import Sequence

from torch import Tensor


def subsample(tensor: Tensor, dim: int = 0, subsampling: Sequence[int] | None = None) -> Tensor:
    """The entries at these indices along one axis, or with `None` the tensor itself."""
    if subsampling is None:
        return tensor
    return tensor.movedim(dim, 0)[list(subsampling)].movedim(0, dim)
