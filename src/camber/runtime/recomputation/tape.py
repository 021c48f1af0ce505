"""Records the blocks of a forward pass, and takes their saved tensors out of the graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from camber.autograd.dispatch import BATCH_NORM_KERNELS, Call, Observer, tensors_in, unobserved
from camber.autograd.graph import Node, creation_order, next_creation_order, own_saved, reachable
from camber.autograd.tensors import is_plain, storage_id
from camber.runtime.isolation.randomness import RandomState
from camber.runtime.recomputation.footprint import Footprint, GraphSize
from camber.runtime.recomputation.replay import Block, Held, Replayer, Step, View, replaced
from camber.tracing.axis_rules import UNINITIALISED


def repeated_modules(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those after which a block may end: the members of lists or, if there are none, all."""
    hookable = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
    lists = (module for module in hookable if isinstance(module, nn.ModuleList | nn.Sequential))
    members = {id(member) for own in lists for member in own}
    return [module for module in hookable if not members or id(module) in members]


class Tape(Observer):
    """Records within the model's checkpoints, and everywhere once the graph outgrows its `room`.

    Only ATen's own operations on plain tensors are recorded, and only for their floating-point
    results. Whatever else a block reads is held. So a replay takes the same indices and masks.

    Args:
        size: Counts the bytes of this forward pass.
        room: The bytes that may be stored.
        check: Is told of the footprint so far as each block ends.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        replayer: Replayer,
        size: GraphSize,
        room: int,
        check: Callable[[Footprint], None],
    ) -> None:
        self._modules, self._replayer, self._size = modules, replayer, size
        self._room, self._check = room, check
        self._checkpoints, self._is_over, self._hooks = 0, False, ExitStack()
        self._held: dict[int | None, Held] = {}
        self._counted: set[Held] = set()
        self._cuts: list[int] = []
        self._random_state: RandomState | None = None
        self._stored = self._held_bytes = self._largest = 0
        self._start_block()

    def _start_block(self) -> None:
        self._steps: list[Step] = []
        self._slots = WeakKeyDictionary[UntypedStorage, int]()
        self._unwritten: set[int] = set()
        self._unrecorded = 0  # The block's bytes from before the recording began.
        self._slot_count, self._nodes, self._awaiting_node = 0, list[Node](), list[Tensor]()
        self._first_node, self._first_byte = next_creation_order(), self._size.differentiable

    @property
    def _block_bytes(self) -> int:
        return self._size.differentiable - self._first_byte

    @property
    def footprint(self) -> Footprint:
        """The block that is open keeps its tensors, as the backward pass starts with it."""
        size, dropped = self._block_bytes, self._first_byte - self._stored
        cuts = tuple(self._cuts if dropped else ())
        return Footprint(cuts, self._stored + size, dropped, self._held_bytes, self._largest, size)

    def close(self) -> None:
        """Removes its hooks, and lets go of the open block."""
        self._hooks.close()
        self._start_block()

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        """What a checkpoint of the model's runs in."""
        self._end_block()
        self._checkpoints += 1
        try:
            yield
        finally:
            self._checkpoints -= 1
        self._end_block()

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        """A block must be worth what is held for the next one."""
        with unobserved():
            handed_on = sum(x.numel() * x.element_size() for x in tensors_in(output))
        if self._block_bytes >= max(self._room // 4, 3 * handed_on):
            self._end_block()

    def before(self, call: Call) -> None:
        if self._held:
            self.before_writes(call.written())
        if self._checkpoints or self._is_over:
            self._attach_nodes()
            draws = call.operation.is_random and call.draws()
            self._random_state = RandomState.before(call) if draws else None

    def before_writes(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (held := self._held.pop(storage_id(tensor), None)) is not None:
                held.storage = held.storage.clone()

    def read(self, tensor: Tensor) -> None:
        """Python may write through the memory that it gets."""
        with unobserved():
            self._forget([tensor])

    def after(self, call: Call, result: Any) -> None:
        if (self._checkpoints or self._is_over) and not call.operation.is_view:
            self._awaiting_node = tensors_in(result)
            self._record(call, self._awaiting_node)
        if not self._is_over and self._stored + self._block_bytes > self._room:
            self._is_over, self._unrecorded = True, 0 if self._checkpoints else self._block_bytes
            for module in repeated_modules(self._modules):
                self._hooks.callback(module.register_forward_hook(self._after_module).remove)

    def _attach_nodes(self) -> None:
        """Autograd gives a result its node only after the operation has returned."""
        self._nodes += [tensor.grad_fn for tensor in self._awaiting_node]
        self._awaiting_node = []

    def _slot_of(self, tensor: Tensor) -> int | None:
        return self._slots.get(tensor.untyped_storage()) if is_plain(tensor) else None

    def _forget(self, tensors: Iterable[Tensor]) -> None:
        """From now on these count as made outside the block."""
        for tensor in tensors:
            if storage_id(tensor) is not None:
                self._slots.pop(tensor.untyped_storage(), None)

    def _record(self, call: Call, results: list[Tensor]) -> None:
        operands, written = [tensor for _, tensor in call.operands()], call.written()
        # The running statistics of a batch norm are written, but do not enter its results.
        scratch = written if call.operation.name in BATCH_NORM_KERNELS else []
        written = [] if scratch else written
        changed = set(map(self._slot_of, written))
        # Memory that is read before any operation has written it was filled by a foreign kernel.
        self._unwritten -= changed
        self._forget([x for x in operands if self._slot_of(x) in self._unwritten])
        if None in changed or not self._is_replayable(call, operands, results):
            return self._forget(written)

        views: list[View] = []

        def describe(value: Tensor) -> View | Tensor:
            if any(value is tensor for tensor in scratch):
                return value.detach().clone()
            memory = self._slot_of(value) or self._held.setdefault(
                storage_id(value), Held(value.untyped_storage())
            )
            views.append(View.of(value, memory))
            return views[-1]

        args, kwargs = replaced(Tensor, describe, call.args, call.kwargs)
        old = set(map(storage_id, operands))
        made = [
            self._new_slot(x) if x.is_floating_point() and storage_id(x) not in old else None
            for x in results
        ]
        slots: Any = changed | {view.memory for view in made if view is not None}
        self._unwritten |= slots if call.operation.name in UNINITIALISED else set()
        self._steps.append(
            Step(call.function, args, kwargs, views, made, slots, self._random_state)
        )

    def _new_slot(self, tensor: Tensor) -> View:
        self._slot_count += 1
        self._slots[tensor.untyped_storage()] = self._slot_count
        return View.of(tensor, self._slot_count)

    def _is_replayable(self, call: Call, operands: list[Tensor], results: list[Tensor]) -> bool:
        if not (call.operation.is_aten and all(map(is_plain, (*operands, *results)))):
            return False
        if torch.is_grad_enabled():
            return any(x.is_floating_point() for x in (*results, *call.written()))
        # A custom function's forward may unpack a quantised weight, which must not be held.
        outside = (x for x in operands if self._slot_of(x) is None)
        held = sum(x.nbytes for x in outside if x.untyped_storage() not in self._resident)
        return held <= sum(x.nbytes for x in results)

    @cached_property
    def _resident(self) -> set[UntypedStorage]:
        """The memory that the model holds anyway."""
        tensors = (x for m in self._modules for x in (*m.parameters(False), *m.buffers(False)))
        return {tensor.untyped_storage() for tensor in tensors if is_plain(tensor)}

    def _end_block(self) -> None:
        with unobserved():
            self._attach_nodes()
            self._stored += self._unrecorded if self._drop_saved_tensors() else self._block_bytes
        self._largest = max(self._largest, self._block_bytes)
        self._held = {key: held for key, held in self._held.items() if held in self._counted}
        self._start_block()
        self._cuts.append(self._first_node)
        self._check(self.footprint)

    def _drop_saved_tensors(self) -> bool:
        def sources(node: Node) -> Iterator[Node]:
            found = (source for source, _ in node.next_functions if source is not None)
            return (source for source in found if creation_order(source) >= self._first_node)

        handles, saved = [], {}
        for node in reachable(self._nodes, sources):
            for handle, tensor in own_saved(node):
                if (slot := self._slot_of(tensor)) is not None and slot not in self._unwritten:
                    handles.append((handle, view := View.of(tensor, slot)))
                    saved[view] = tensor
        if not saved:
            return False
        block = Block(self._steps, saved)
        for handle, view in handles:
            handle.register_hooks(lambda _, packed=(block, view): packed, self._replayer.unpack)
        new = block.held.keys() - self._counted
        self._held_bytes += sum(x.storage.nbytes() for x in new if x.storage not in self._resident)
        self._counted |= new
        return True
