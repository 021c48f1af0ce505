"""The operations of one block, and running them again.

Tensors are followed by their memory, so views need no steps of their own. A *slot* is the number
of a piece of memory that the block has made.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from camber.autograd.dispatch import tensors_in, unobserved
from camber.autograd.tensors import absolute_sums, rounding
from camber.base.errors import CamberError
from camber.base.float32 import torch_float32
from camber.runtime.isolation.randomness import RandomState

Slots = dict[int, UntypedStorage]


@dataclass(eq=False)
class Held:
    """Memory from outside a block. It is replaced by a copy before anything writes to it."""

    storage: UntypedStorage


class View(NamedTuple):
    """A tensor, as a place in a slot or in held memory."""

    memory: int | Held
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, memory: int | Held) -> "View":
        return cls(
            memory, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
        )

    def read(self, slots: Slots) -> Tensor:
        storage = self.memory.storage if isinstance(self.memory, Held) else slots[self.memory]
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[2:])


def replaced(
    kind: type, replace: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An operation's arguments, with `replace(x)` for each x of that kind, in a list too."""

    def one(value: Any) -> Any:
        return replace(value) if isinstance(value, kind) else value

    def argument(value: Any) -> Any:
        return list(map(one, value)) if type(value) in (list, tuple) else one(value)

    return list(map(argument, args)), {name: argument(value) for name, value in kwargs.items()}


class Step(NamedTuple):
    """One operation, with views in place of its tensors.

    Attributes:
        operands: All those views.
        results: For each tensor that it returns, where that went, if it got a slot.
        changed: The slots that it makes or writes to.
        random_state: That of the generator before it drew, if it did.
    """

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[View]
    results: list[View | None]
    changed: set[int]
    random_state: RandomState | None

    def run(self, slots: Slots) -> None:
        args, kwargs = replaced(View, lambda view: view.read(slots), self.args, self.kwargs)
        with self.random_state.restored() if self.random_state else nullcontext():
            results = tensors_in(self.function(*args, **kwargs))
        for view, result in zip(self.results, results, strict=True):
            if view is None:
                continue
            assert isinstance(view.memory, int)
            if View.of(result, view.memory) == view:
                slots[view.memory] = result.untyped_storage()
            else:  # A switch of the backend may have chosen a kernel with another layout.
                slots[view.memory] = result.new_empty(0).untyped_storage()
                view.read(slots).copy_(result)


class Block:
    """The steps that give one block's saved tensors.

    Args:
        saved: Those tensors, while the graph still has them.
    """

    def __init__(self, steps: list[Step], saved: dict[View, Tensor]) -> None:
        self._views, self.checksums = list(saved), absolute_sums(saved.values())
        needed = {view.memory for view in saved}
        # Each step that is needed, with the slots that no later one reads.
        self._steps: list[tuple[Step, set[int]]] = []
        for step in reversed(steps):
            if not needed.isdisjoint(step.changed):
                touched = {view.memory for view in step.operands} | step.changed
                self._steps.append((step, {x for x in touched - needed if isinstance(x, int)}))
                needed |= touched
        self._steps.reverse()
        read = (view.memory for step, _ in self._steps for view in step.operands)
        self.held = dict.fromkeys(memory for memory in read if isinstance(memory, Held))

    def replay(self) -> Slots:
        slots: Slots = {}
        for step, finished in self._steps:
            step.run(slots)
            for slot in finished:
                del slots[slot]
        return slots

    def differs(self, slots: Slots) -> Tensor:
        """Whether a replay has given other tensors. A GPU may add in another order each time."""
        found = absolute_sums(view.read(slots) for view in self._views)
        tolerance = max(rounding(view.dtype) for view in self._views)
        return ~torch.isclose(found, self.checksums, tolerance, 0, equal_nan=True).all()


class Replayer:
    """Holds the saved tensors of one block at a time, for all the graphs of a job.

    Args:
        pinning: Gives a context in which the memory that a block reads can be read.
    """

    def __init__(self, pinning: Callable[[Any], AbstractContextManager[Any]]) -> None:
        self._pinning = pinning
        self._latest: tuple[Block, Slots] | None = None
        self._faults: list[Tensor] = []

    def unpack(self, packed: tuple[Block, View]) -> Tensor:
        (block, view), latest = packed, self._latest
        if latest is None or latest[0] is not block:
            latest = self._latest = None  # The last block's memory is freed first.
            latest = self._latest = block, self._replay(block)
        with unobserved():
            return view.read(latest[1])

    def _replay(self, block: Block) -> Slots:
        # The forward pass ran at the highest precision, whatever the products do.
        with self._pinning(x.storage for x in block.held), unobserved(), torch_float32("highest"):
            slots = block.replay()
            if len(block.checksums):
                self._faults.append(block.differs(slots))
                block.checksums = block.checksums[:0]
        return slots

    @contextmanager
    def session(self) -> Iterator[None]:
        """At its end the last block is freed, and the work is refused if a replay was wrong."""
        try:
            yield
        finally:
            faults, self._faults, self._latest = self._faults, [], None
        if faults and bool(torch.stack([x.to(faults[0].device) for x in faults]).any()):
            raise CamberError(
                "A block of the model gave other values when it was recomputed. Does a kernel "
                "outside PyTorch write to its tensors? Turn checkpointing off, and raise `memory`."
            )
