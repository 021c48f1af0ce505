"""Checksums of a model that are the same in every process, for results that outlive a call."""

import zlib
from collections.abc import Iterator
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from camber.autograd.modules import own_forward_hooks, unsaved_buffers
from camber.runtime.isolation import records

_WIDENED = 2**20  # The entries that a checksum holds as 64-bit integers at a time.
_INTEGERS = {1: torch.uint8, 2: torch.int16}
_DEPTH = 3  # Of the containers and records within an attribute that are searched.
# Hugging Face writes these into a configuration when it saves the model.
_OF_THE_FILE = frozenset({"architectures", "dtype", "torch_dtype", "transformers_version"})


def settings_of(model: nn.Module) -> dict[str, int]:
    """A checksum by dotted name for each attribute, hook and buffer outside `state_dict`."""
    found: dict[str, int] = {}
    for path, module in model.named_modules():
        own = {n: x for n, x in vars(module).items() if n not in records.MODULE_TABLES}
        hooks = [hook for hook in own_forward_hooks(module) if not _only_observes(hook)]
        own |= {**unsaved_buffers(module), "forward hooks": hooks}
        own = {n: x for n, x in own.items() if n not in ("training", "name_or_path")}
        for name, value in own.items():
            for key, described in _described(f"{path}.{name}".lstrip("."), value, _DEPTH):
                found[key] = zlib.crc32(repr(described).encode())
    return found


def _only_observes(hook: Any) -> bool:
    """Hugging Face leaves such hooks behind once it has been asked for hidden states."""
    return getattr(hook, "__name__", None) == "output_capturing_hook"


def _described(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """A record, such as a configuration, has an entry for each of its public attributes."""
    attributes = None if callable(value) or isinstance(value, Enum) else records.attributes(value)
    if attributes is None:
        yield name, _plain(value, depth)
    elif depth:
        for key, own in attributes.items():
            if not key.startswith("_") and key not in _OF_THE_FILE:
                yield from _described(f"{name}.{key}", own, depth - 1)


def _plain(value: Any, depth: int) -> Any:
    """Something whose `repr` holds no address. It is `None` for what cannot be told."""
    if isinstance(value, Number | str | Enum | torch.dtype):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(value.tobytes())
    if type(value) is Tensor:  # One that has a gradient was computed from the parameters.
        is_read = not (value.requires_grad or value.is_meta or value.is_nested)
        return (tuple(value.shape), int(checksum(value))) if is_read else None
    if depth and isinstance(value, set | frozenset):
        return sorted(repr(_plain(item, depth - 1)) for item in value)
    if depth and (items := records.items(value)) is not None:
        return [_plain(item, depth - 1) for item in items]
    if depth and isinstance(value, partial):
        return _plain([value.func, *value.args, *value.keywords.values()], depth)
    return getattr(value, "__name__", type(value).__name__) if callable(value) else None


def checksum(tensor: Tensor) -> Tensor:
    """Weighted sums of the entries' bits by row and by column, so no tensor leaves its device."""
    tensor = tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
    if not tensor.numel():
        return torch.zeros((), dtype=torch.long, device=tensor.device)
    if tensor.numel() == 1:  # It counts as contiguous with any stride, which `view` rejects.
        tensor = tensor.new_empty(tensor.shape).copy_(tensor.detach())
    bits = tensor.contiguous().flatten().view(_INTEGERS.get(tensor.element_size(), torch.int32))
    rows = bits.view(len(tensor) if tensor.ndim > 1 else 1, -1)
    parts = (part.long() for part in rows.split(max(_WIDENED // rows.shape[1], 1)))
    lines = torch.cat([part.sum(axis) for part in parts for axis in (0, 1)])
    return (lines * torch.arange(1, 2 * len(lines), 2, device=lines.device)).sum()
