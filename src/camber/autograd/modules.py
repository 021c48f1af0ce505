"""What PyTorch keeps privately about modules, parameters and the global seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table that holds the module's parameters. Writing to it changes the module."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Likewise for its buffers. TorchScript's table is no `dict`, but reads and writes as one."""
    return module._buffers


def unsaved_buffers(module: nn.Module) -> dict[str, Any]:
    """Those of the module's own buffers that `state_dict` leaves out."""
    return {n: x for n, x in module._buffers.items() if n in module._non_persistent_buffers_set}


def own_forward_hooks(module: nn.Module) -> list[Any]:
    """The functions that were registered to run before and after this module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def forward_hooks(module: nn.Module) -> list[int]:
    """The keys of the hooks that run with the module's forward, the global ones included."""
    everywhere = nn.modules.module
    return [
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *everywhere._global_forward_pre_hooks,
        *everywhere._global_forward_hooks,
    ]


def uses_batch_statistics(module: nn.Module) -> bool:
    is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and (module.training or module.running_mean is None)


def refresh_derived_weights(model: nn.Module) -> None:
    """Recomputes the weights that pruning and the older norm wrappers set in a forward pre-hook."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
                hook(module, ())


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """The hooks that were registered on this very tensor."""
    return list((tensor._backward_hooks or {}).values())


@contextmanager
def without_gradient_hooks(parameters: list[Tensor]) -> Iterator[None]:
    """Puts the hooks of these leaf tensors aside."""
    tables: list[Any] = [p._backward_hooks for p in parameters if p._backward_hooks]
    hooks = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)


def last_seeding() -> tuple[Any, ...]:
    """A value that changes with each call of `torch.manual_seed`, even for the same seed.

    That call queues a new function to seed each kind of accelerator that has not yet started.
    """
    return tuple(kind._lazy_seed_tracker.manual_seed_all_cb for kind in (torch.cuda, torch.xpu))
