"""Indexing a tensor as a module."""

from torch import Tensor, nn


class Slicing(nn.Module):
    """`input[slice_info]`."""

    def __init__(self, slice_info: tuple[slice | int, ...]) -> None:
        super().__init__()
        self.slice_info = slice_info

    def forward(self, input: Tensor) -> Tensor:
        return input[self.slice_info]
