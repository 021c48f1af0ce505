"""`extend`: records the module calls of a forward pass, and stores the record in its graph.

The outermost module returns a copy of its output, and the record goes into the metadata of that
copy's node. It refers only to earlier nodes, so it forms no reference cycle, and it is freed with
the graph's saved tensors.
"""

import copy
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from camber.autograd.hooks import OwnHook
from camber.autograd.interception import pass_keeps_graph
from camber.autograd.replacements.overrides import is_transformed
from camber.base.errors import InvalidArgument
from camber.hbp.chain import Call, is_layer, port_of

RECORD, COMPUTED = "camber.record", "camber.computed"  # keys of a node's metadata
EXTENDED: WeakSet[nn.Module] = WeakSet()

M = TypeVar("M", bound=nn.Module)
_clock = count()


@dataclass
class Visit(Call):
    """One call of an extended module.

    Attributes:
        time: Its place among all calls, by their start.
        inputs: The tensors that it was given, and `value` the first that it returned, detached.
        results: The tensors that it returned, with their graph, if it has parameters or is a loss.
        arguments: For a loss, the positional and the keyword arguments.
        seen: The user's own tensors that went in or out, which may retain their gradient.
    """

    time: int = 0
    is_outermost: bool = False
    inputs: list[Tensor] = field(default_factory=list)
    value: Tensor | None = None
    results: list[Tensor] = field(default_factory=list)
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    seen: list[ref[Tensor]] = field(default_factory=list)


class Record(list[Visit]):
    """The calls within one outermost call, inner ones first."""

    def release(self, cotangents: Any) -> None:
        if not pass_keeps_graph():
            self.clear()


@dataclass
class State:
    """What an extended module holds. A copy or a pickle of it starts empty.

    Attributes:
        record: That of its last call, if the output had no tensor to hang it on.
        products: The block products of its parameters, which hold a graph.
        handles: Those of its hooks. A copy has the hooks, but not their handles.
    """

    has_hooks: bool = False
    record: Record = field(default_factory=Record)
    products: dict[Any, Any] = field(default_factory=dict)
    handles: list[RemovableHandle] = field(default_factory=list)

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return State, (self.has_hooks,)


def state_of(module: nn.Module) -> State:
    return vars(module)["_camber_state"]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.disabled = 0
        self.running: list[tuple[Visit, FrameType]] = []
        self.record = Record()


_thread = _Thread()


class disable:
    """Within this context, forward passes of extended modules keep nothing for the extensions."""

    def __enter__(self) -> None:
        _thread.disabled += 1

    def __exit__(self, *exception: object) -> None:
        _thread.disabled -= 1


def extend(module: M, debug: bool = False, use_converter: bool = False) -> M:
    """Makes a model or a loss, and all modules in it, visible to `backpack`.

    Its outputs, gradients and state stay what they were. A second call adds nothing.

    Args:
        module: It is changed in place, and returned.
        debug: Print each module.
        use_converter: Has no effect, as no model needs converting.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InvalidArgument(
            f"extend takes an nn.Module that is not scripted, not a {type(module).__name__}."
        )
    for name, inner in module.named_modules():
        # A scripted module takes no hooks, and a parametrization's output is no activation.
        if isinstance(inner, torch.jit.ScriptModule) or "parametrizations" in name.split("."):
            continue
        if debug:
            print("[DEBUG] Extending", inner)
        state = vars(inner).setdefault("_camber_state", State())
        if not state.has_hooks:
            state.has_hooks = True
            state.handles = [
                inner.register_forward_pre_hook(_enter, with_kwargs=True),
                inner.register_forward_hook(_leave, with_kwargs=True, always_call=True),
            ]
            EXTENDED.add(inner)
    return module


def remove_hooks() -> None:
    """Undoes every call of `extend`."""
    for module in list(EXTENDED):
        state = state_of(module)
        if state.handles:
            state.has_hooks = False
            EXTENDED.remove(module)
        while state.handles:
            state.handles.pop().remove()


def memory_cleanup(module: nn.Module) -> None:
    """Frees the graphs that this one module holds, such as that of its parameters' `hmp`."""
    if "_camber_state" in vars(module):
        state = state_of(module)
        state.record, state.products = Record(), {}


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed())


