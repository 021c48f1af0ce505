"""The patches of a convolution."""

from torch import Tensor, nn

from camber.hbp.factors import patches


def unfold_input(module: nn.Conv1d | nn.Conv2d | nn.Conv3d, input: Tensor) -> Tensor:
    """(N, I, T): what the kernel meets at each position, ordered by channel and then by offset."""
    return patches(module, input).flatten(1).unflatten(0, (len(input), -1)).mT.contiguous()
