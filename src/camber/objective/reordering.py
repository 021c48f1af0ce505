"""Runs max pooling before the ReLU that precedes it, which leaves that a fraction of the entries.

The two commute, in value and in every derivative. They are swapped only where no code of the user's
can see the tensor between them: in a plain `nn.Sequential`, without hooks.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _is_plain(module: nn.Module, *classes: type[nn.Module]) -> bool:
    return type(module) in classes and "forward" not in vars(module)


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) or getattr(torch_module, f"_global{name}") for name in _HOOKS)


def _may_swap(before: nn.Module | None, relu: nn.Module, pool: nn.Module) -> bool:
    if not (_is_plain(relu, nn.ReLU) and _is_plain(pool, nn.MaxPool2d)):
        return False
    if _has_hooks(relu) or _has_hooks(pool) or pool.return_indices or pool.dilation != 1:
        return False
    # A ReLU in place also changes its input, which must then be nobody else's.
    return not relu.inplace or (
        before is not None
        and _is_plain(before, nn.Conv2d, nn.BatchNorm2d)
        and not _has_hooks(before)
    )


def _forward(container: Any, input: Tensor) -> Tensor:
    layers, before = list(container), None
    while layers:
        swaps = len(layers) > 1 and _may_swap(before, *layers[:2])
        before = layers.pop(1 if swaps else 0)
        input = before(input)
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
