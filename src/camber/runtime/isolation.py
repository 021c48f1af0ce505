"""Undoes what the user's code does to its model, its data and anything else that it writes to."""

import dataclasses
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
from camber.runtime import records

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


@dataclasses.dataclass(frozen=True)
class Changes:
    """What one run did to the state around it, before that was undone.

    Attributes:
        containers: Each changed table of attributes, list or dict, with its new contents.
        values: Each tensor that was written in place, with its new values.
        data: Each parameter or buffer whose `.data` was replaced, with the replacement.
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

    @torch.no_grad()
    def commit(self, model: nn.Module, trained: Collection[Tensor]) -> None:
        """Makes those to buffers and untrained parameters for good, as a step of training does."""
        spared = set(map(id, trained))
        kept = [x for x in (*model.parameters(), *model.buffers()) if id(x) not in spared]
        memory, identities = set(map(storage_id, kept)), set(map(id, kept))
        tables = {id(own_buffers(module)) for module in model.modules()}
        Changes(
            [(c, batches.detached(new)) for c, new in self.containers if id(c) in tables],
            [pair for pair in self.values if storage_id(pair[0]) in memory],
            [pair for pair in self.data if id(pair[0]) in identities],
        ).apply()


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _is_unchanged(container: Any, copy: Any) -> bool:
    if len(container) != len(copy) or isinstance(container, set):
        return len(container) == len(copy) and container == copy
    same_values = not isinstance(container, dict) or all(
        map(is_, container.values(), copy.values())
    )
    return same_values and all(map(is_, container, copy))


class Isolation(Observer):
    """Takes a snapshot of some modules, and copies any older tensor before it is written."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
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
        elif (
            isinstance(value, np.ndarray)
            and value.flags.writeable
            and not isinstance(value, np.memmap)
        ):
            self._undo.callback(np.copyto, value, value.copy())
        elif isinstance(value, np.random.Generator):
            self._undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, np.random.RandomState | torch.Generator):
            generator: Any = value
            self._undo.callback(generator.set_state, generator.get_state())
        elif type(value) is random.Random:
            self._undo.callback(value.setstate, value.getstate())

    def before(self, call: Call) -> None:
        for tensor in call.written():
            memory = storage_id(tensor)
            if memory is not None and memory not in self._new_memory:
                self._back_up(
                    tensor, (memory, tensor.storage_offset(), tensor.shape, tensor.stride())
                )
        if call.operation.is_random and (generator := call["generator"]) is not None:
            self._undo.callback(generator.set_state, generator.get_state())

    def _back_up(self, tensor: Tensor, place: Any) -> None:
        if place not in self._backups:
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

    def finish(self, result: Any) -> tuple[Any, Changes]:
        """Undoes all changes. The result and its graph first get copies of what was written."""
        containers = [(c, c.copy()) for c, old in self._containers if not _is_unchanged(c, old)]
        containers += [(container, container.copy()) for container in filter(None, self._empty)]
        data = [(x, x.data) for x, old in self._data if not _is_same_view(x, old)]
        values = [(alias, alias.clone()) for _, alias, _ in self._backups.values()]
        try:
            if written := {storage_id(tensor) for tensor, _ in (*values, *data)}:
                stored = [list(c.values() if isinstance(c, dict) else c) for _, c in containers]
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


class BeforeWriting(Observer):
    """Calls `action` just before one of the `tensors` would be written to."""

    def __init__(self, tensors: Iterable[Tensor], action: Callable[[], None]) -> None:
        self._memory, self._action = set(map(storage_id, tensors)) - {None}, action

    def before(self, call: Call) -> None:
        if not self._memory.isdisjoint(map(storage_id, call.written())):
            self._action()


def _is_same_view(tensor: Tensor, other: Tensor) -> bool:
    return storage_id(tensor) == storage_id(other) and tensor.shape == other.shape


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
