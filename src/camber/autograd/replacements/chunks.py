"""Functions that work through their arguments in chunks, at every order of derivative.

A checkpoint saves nothing under a double backward, as the first backward's graph holds what it
recomputed. So the function here keeps only its inputs, and its backward is the same function
applied to each chunk's vjp. A chunk's graph then exists only while it is worked on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.replacements import decompositions
from camber.autograd.tensors import summing_dtype
from camber.autograd.vjp import gradients

Function = Callable[..., Sequence[Tensor]]


class Chunk(NamedTuple):
    """One term of a sum: a function of slices of the inputs, added to slices of the outputs.

    Attributes:
        variants: Equal functions. The k-th can be differentiated k times, and the last at will.
        reads: An index for each input.
        writes: An index for each output.
    """

    variants: Sequence[Function]
    reads: Sequence[Any]
    writes: Sequence[Any]

    def transposed(self, wanted: list[int]) -> "Chunk":
        """It takes the inputs and the outputs' cotangents, and gives the `wanted` gradients."""
        variants = [
            partial(_vjp, function, len(self.reads), wanted)
            for function in self.variants[1:] or self.variants
        ]
        return Chunk(variants, [*self.reads, *self.writes], [self.reads[i] for i in wanted])


def _vjp(function: Function, count: int, wanted: list[int], *tensors: Tensor) -> list[Tensor]:
    is_differentiated, inputs = torch.is_grad_enabled(), list(tensors[:count])
    for i in wanted:
        inputs[i] = inputs[i] if inputs[i].requires_grad else inputs[i].detach().requires_grad_()
    with torch.enable_grad():
        leaves = [inputs[i] for i in wanted]
        return gradients(function(*inputs), leaves, tensors[count:], create_graph=is_differentiated)


def _add_up(chunks: Sequence[Chunk], wanted: list[int], *inputs: Tensor) -> list[Tensor]:
    """The sum of transposed chunks, whose outputs are shaped like the `wanted` inputs."""
    totals = [torch.zeros_like(inputs[i], dtype=summing_dtype([inputs[i].dtype])) for i in wanted]
    for chunk in chunks:
        slices = (x.detach()[index] for x, index in zip(inputs, chunk.reads, strict=True))
        for total, index, term in zip(
            totals, chunk.writes, chunk.variants[0](*slices), strict=True
        ):
            total[index].add_(term)
    return [total.to(inputs[i].dtype) for total, i in zip(totals, wanted, strict=True)]


class InChunks(torch.autograd.Function):
    """`apply(whole, chunks, *inputs)` gives `whole(*inputs)`, which must be the chunks' sum."""

    @staticmethod
    def forward(ctx: Any, whole: Function, chunks: Sequence[Chunk], *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        ctx.chunks, ctx.held_fixed = chunks, False  # See `bilinear.hold_fixed`.
        return tuple(whole(*inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach() if ctx.held_fixed else x for x in ctx.saved_tensors]
        wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        chunks = [chunk.transposed(wanted) for chunk in ctx.chunks]
        found = InChunks.apply(partial(_add_up, chunks, wanted), chunks, *inputs, *cotangents)
        by_position = dict(zip(wanted, found, strict=True))
        return None, None, *map(by_position.get, range(len(inputs)))


def by_rows(function: Callable[..., Tensor], rows: Sequence[slice], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, for a function that treats the rows along axis 0 one by one."""

    def whole(*inputs: Tensor) -> list[Tensor]:
        return [torch.cat([function(*(x[part] for x in inputs)) for part in rows])]

    variants = [lambda *slices: [function(*slices)]]
    chunks = [Chunk(variants, [part] * len(inputs), [part]) for part in rows]
    return InChunks.apply(whole, chunks, *inputs)[0]


def attention(
    most_bytes: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attention with derivatives of any order, by chunks of queries (Rabe and Staats 2021).

    Args:
        most_bytes: What one chunk's matrix of scores may take.
    """
    queries, keys = query.size(-2), key.size(-2)
    step = max(most_bytes // max(4 * query.shape[:-2].numel() * keys, 1), 1)
    # A dropout mask is drawn for the whole matrix at once.
    if step >= queries or dropout_p or (is_causal and attn_mask is not None):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return decompositions.attention(*arguments, **options)

    device = query.device.type
    inputs = [query, key, value, *([] if attn_mask is None else [torch.atleast_2d(attn_mask)])]
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        half = torch.get_autocast_dtype(device)
        inputs = [x.to(half) if x.is_floating_point() else x for x in inputs]

    def attend(kernel: Callable[..., Tensor], start: int, *slices: Tensor) -> list[Tensor]:
        if is_causal:
            shape = slices[0].size(-2), slices[1].size(-2)
            slices += (slices[0].new_ones(shape, dtype=torch.bool).tril_(start),)
        return [kernel(*slices, **options)]

    chunks, every, fused = [], slice(None), F.scaled_dot_product_attention
    for start in range(0, queries, step):
        rows = ..., slice(start, start + step), every
        seen = ..., slice(start + step) if is_causal else every, every
        masks = [rows if mask.size(-2) > 1 else ... for mask in inputs[3:]]
        variants = [partial(attend, f, start) for f in (fused, fused, decompositions.attention)]
        chunks.append(Chunk(variants, [rows, seen, seen, *masks], [rows]))
    whole = partial(fused, is_causal=is_causal, **options)
    return InChunks.apply(lambda *x: [whole(*x)], chunks, *inputs)[0]
