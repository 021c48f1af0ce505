"""Runs two-dimensional convolutions channels-last, which the CPU's kernels and pooling prefer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.objective.substitutes import Substitutes


def _convolution(
    convolve: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if input.ndim != 4:
        return convolve(input, *args, **kwargs)
    input = input.contiguous(memory_format=torch.channels_last)
    return convolve(input, *args, **kwargs).contiguous(memory_format=torch.channels_last)


def _view(tensor: Tensor, *shape: Any, **kwargs: Any) -> Tensor:
    """`x.view(len(x), -1)` expects the usual layout."""
    if kwargs or isinstance(shape[0], torch.dtype):
        return tensor.view(*shape, **kwargs)
    return tensor.reshape(*shape)


def with_channels_last(others: Substitutes) -> Substitutes:
    convolution = partial(_convolution, others.get(torch.conv2d, torch.conv2d))
    return {**others, torch.conv2d: convolution, Tensor.view: _view}
