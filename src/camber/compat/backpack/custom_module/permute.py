"""A permutation of axes as a module."""

from torch import Tensor, nn


class Permute(nn.Module):
    """Puts the axes in the order `dims` or, with `init_transpose`, swaps those two."""

    def __init__(self, *dims: int, init_transpose: bool = False) -> None:
        super().__init__()
        self.dims, self.init_transpose = dims, init_transpose

    def forward(self, input: Tensor) -> Tensor:
        return input.transpose(*self.dims) if self.init_transpose else input.permute(self.dims)