def _tensors(tree: Any) -> list[Tensor]:
    """The tensors in any nesting of tuples, lists and dicts."""
    if isinstance(tree, tuple | list | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in _tensors(item)]
    return [tree] if isinstance(tree, Tensor) else []


def _map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if not _tensors(tree):
        return tree
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        mapping = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = _map_tensors(function, item)
        return mapping
    items = [_map_tensors(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _forget_interrupted(frame: FrameType | None) -> None:
    """Ctrl-C skips even the hooks that are always called, and so leaves calls that never end."""
    running, live = _thread.running, set()
    while frame is not None and frame is not running[-1][1]:
        live.add(frame)
        frame = frame.f_back
    if frame is None:
        running[:] = [entry for entry in running if entry[1] in live]


def _enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _is_eager() or not torch.is_grad_enabled():
        return
    EXTENDED.add(module)  # It may be a copy of an extended module.
    caller = sys._getframe(1)
    if _thread.running:
        _forget_interrupted(caller)
    if not _thread.running:
        _thread.record = Record()
    given = [tensor for item in (*args, *kwargs.values()) for tensor in _tensors(item)]
    inputs = [tensor.detach() for tensor in given]
    visit = Visit(
        name="",
        module=module,
        source=port_of(given[0]) if given else None,
        input=inputs[0] if len(inputs) == 1 and is_layer(module) else None,
        time=next(_clock),
        is_outermost=not _thread.running,
        inputs=inputs,
        seen=[ref(tensor) for tensor in given],
    )
    _thread.running.append((visit, caller))


def _leave(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if not _is_eager() or not _thread.running or _thread.running[-1][0].module is not module:
        return None
    visit, record = _thread.running.pop()[0], _thread.record
    if visit.is_outermost:
        _thread.record = Record()
    results = _tensors(output)
    live = [tensor for tensor in results if tensor.grad_fn is not None]
    has_parameters = next(module.parameters(), None) is not None
    nodes: list[Any] = [tensor.grad_fn for tensor in live if has_parameters]
    for node in nodes:
        node.metadata[COMPUTED] = True
    if _thread.disabled:
        return None
    if live:
        visit.output, visit.value = port_of(live[0]), results[0].detach()
        if not has_parameters and _is_loss(visit, output, record):
            visit.arguments = args, kwargs
        if has_parameters or visit.arguments:
            visit.results = results
    visit.seen += map(ref, live)
    record.append(visit)
    if not visit.is_outermost or output is None:
        return None
    # An output without tensors, such as a distribution, cannot carry the record.
    state_of(module).record = Record() if results else record
    return _map_tensors(lambda leaf: _carrying(leaf, record), output) if live else None


def _is_loss(visit: Visit, output: Any, record: Record) -> bool:
    """A loss of `torch.nn`, or a module of the user's that gives a scalar without one."""
    if any(cls.__module__ == nn.MSELoss.__module__ for cls in type(visit.module).__mro__):
        return isinstance(output, Tensor)
    is_scalar = isinstance(output, Tensor) and output.ndim == 0
    return is_scalar and visit.is_outermost and not any(inner.arguments for inner in record)


def _carrying(output: Tensor, record: Record) -> Tensor:
    """A copy of the output, whose node holds the record."""
    if output.grad_fn is None:
        return output
    carrier: Any = output.clone()
    vars(carrier).update(vars(output))
    carrier.grad_fn.metadata[RECORD] = record
    carrier.grad_fn.register_prehook(OwnHook(record.release))
    record[-1].seen.append(ref(carrier))
    return carrier
