"""Scaling as a module."""

from torch import Tensor, nn


class ScaleModule(nn.Module):
    """Multiplies by a constant."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = float(weight)

    def forward(self, input: Tensor) -> Tensor:
        return self.weight * input
