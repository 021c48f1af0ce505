"""Watching each ATen operation of a forward pass, below autograd.

This sees what an autograd graph does not: operations without a gradient, and the insides of
TorchScript, of C++ extensions and of custom functions.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from camber.base.interrupts import allow_interrupt

_is_profiled = torch._C._autograd._profiler_enabled
_VIEWS_WITHOUT_ALIAS = {"_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
BATCH_NORM_KERNELS = frozenset(
    {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit"}
)


@dataclass(frozen=True)
class Operation:
    """What the schema of an operation says.

    Attributes:
        name: Such as `"add"`, also for `add_`. Other namespaces than ATen's keep their prefix.
        positions: Where each argument stands, by name.
        written: The names of the arguments that it writes to.
    """

    name: str
    positions: dict[str, int]
    defaults: dict[str, Any]
    written: tuple[str, ...] = ()
    is_view: bool = False
    is_pointwise: bool = False
    is_random: bool = False
    is_aten: bool = False


@cache
def _describe(function: Any) -> Operation:
    if not isinstance(function, torch._ops.OpOverload):  # A higher-order operator has no schema.
        return Operation(str(function), {}, {})
    name, arguments = function._schema.name.removeprefix("aten::"), function._schema.arguments
    name = name if name.endswith("__") else name.removesuffix("_")
    tags = function.tags
    is_view = function.is_view or name in _VIEWS_WITHOUT_ALIAS or torch.Tag.inplace_view in tags
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    return Operation(
        name,
        {argument.name: position for position, argument in enumerate(arguments)},
        {argument.name: argument.default_value for argument in arguments},
        () if is_view else tuple(written),
        is_view,
        torch.Tag.pointwise in tags,
        torch.Tag.nondeterministic_seeded in tags,
        function.namespace == "aten",
    )


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of an argument or of a result, which may be a list."""
    if isinstance(value, Tensor):
        return [value]
    return [x for x in value if isinstance(x, Tensor)] if isinstance(value, list | tuple) else []


class Call:
    """One call of an operation. `call["dim"]` is an argument, or `None` if there is no such one."""

    __slots__ = ("args", "function", "kwargs", "operation")

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.operation = function, _describe(function)
        self.args, self.kwargs = args, kwargs

    def __getitem__(self, name: str) -> Any:
        position = self.operation.positions.get(name, len(self.args))
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, self.operation.defaults.get(name))

    def operands(self) -> list[tuple[int, Tensor]]:
        """Each tensor that it takes, with the position of its argument."""
        found = []
        for position, value in enumerate((*self.args, *self.kwargs.values())):
            if isinstance(value, Tensor):
                found.append((position, value))
            elif type(value) in (list, tuple):
                found += [(position, item) for item in value if isinstance(item, Tensor)]
        return found

    def written(self) -> list[Tensor]:
        """The tensors that it writes to. The schemas of batch norm are wrong about that."""
        names = self.operation.written
        if self.operation.name in BATCH_NORM_KERNELS:
            names = ("running_mean", "running_var") if self["training"] else ()
        return [tensor for name in names for tensor in tensors_in(self[name])]

    def draws(self) -> bool:
        """Whether it takes numbers from a generator."""
        is_off = self["dropout_p"] == 0 or False in (self["train"], self["training"])
        return self.operation.is_random and not is_off


class Observer:
    """Is told of each operation. Its own operations go unobserved."""

    def before(self, call: Call) -> None:
        """Called before the operation runs."""

    def after(self, call: Call, result: Any) -> None:
        """Called with its result, to which autograd has not yet attached a node."""

    def read(self, tensor: Tensor) -> None:
        """Called when Python takes a tensor's values without an operation, as `tolist` does."""

    def before_writes(self, tensors: Iterable[Tensor]) -> None:
        """Called after the run, before what it wrote to these older tensors is undone."""


def _run_unprofiled(call: Call) -> Any:
    """A profiler has recorded this call on its way to the mode, and would count it twice."""
    tags = getattr(call.function, "tags", None)
    if tags is None or torch.Tag.dynamic_output_shape in tags:  # Its parts show where it waits.
        return call.function(*call.args, **call.kwargs)
    torch._C._autograd._enable_record_function(False)
    try:
        return call.function(*call.args, **call.kwargs)
    finally:
        torch._C._autograd._enable_record_function(True)


class _Observing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observers: Sequence[Observer]) -> None:
        super().__init__()
        self.observers = observers

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled meanwhile, and skipping would import all of Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        allow_interrupt()
        call = Call(func, args, kwargs or {})
        with torch._C.DisableTorchFunction():
            for observer in self.observers:
                observer.before(call)
            result = _run_unprofiled(call) if _is_profiled() else func(*args, **call.kwargs)
            for observer in self.observers:
                observer.after(call, result)
        return result


@contextmanager
def observing(observers: Sequence[Observer]) -> Iterator[None]:
    """Tells the observers of this thread's operations. The list may grow meanwhile."""
    # The mode's own `__enter__` also sets flags of the whole process, which threads would garble.
    torch._C._push_on_torch_dispatch_stack(_Observing(observers))
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def unobserved() -> Iterator[None]:
    """Operations run just as they are called: without modes, transforms, autocast or autograd."""
    guards: Any = torch._C
    with (
        guards.DisableTorchFunction(),
        guards._DisableTorchDispatch(),
        guards._DisableFuncTorch(),
        guards._DisableAutocast(),
        torch.no_grad(),
    ):
        yield
