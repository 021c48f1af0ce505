"""Whole weights and vectors that take memory only while an operation reads them.

The model runs on *stand-ins*: plain tensors of the whole shape, whose memory has been given back.
Just before an operation reads one, in the forward pass or in any backward pass, it is gathered into
that same memory. So the graph, and all that reads it, is that of a model without shards.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from camber.autograd import fsdp
from camber.autograd.dispatch import Call, Observer, observing
from camber.autograd.hooks import OwnHook
from camber.autograd.tensors import storage_id, summing_dtype
from camber.base.errors import CamberError
from camber.linalg.layout import Layout
from camber.runtime import ranks
from camber.runtime.shards.exchange import Exchange
from camber.runtime.shards.layout import ShardedLayout, Sharding
from camber.tracing.axis_rules import SHAPE_ONLY

_READ_NO_VALUES = SHAPE_ONLY | {"alias", "detach"}
_KEPT_SHARE = 8  # Up to this part of the weights' bytes stays gathered between operations.
_NOT_WORTH_FREEING = 2**24


class _StandIn(NamedTuple):
    """How to fill one stand-in.

    Attributes:
        memory: A tensor on the stand-in's memory, with a version counter of its own.
        offer: The offer that has its shards, or `None` for the weights.
    """

    memory: Tensor
    name: str
    offer: int | None


class Shards(Observer):
    """A sharded model during one job.

    Attributes:
        parameters: All of them by name, with stand-ins for the sharded ones.
        layout: That of the vectors in the `chosen` parameters.
        owners: For each of those, the rank that holds its Kronecker factors.
    """

    def __init__(
        self, model: nn.Module, mesh: Any, group: Any, chosen: Layout, memory: int
    ) -> None:
        self._modules, self._originals = list(model.modules()), dict(model.named_parameters())
        shardings = {name: Sharding.of(p, mesh) for name, p in self._originals.items()}
        self.device = torch.empty(0, device=mesh.device_type).device
        self.exchange = Exchange(shardings, group, self.device)
        self.layout = ShardedLayout(chosen, shardings, group)
        self.group, self.owners = group, _deal(chosen, ranks.world_size(group))
        self._stand_ins: dict[UntypedStorage, _StandIn] = {}
        self._gathered: OrderedDict[UntypedStorage, int] = OrderedDict()
        self._pinned: set[UntypedStorage] = set()
        self._weights = -1
        self.parameters: dict[str, Tensor] = dict(self._originals)
        dtypes = fsdp.policy_dtypes(self._modules)
        for name, parameter in self._originals.items():
            if id(parameter) in dtypes:
                whole = self._stand_in(name, dtypes[id(parameter)] or parameter.dtype, None)
                self.parameters[name] = nn.Parameter(whole, parameter.requires_grad)
        self._by_original = {id(self._originals[n]): p for n, p in self.parameters.items()}
        share = sum(p.nbytes for p in self.parameters.values()) // _KEPT_SHARE
        self._room = max(share, min(memory // 64, _NOT_WORTH_FREEING))

    @torch.inference_mode(False)
    def _stand_in(self, name: str, dtype: torch.dtype, offer: int | None) -> Tensor:
        whole = torch.empty(self._originals[name].shape, dtype=dtype, device=self.device)
        self._stand_ins[whole.untyped_storage()] = _StandIn(whole.data, name, offer)
        whole.untyped_storage().resize_(0)
        return whole

    def stand_in_for(self, parameter: Tensor) -> Tensor:
        return self._by_original.get(id(parameter), parameter)

    def swapped(self) -> AbstractContextManager[None]:
        """The model holds its stand-ins."""
        return fsdp.bypassed(self._modules, self._by_original)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Stand-ins can be read within this. All ranks must enter it, and they leave together."""
        with self.exchange.offering(self._own_weight) as self._weights:
            try:
                with observing([self]):
                    yield
            except Exception:
                self.exchange.settle()  # The others learn of the error when their work has ended.
                raise
            finally:
                self._pinned.clear()
                self._release(0, ())
            self.exchange.settle()

    def _own_weight(self, name: str) -> Tensor:
        original: Any = self._originals[name]
        return original.to_local().detach().to(self.parameters[name].dtype)

    @contextmanager
    def lending(self, vector: Tensor, layout: Layout) -> Iterator[dict[str, Tensor]]:
        """Stand-ins for a vector of which this rank has these entries, in the weights' types."""
        assert isinstance(layout, ShardedLayout)
        shards, like = layout.split(vector), self.parameters
        with self.exchange.offering(lambda name: shards[name].to(like[name].dtype)) as offer:
            parts = {name: self._stand_in(name, like[name].dtype, offer) for name in shards}
            try:
                yield parts
            finally:
                for part in parts.values():
                    del self._stand_ins[part.untyped_storage()]

    @contextmanager
    def scattering(
        self, account: int, names: Iterable[str], index: int | None = None
    ) -> Iterator[None]:
        """Backward passes add their gradients to an account as they come, and return zeros.

        A sum's key is its parameter's name, or else (name, index).
        """

        def scatter(name: str, gradient: Tensor) -> Tensor:
            wide = gradient.to_dense().to(summing_dtype([gradient.dtype]))
            self.exchange.scatter(account, name, wide, None if index is None else (name, index))
            return gradient.new_zeros(()).expand_as(gradient)

        with ExitStack() as stack:
            for name in names:
                stack.callback(self.parameters[name].register_hook(OwnHook(scatter, name)).remove)
            yield

    @contextmanager
    def pinning(self, storages: Iterable[UntypedStorage]) -> Iterator[None]:
        """Those among them that are stand-ins stay gathered, for operations that go unobserved."""
        added = [x for x in storages if x in self._stand_ins and x not in self._pinned]
        self._pinned.update(added)
        try:
            self._gather(added)
            yield
        finally:
            self._pinned.difference_update(added)

    def read(self, tensor: Tensor) -> None:
        if (storage := self._storage_of(tensor)) is not None:
            self._pinned.add(storage)
            self._gather([storage])

    def before(self, call: Call) -> None:
        if self.exchange.is_busy or call.operation.name in _READ_NO_VALUES:
            return
        operands = [tensor for _, tensor in call.operands()]
        if any(map(fsdp.is_dtensor, operands)):
            raise CamberError(
                "The model, the loss or the penalty uses a DTensor that it does not get from the "
                "model's modules at that moment. Read sharded parameters through the model."
            )
        for storage in map(self._storage_of, call.written()):
            if storage is not None:
                name = self._stand_ins[storage].name
                raise CamberError(f"The forward pass writes to {name}, which is sharded.")
        self._gather([x for x in map(self._storage_of, operands) if x is not None])

    def _storage_of(self, tensor: Tensor) -> UntypedStorage | None:
        """That of a stand-in or a view of one."""
        storage = None if storage_id(tensor) is None else tensor.untyped_storage()
        return storage if storage in self._stand_ins else None

    def _gather(self, storages: Sequence[UntypedStorage]) -> None:
        for storage in storages:
            if storage in self._gathered:
                self._gathered.move_to_end(storage)
                continue
            memory, name, offer = self._stand_ins[storage]
            self._release(self._room - memory.nbytes, storages)
            whole = self.exchange.gather(self._weights if offer is None else offer, name)
            with self.exchange.unobserved():
                storage.resize_(memory.nbytes)
                memory.copy_(whole.view(memory.shape))
            self._gathered[storage] = memory.nbytes

    def _release(self, room: int, needed: Sequence[UntypedStorage]) -> None:
        """Gives back the memory of those that were read longest ago, until the rest fit."""
        held = sum(self._gathered.values())
        for storage in list(self._gathered):
            if held <= room > 0:
                break
            if storage not in self._pinned and not any(storage is other for other in needed):
                held -= self._gathered.pop(storage)
                storage.resize_(0)


def own_part(shards: Shards | None, name: str, whole: Tensor) -> Tensor:
    """What this rank holds of a result that is shaped like a parameter."""
    return whole if shards is None else shards.layout.shardings[name].own(whole)


def _deal(layout: Layout, count: int) -> dict[str, int]:
    """Gives each module's parameters to the rank that has the fewest entries so far."""
    modules: dict[str, list[str]] = {}
    for name in layout.shapes:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    sizes = partial(_entries, layout.slices)
    loads, owners = [0] * count, dict[str, int]()
    for names in sorted(modules.values(), key=sizes, reverse=True):
        rank = loads.index(min(loads))
        loads[rank] += sizes(names)
        owners |= dict.fromkeys(names, rank)
    return owners


def _entries(slices: Mapping[str, slice], names: list[str]) -> int:
    return sum(slices[name].stop - slices[name].start for name in names)
