"""Replaces PyTorch functions while the user's code runs, so that its derivatives are right."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from camber.autograd.replacements import decompositions
from camber.autograd.replacements.grouped import grouped_product

Overrides = dict[Callable[..., Any], Callable[..., Any]]
"""Maps a function to the one that is called in its place."""

# What a function mode is handed when Python reads these attributes of a tensor.
READ_GRAD_FN = vars(torch._C.TensorBase)["grad_fn"].__get__
READ_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__get__

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_process_wide = threading.RLock()


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward mode, is in force."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _unfused(recurrence: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A fused recurrent layer hides its projections, and may have no second derivative."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with _process_wide, ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        return recurrence(*args, **kwargs)


def _tensor_split(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """PyTorch reads a tensor of indices without any operation. This reads it where a trace sees."""
    for indices in (*args, *kwargs.values()):
        if isinstance(indices, Tensor):
            indices.sum().item()
    return torch.tensor_split(input, *args, **kwargs)


def _everywhere(name: str, replacement: Callable[..., Any]) -> Overrides:
    """For the function, the method and the operator of this name. Exported models call the last."""
    operator = getattr(torch.ops.aten, name)
    spellings = getattr(torch, name), getattr(Tensor, name), operator, operator.default
    return dict.fromkeys(spellings, replacement)


def _both(name: str, replacement: Callable[..., Any]) -> Overrides:
    return {getattr(F, name): replacement, getattr(torch, name): replacement}


_FIRST_ORDER: Overrides = {
    F.embedding: decompositions.embedding,
    F.embedding_bag: decompositions.embedding_bag,
    F.group_norm: decompositions.group_norm,
    F.instance_norm: decompositions.instance_norm,
    F.ctc_loss: decompositions.ctc_loss,
    F.multi_margin_loss: decompositions.multi_margin_loss,
    torch._weight_norm: decompositions.weight_norm,
    torch._grouped_mm: partial(grouped_product, torch._grouped_mm),
    **_everywhere("as_strided_scatter", decompositions.as_strided_scatter),
    **dict.fromkeys([torch.tensor_split, Tensor.tensor_split], _tensor_split),
    **{
        f: partial(decompositions.max_unpool, f)
        for f in (F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)
    },
    **{f: partial(_unfused, f) for f in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
}
_SECOND_ORDER: Overrides = {
    **_FIRST_ORDER,
    F.scaled_dot_product_attention: decompositions.attention,
    F.hardsigmoid: decompositions.hardsigmoid,
    F.pdist: decompositions.pdist,
    torch.cdist: decompositions.cdist,
    **_everywhere("logaddexp", decompositions.logaddexp),
    **_everywhere("logcumsumexp", decompositions.logcumsumexp),
}
_ANY_ORDER: Overrides = {
    **_SECOND_ORDER,
    **_both("layer_norm", decompositions.unfused_layer_norm),
    **_both("rms_norm", decompositions.unfused_rms_norm),
    **_both("group_norm", decompositions.unfused_group_norm),
    F.batch_norm: decompositions.unfused_batch_norm,
    F.instance_norm: decompositions.unfused_instance_norm,
}
ANY_ORDER = 3


def for_order(order: int, faster: Overrides | None = None) -> Overrides:
    """The overrides under which a graph can be read, and differentiated `order` times.

    Args:
        faster: Further overrides, which are right up to the second order.
    """
    if order >= ANY_ORDER:
        table = dict(_ANY_ORDER)
    else:
        table = (_SECOND_ORDER if order == 2 else _FIRST_ORDER) | (faster or {})
    # Where a GPU lacks that kernel, Hugging Face has its own, which has no second derivative.
    if fallback := getattr(torch.ops.transformers, "grouped_mm_fallback", None):
        table[fallback] = partial(grouped_product, fallback)
    for convolve in CONVOLUTIONS:
        table[convolve] = partial(decompositions.convolution, table.get(convolve, convolve))
    return table


class Overriding(TorchFunctionMode):
    """Calls `table[function]` in place of `function`. The table may change meanwhile."""

    def __init__(self, table: Overrides) -> None:
        super().__init__()
        self.table = table

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if type(func) is FunctionType:
            kwargs = _with_dropped_arguments(func, args, kwargs)
        return self.call(func, args, kwargs)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is F.multi_head_attention_forward:
            with self:  # A mode is off within a function that it handles, and so misses its parts.
                return _without_handover(function)(*args, **kwargs)
        if function in _ANY_ORDER and is_transformed():
            return _ANY_ORDER[function](*args, **kwargs)
        return self.table.get(function, function)(*args, **kwargs)


@cache
def _without_handover(function: FunctionType) -> FunctionType:
    """A copy of one of PyTorch's Python functions that does not hand itself to the active mode."""
    scope = {**function.__globals__, "has_torch_function": lambda arguments: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


@cache
def _named_parameters(function: FunctionType) -> tuple[str, ...]:
    if function.__module__ != F.__name__:
        return ()
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def _with_dropped_arguments(function: FunctionType, args: Any, kwargs: Any) -> dict[str, Any]:
    """Restores the arguments that a function does not pass to a mode, such as `l1_loss`'s weight.

    The values are still in the frame of the function itself, which is waiting for the mode.
    """
    missing = [name for name in _named_parameters(function)[len(args) :] if name not in kwargs]
    frame: Any = sys._getframe(2) if missing else None
    for _ in range(2):
        if frame is not None and frame.f_code is function.__code__:
            return kwargs | {name: frame.f_locals[name] for name in missing}
        frame = frame and frame.f_back
    return kwargs
