"""What a forward pass writes to its model, which a training step must keep.

Every run of the model is undone afterwards, and recorded as `Changes`. A step of training makes
those of its first forward pass final, as a plain training loop would: running statistics, a
data-dependent initialisation and its flag, or a weight that is constrained in place.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from camber.autograd.tensors import storage_id
from camber.runtime.isolation.state import Changes


def written_values(changes: Changes, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """The parameters' values as the forward pass left them. The parameters stay unchanged."""
    replaced = {id(tensor): data for tensor, data in changes.data}
    writes: dict[int | None, list[tuple[Tensor, Tensor]]] = {}
    for view, values in changes.values:
        writes.setdefault(storage_id(view), []).append((view, values))

    def written(parameter: Tensor) -> Tensor:
        value = replaced.get(id(parameter), parameter)
        if storage_id(value) not in writes:
            return value
        memory = value.untyped_storage().clone()
        for view, values in writes[storage_id(value)]:
            _same_view(view, memory).copy_(values)
        return _same_view(value, memory)

    return {name: written(parameter) for name, parameter in parameters.items()}


def _same_view(tensor: Tensor, memory: torch.UntypedStorage) -> Tensor:
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def commit(changes: Changes, model: nn.Module, trained: Collection[Tensor]) -> None:
    """Makes the changes to the model final, except those to the values of trained parameters."""
    if not (changes.containers or changes.values or changes.data):
        return
    attributes = (x for m in model.modules() for x in vars(m).values() if isinstance(x, Tensor))
    skipped = set(map(id, trained))
    own = [x for x in (*model.parameters(), *model.buffers(), *attributes) if id(x) not in skipped]
    memory, identities = set(map(storage_id, own)), set(map(id, own))
    # The only change to such a wrapper is camber's own, which bypasses its forward.
    wrappers = {id(vars(m)) for m in model.modules() if isinstance(m, DistributedDataParallel)}
    Changes(
        [(old, _without_graphs(new)) for old, new in changes.containers if id(old) not in wrappers],
        [(view, values) for view, values in changes.values if storage_id(view) in memory],
        [(tensor, data) for tensor, data in changes.data if id(tensor) in identities],
    ).apply()


def _without_graphs(contents: Any) -> Any:
    """The contents of a container. Tensors are detached, so that the step's graph is freed."""

    def detached(item: Any) -> Any:
        return item.detach() if isinstance(item, Tensor) and item.grad_fn is not None else item

    if isinstance(contents, np.ndarray):
        return contents
    if isinstance(contents, dict):
        return {key: detached(item) for key, item in contents.items()}
    return [detached(item) for item in contents]
