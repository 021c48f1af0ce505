"""Undoes what the user's code does to its model, its data and anything else that it writes to."""

import dataclasses
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from camber.autograd.dispatch import Call, Observer, tensors_in
from camber.autograd.graph import copy_saved, walk
from camber.autograd.modules import own_buffers, own_parameters, without_gradient_hooks
from camber.autograd.tensors import set_version, storage_id, versions, view_base
from camber.base.errors import CamberError
from camber.objective import batches
from camber.runtime.isolation import records
from camber.runtime.isolation.randomness import OWN_GENERATORS

_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, list, set, deque})
_PLAIN = frozenset({bool, int, float, str, type(None)})


@contextmanager
def exposed(chosen: dict[str, Tensor], others: Iterable[Tensor] = ()) -> Iterator[None]:
    """The chosen parameters require grad. Each `.grad` and each gradient hook is put aside."""
    everything = list({id(p): p for p in (*chosen.values(), *others)}.values())
    saved = [(p, p.requires_grad, p.grad) for p in everything]
    try:
        for parameter in everything:
            parameter.grad = None
        for parameter in chosen.values():
            parameter.requires_grad_()
        with without_gradient_hooks(everything):
            yield
        for name, parameter in chosen.items():
            if parameter.grad is not None:
                raise CamberError(
                    f"Code in the model calls backward() itself and wrote {name}.grad, so part of "
                    "the graph is hidden. Turn off custom checkpointing or reversible layers."
                )
    finally:
        for parameter, required, gradient in saved:
            parameter.requires_grad_(required).grad = gradient


