"""A second derivative of max pooling that stays channels-last.

PyTorch's own returns the usual layout, and every later step then copies its operands.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.objective.nodes import Graph, Node, kind


class _Scattered(torch.autograd.Function):
    """The (N, C, H, W) `value` of pooling's backward, which puts the cotangent at `indices`."""

    @staticmethod
    def forward(ctx: Any, cotangent: Tensor, value: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor, None, None]:
        (indices,) = ctx.saved_tensors
        samples, channels, *size = indices.shape
        pixels, places = (
            x.permute(0, 2, 3, 1).reshape(samples, -1, channels) for x in (tangent, indices)
        )
        picked = pixels.gather(1, places).view(samples, *size, channels)
        return picked.permute(0, 3, 1, 2), None, None


def _record(node: Node, values: tuple[Any, ...], cotangents: tuple[Any, ...]) -> Any:
    indices = node._saved_result1
    is_channels_last = indices.is_contiguous(memory_format=torch.channels_last)
    if values[0] is None or indices.is_contiguous() or not is_channels_last:
        return None
    return (_Scattered.apply(cotangents[0], values[0].detach(), indices),)


@contextmanager
def channels_last_pooling(graph: Graph) -> Iterator[None]:
    """Within this, a backward pass through the graph records that derivative."""
    with ExitStack() as stack:
        for node in graph:
            if kind(node) == "MaxPool2DWithIndices":
                handle = node.register_hook(partial(_record, node))
                stack.callback(handle.remove)
                # Only a handle shows a node's hooks. Another one may change what `value` is.
                if len(handle.hooks_dict_ref()) > 1:
                    handle.remove()
        yield
