"""Indexing a tuple as a module."""

from typing import Any

from torch import nn


class ReduceTuple(nn.Module):
    """One item of a tuple, such as a recurrent layer returns."""

    def __init__(self, index: int = 0) -> None:
        super().__init__()
        self.index = index

    def forward(self, input: tuple[Any, ...]) -> Any:
        return input[self.index]
