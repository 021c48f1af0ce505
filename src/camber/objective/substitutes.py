"""Swaps in readable, twice-differentiable forms of some operations during a forward pass."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from camber.objective import kernels, onednn
from camber.objective.onednn_nodes import THROUGH_ONEDNN
from camber.objective.overwriting import on_a_copy

Substitutes = dict[Callable[..., Any], Callable[..., Any]]


def _unfused(recurrence: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A fused recurrent layer hides its projections, and may have no second derivative."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        return recurrence(*args, **kwargs)


def _if_differentiated(
    add_hook: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Experiments and `params` freeze weights, where the model expects to have a graph."""
    return add_hook(
        tensor if tensor.requires_grad else tensor.detach().requires_grad_(), *args, **kwargs
    )


def _register_hook(tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    return tensor.register_hook(on_a_copy(hook))


OPTIONAL_HOOKS: Substitutes = {
    Tensor.register_hook: partial(_if_differentiated, _register_hook),
    Tensor.retain_grad: partial(_if_differentiated, Tensor.retain_grad),
}
_SCATTERS = (
    torch.as_strided_scatter,
    Tensor.as_strided_scatter,
    torch.ops.aten.as_strided_scatter,
    torch.ops.aten.as_strided_scatter.default,  # as an exported model calls it
)
_ALWAYS: Substitutes = {
    **OPTIONAL_HOOKS,
    F.embedding: kernels.embedding,
    F.embedding_bag: kernels.embedding_bag,
    F.group_norm: kernels.group_norm,
    F.instance_norm: kernels.instance_norm,
    F.ctc_loss: kernels.ctc_loss,
    F.multi_margin_loss: kernels.multi_margin_loss,
    torch._weight_norm: kernels.weight_norm,
    **dict.fromkeys(_SCATTERS, kernels.as_strided_scatter),
    **{f: partial(_unfused, f) for f in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
}
_FOR_SECOND_DERIVATIVES: Substitutes = {
    F.layer_norm: kernels.layer_norm,
    F.hardsigmoid: kernels.hardsigmoid,
    F.pdist: kernels.pdist,
    torch.cdist: kernels.cdist,
}


class Substitution(TorchFunctionMode):
    """Calls `table[function]` in place of `function`."""

    def __init__(self, table: Substitutes) -> None:
        super().__init__()
        self.table = table

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.table.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def differentiable(*, twice: bool, extra: Substitutes | None = None) -> Iterator[None]:
    """Build a graph that can be read and, with `twice`, differentiated two times."""
    with ExitStack() as stack:
        if twice:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(_without_checkpoints())
        table = _ALWAYS | (_FOR_SECOND_DERIVATIVES if twice else {})
        table |= THROUGH_ONEDNN if onednn.is_preferred() else {}
        table |= extra or {}
        for convolve in (torch.conv1d, torch.conv2d, torch.conv3d):
            table[convolve] = partial(kernels.convolution, table.get(convolve, convolve))
        stack.enter_context(Substitution(table))
        yield


_patching = threading.RLock()


@contextmanager
def _without_checkpoints() -> Iterator[None]:
    """Run checkpointed code plainly.

    A reentrant checkpoint hides its parameters from the graph, and the other kind would run its
    code again for each tensor that is read, without the substitutes. PyTorch has no switch for
    either, so the two names that `checkpoint` looks up are replaced, for this thread alone.
    """
    thread = threading.get_ident()

    def plain_call(function: Callable[..., Tensor], preserve_rng_state: bool, *args: Any) -> Tensor:
        return function(*args)

    def no_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    def dispatch(ours: Any, theirs: Any) -> Callable[..., Any]:
        return lambda *a, **k: (ours if threading.get_ident() == thread else theirs)(*a, **k)

    reentrant: Any = checkpointing.CheckpointFunction
    with _patching, ExitStack() as stack:
        for owner, name, ours in (
            (reentrant, "apply", plain_call),
            (checkpointing, "_checkpoint_without_reentrant_generator", no_hooks),
        ):
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, dispatch(ours, getattr(owner, name)))
        yield
