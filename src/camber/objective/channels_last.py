"""Runs two-dimensional convolutions channels-last, which the CPU's kernels and pooling prefer."""

from typing import Any

import torch
from torch import Tensor

from camber.objective.substitutes import Substitutes


def _convolution(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.ndim != 4:
        return torch.conv2d(input, *args, **kwargs)
    input = input.contiguous(memory_format=torch.channels_last)
    return torch.conv2d(input, *args, **kwargs).contiguous(memory_format=torch.channels_last)


def _view(tensor: Tensor, *shape: Any, **kwargs: Any) -> Tensor:
    """`x.view(len(x), -1)` expects the usual layout."""
    if kwargs or isinstance(shape[0], torch.dtype):
        return tensor.view(*shape, **kwargs)
    return tensor.reshape(*shape)


CHANNELS_LAST: Substitutes = {torch.conv2d: _convolution, Tensor.view: _view}
