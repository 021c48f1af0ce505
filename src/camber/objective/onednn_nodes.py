"""Twins of autograd's nodes for matrix products, which multiply through oneDNN.

They have the names, the order of inputs and the saved attributes of the built-in nodes, so whatever
reads a graph takes them for those. Their backward is made of themselves, and so has any derivative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.objective import onednn


class Mm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        _save(ctx, left, right)
        if ctx.transposed[0]:  # as in a weight's gradient, where the sum runs over the data
            return onednn.outer_products(left.T, right)
        return onednn.product(left, right)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        return _factor_gradients(ctx, cotangent)


class Addmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        _save(ctx, left, right)
        return onednn.product(left, right, bias)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        return cotangent, *_factor_gradients(ctx, cotangent)  # autograd sums it over the rows


for _twin in (Mm, Addmm):
    _node: Any = _twin._backward_cls
    _node._saved_self = _node._saved_mat1 = property(lambda node: node.saved_tensors[0])
    _node._saved_mat2 = property(lambda node: node.saved_tensors[1])
    _node._saved_beta = 1


def _save(ctx: Any, left: Tensor, right: Tensor) -> None:
    for_left, for_right = ctx.needs_input_grad[-2:]
    ctx.save_for_backward(left if for_right else None, right if for_left else None)
    ctx.set_materialize_grads(False)
    ctx.transposed = [x.stride(0) < x.stride(1) for x in (left, right)]


def _is_awaited(source: Any) -> bool:
    """`needs_input_grad` alone would have every backward pass compute the weights' gradients."""
    outside_a_pass = torch._C._current_graph_task_id() < 0
    return source is not None and (outside_a_pass or torch._C._will_engine_execute_node(source))


def _factor_gradients(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if cotangent is None:
        return None, None
    (left, right), (to_left, to_right) = ctx.saved_tensors, ctx.next_functions[-2:]
    return (
        _laid_out(cotangent, right.T, ctx.transposed[0]) if _is_awaited(to_left[0]) else None,
        _laid_out(left.T, cotangent, ctx.transposed[1]) if _is_awaited(to_right[0]) else None,
    )


def _laid_out(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    """A gradient in the layout of its operand needs no copy later."""
    return _matmul(torch.mm, right.T, left.T).T if transposed else _matmul(torch.mm, left, right)


def _suit(rows: Tensor, matrix: Tensor, bias: Tensor | None = None, inner: int = 0) -> bool:
    """Whether to take this product, along the matrix's `inner` axis. PyTorch reports any misuse."""
    return (
        onednn.accepts(rows, matrix, *([] if bias is None else [bias]))
        and rows.ndim >= matrix.ndim == 2
        and onednn.pays(rows.shape[:-1].numel(), *matrix.shape)
        and rows.shape[-1] == matrix.shape[inner]
        and (bias is None or bias.shape == (matrix.shape[1 - inner],))
    )


def _product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    factors = [  # the engine does not say whether a leaf is awaited
        x.view_as(x) if x.requires_grad and x.is_leaf else x for x in (rows.flatten(0, -2), matrix)
    ]
    product = Mm.apply(*factors) if bias is None else Addmm.apply(bias, *factors)
    if rows.ndim == 2:
        return product
    return torch.ops.aten._unsafe_view(product, (*rows.shape[:-1], matrix.shape[1]))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    if options or not _suit(input, weight, bias, inner=1):
        return F.linear(input, weight, bias, **options)
    return _product(input, weight.T, bias)


def _addmm(*args: Any, **kwargs: Any) -> Tensor:
    if not kwargs and len(args) == 3:
        bias, rows, matrix = args
        if _suit(rows, matrix, bias) and rows.ndim == 2:
            return _product(rows, matrix, bias)
    return torch.addmm(*args, **kwargs)


def _matmul(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 2 or not _suit(*args):
        return function(*args, **kwargs)
    return _product(*args)


THROUGH_ONEDNN: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    **{function: partial(_matmul, function) for function in (torch.matmul, Tensor.matmul)},
}