@contextmanager
def restoring_buffers(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Undoes what backward passes do to buffers and to the random state, as no observer sees them.

    Integer matrices are left out: they are quantised weights, and too large to copy.
    """
    buffers = (x for module in modules for x in module.buffers(recurse=False))
    kept = [(x, x.clone()) for x in buffers if x.is_floating_point() or x.ndim < 2]
    try:
        with torch.random.fork_rng([], enabled=threading.active_count() == 1):
            yield
    finally:
        for buffer, values in kept:
            buffer.data.copy_(values.detach())


@dataclasses.dataclass(frozen=True)
class Changes:
    """What one run did to the state around it, before that was undone.

    Attributes:
        containers: Each changed table of attributes, list, dict or array, with its new contents.
        values: Each tensor that was written in place, with its new values.
        data: Each of the modules' tensors whose `.data` was replaced, with the replacement.
    """

    containers: Sequence[tuple[Any, Any]] = ()
    values: Sequence[tuple[Tensor, Tensor]] = ()
    data: Sequence[tuple[Tensor, Tensor]] = ()

    def touches(self, tensors: Iterable[Tensor]) -> bool:
        """Whether some of these tensors had other values during the run than they have now."""
        written = {storage_id(tensor) for tensor, _ in (*self.values, *self.data)}
        return bool(written) and not written.isdisjoint(map(storage_id, tensors))

    @torch.no_grad()
    def apply(self) -> None:
        """Makes them again, so that a loss sees the model as its forward pass left it."""
        for container, contents in self.containers:
            _refill(container, contents)
        for tensor, values in self.values:
            tensor.copy_(values)
        for tensor, data in self.data:
            tensor.data = data


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
        return
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _is_unchanged(container: Any, copy: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() == copy.tobytes()
    if len(container) != len(copy) or isinstance(container, set):
        return len(container) == len(copy) and container == copy
    same_values = not isinstance(container, dict) or all(
        map(is_, container.values(), copy.values())
    )
    return same_values and all(map(is_, container, copy))


class Isolation(Observer):
    """Takes a snapshot of some modules, and copies any older tensor before it is written.

    Attributes:
        generators: The given random generators, and those that the modules hold.
    """

    def __init__(self, modules: Sequence[nn.Module], generators: Iterable[Any]) -> None:
        self.generators = list(generators)
        self._undo = ExitStack()
        self._empty: list[Any] = []
        self._containers: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._data: list[tuple[Tensor, Tensor]] = []
        for module in modules:
            self._note_attributes(vars(module))
            for table in (own_parameters(module), own_buffers(module)):
                self._data += [(x, x.data) for _, x in table.items() if x is not None]
                if type(table) is not dict:  # TorchScript keeps its tables in C++.
                    for name, tensor in table.items():
                        self._undo.callback(table.__setitem__, name, tensor)
        for generator in self.generators:
            if isinstance(generator, torch.Generator):  # `before` would save its seeded state.
                self._undo.callback(generator.set_state, generator.get_state())
        self._new_memory: set[int | None] = set()
        self._backups: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}

    def _note_attributes(self, attributes: dict[str, Any]) -> None:
        self._containers.append((attributes, attributes.copy()))
        for name, value in attributes.items():
            if name in records.MODULE_TABLES and type(value) in _CONTAINERS:
                self._note_container(value)
            elif type(value) not in _PLAIN:
                self._note_object(value)

    def _note_container(self, container: Any) -> None:
        if container:
            self._containers.append((container, container.copy()))
        else:
            self._empty.append(container)

    def _note_object(self, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen.add(id(value))
        for item in records.items(value) or ():
            self._note_object(item)
        if type(value) in _CONTAINERS:
            self._note_container(value)
        elif (attributes := records.attributes(value)) is not None:
            self._note_attributes(attributes)
        elif type(value) is Tensor:
            self._data.append((value, value.data))
        elif type(value) is np.ndarray and value.flags.writeable:
            self._containers.append((value, value.copy()))
        elif type(value) in OWN_GENERATORS:
            self.generators.append(value)

    def before(self, call: Call) -> None:
        for tensor in call.written():
            self.back_up(tensor)
        if call.operation.is_random and (generator := call["generator"]) is not None:
            self._undo.callback(generator.set_state, generator.get_state())

    def back_up(self, tensor: Tensor) -> None:
        """Keeps the values of a tensor that is older than this run, to restore them after it."""
        if (memory := storage_id(tensor)) is None:
            if any(tensor is held for held, _ in self._data):
                raise CamberError(
                    "The model writes in place to one of its sparse tensors, which camber cannot "
                    "undo. Assign a new tensor there."
                )
            return
        place = memory, tensor.storage_offset(), tensor.shape, tensor.stride()
        if memory not in self._new_memory and place not in self._backups:
            self._backups[place] = tensor, tensor.detach(), tensor.clone()
            for version in versions([tensor]):
                self._undo.callback(set_version, tensor, version)
            if view_base(tensor).grad_fn is None:
                self._undo.callback(partial(_forget_history, view_base(tensor)))

    def after(self, call: Call, result: Any) -> None:
        if not (call.operation.is_view or call.operation.written):
            self._new_memory.update(map(storage_id, tensors_in(result)))
        elif call.operation.name == "lift_fresh" and result.untyped_storage().resizable():
            self._new_memory.add(storage_id(result))  # NumPy's memory would not be resizable.

    @property
    def written(self) -> list[Tensor]:
        """The older tensors that the run has written to."""
        return [alias for _, alias, _ in self._backups.values()]

    def finish(self, result: Any) -> tuple[Any, Changes]:
        """Undoes all changes. The result and its graph first get copies of what was written."""
        containers = [(c, c.copy()) for c, old in self._containers if not _is_unchanged(c, old)]
        containers += [(container, container.copy()) for container in filter(None, self._empty)]
        data = [(x, x.data) for x, old in self._data if not _is_same_view(x, old)]
        values = [(alias, alias.clone()) for alias in self.written]
        try:
            if written := {storage_id(tensor) for tensor, _ in (*values, *data)}:
                stored = [records.contents(new) for _, new in containers]
                result = _with_copies(result, stored, lambda x: storage_id(x) in written)
        finally:
            self._restore({id(container) for container, _ in containers}, {id(x) for x, _ in data})
        return result, Changes(containers, values, data)

    def _restore(self, containers: set[int], data: set[int]) -> None:
        with torch.no_grad():
            for _, alias, values in reversed(self._backups.values()):
                alias.data.copy_(values)
        for tensor, old in self._data if data else ():
            if id(tensor) in data:
                tensor.data = old
        for container in filter(None, self._empty):
            container.clear()
        for container, old in self._containers if containers else ():
            if id(container) in containers:
                _refill(container, old)
        self._undo.close()


class Tripwire(Observer):
    """Calls `action` just before an operation would write to one of the `tensors`, or use one."""

    def __init__(
        self, tensors: Iterable[Tensor], action: Callable[[], None], *, on_reads: bool = False
    ) -> None:
        self._memory, self._action = set(map(storage_id, tensors)) - {None}, action
        self._on_reads = on_reads

    def before(self, call: Call) -> None:
        touched = [x for _, x in call.operands()] if self._on_reads else call.written()
        if not self._memory.isdisjoint(map(storage_id, touched)):
            self._action()


def _is_same_view(tensor: Tensor, other: Tensor) -> bool:
    if storage_id(tensor) is None:
        return storage_id(other) is None
    places = ((storage_id(x), x.storage_offset(), x.shape, x.stride()) for x in (tensor, other))
    return next(places) == next(places)


def _forget_history(tensor: Tensor) -> None:
    """Writing a tensor with a graph into a buffer has made the buffer a part of that graph."""
    if tensor.grad_fn is not None:
        tensor.detach_()


def _with_copies(result: Any, stored: list[list[Any]], is_written: Callable[[Tensor], bool]) -> Any:
    """Takes the values of the changed containers as well, as a loss may read their graphs."""
    roots = [*batches.tensors(result), *(x for own in stored for x in own if isinstance(x, Tensor))]
    copy_saved(walk(*roots), is_written)
    return batches.map_leaves(
        lambda x: x.clone() if isinstance(x, Tensor) and is_written(x) else x, result
    )
