"""Runs max pooling before the ReLU that precedes it, which leaves that a fraction of the entries.

The two commute, in value and in every derivative. They are swapped only where no code of the user's
can see the tensor between them: in a plain `nn.Sequential`, without hooks.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _is_plain(module: nn.Module, *classes: type[nn.Module]) -> bool:
    return type(module) in classes and "forward" not in vars(module)


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) or getattr(torch_module, f"_global{name}") for name in _HOOKS)


def _is_stage(layers: list[Any]) -> bool:
    """Whether they start with a layer whose output is nobody else's, a ReLU and max pooling."""
    classes = (nn.Conv2d, nn.BatchNorm2d), (nn.ReLU,), (nn.MaxPool2d,)
    return (
        len(layers) >= len(classes)
        and all(
            _is_plain(x, *allowed) and not _has_hooks(x)
            for x, allowed in zip(layers, classes, strict=False)
        )
        and not layers[2].return_indices
        and layers[2].dilation == 1  # or else a window may hold nothing but padding
    )


def _forward(container: Any, input: Tensor) -> Tensor:
    layers = list(container)
    while layers:
        if _is_stage(layers):
            first, _, pool, *layers = layers
            # Unlike `relu`, this does not save its result, which later code may write to.
            input = torch.threshold(pool(first(input)), 0, 0)
        else:
            input = layers.pop(0)(input)
    return input


@contextmanager
def pooling_first(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Only a call of a whole container changes. Its slices and its iteration stay as they are."""
    with ExitStack() as stack:
        for module in modules:
            if _is_plain(module, nn.Sequential) and nn.MaxPool2d in map(type, module.children()):
                vars(module)["forward"] = partial(_forward, module)
                stack.callback(vars(module).pop, "forward")
        yield
