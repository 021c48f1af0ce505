"""Notices when a model changes, as an operator belongs to the model that it was built on."""

from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.fsdp import reshard
from camber.autograd.modules import forward_hooks
from camber.autograd.tensors import stored_tensors, versions
from camber.base.errors import CamberError
from camber.runtime.isolation import records

_COLUMNS = 251  # A prime, so that rows or heads that change places are seen.
_SCALARS = frozenset({bool, int, float, str, type(None)})


class Fingerprint:
    """A sketch of the tensors and the settings of a model, and of the functions around it.

    It reads the values, as a write to `.data` raises no version counter.
    """

    def __init__(self, model: nn.Module, *functions: Any) -> None:
        self._model, self._functions = model, functions
        self._modes = [module.training for module in model.modules()]
        self._structure, self._values = self._sketch()
        self._settings = self._latest = self._read_settings()
        self._counters: set[Any] = set()

    def has_same_settings(self) -> bool:
        """Whether plain attributes, hooks and the functions' variables are as they were."""
        self._latest = self._read_settings()
        return self._changed(self._settings, self._latest) <= self._counters

    def accept_settings(self) -> None:
        """Call it after running the user's code. What that changed is a counter or a log."""
        self._settings = self._read_settings()
        self._counters |= self._changed(self._latest, self._settings)

    @staticmethod
    def _changed(old: dict[Any, Any], new: dict[Any, Any]) -> set[Any]:
        return set() if old == new else {key for key in old | new if old.get(key) != new.get(key)}

    def require_unchanged(self) -> None:
        self.require_same_tensors()
        if not self.has_same_settings():
            raise CamberError(
                "An attribute or a hook of the model changed after this operator was built. "
                "Build the operator again."
            )

    def require_same_tensors(self) -> None:
        reshard(modules := list(self._model.modules()))
        if self._modes != [module.training for module in modules]:
            raise CamberError(
                "The model changed between train() and eval() after this operator was built. "
                "Build the operator again."
            )
        structure, values = self._sketch()
        if structure != self._structure or not all(map(torch.equal, values, self._values)):
            raise CamberError(
                "The model's parameters or buffers changed after this operator was built. An "
                "operator belongs to the values that it was built at: build it again."
            )

    def _read_settings(self) -> dict[Any, Any]:
        roots = [x for x in (self._model, *self._functions) if isinstance(x, nn.Module)]
        found: dict[Any, Any] = {}
        seen: set[int] = set()
        for module in (module for root in roots for module in root.modules()):
            own = (x for name, x in vars(module).items() if name not in records.MODULE_TABLES)
            found[id(module)] = forward_hooks(module), [_setting(x, seen) for x in own]
        captured = (x for function in self._functions for x in records.captured(function))
        return found | {("captured", i): _setting(x, seen) for i, x in enumerate(captured)}

    @torch.no_grad()
    def _sketch(self) -> tuple[list[Any], list[Tensor]]:
        """The tensors' forms, and a vector for each device, as every comparison waits for one."""
        roots = [x for x in (self._model, *self._functions) if isinstance(x, nn.Module)]
        state: list[Tensor] = [x for root in roots for x in (*root.parameters(), *root.buffers())]
        state += [x for m in self._model.modules() for x in vars(m).values() if type(x) is Tensor]
        structure: list[Any] = [(x.shape, x.dtype, x.device) for x in state]
        structure += map(id, self._model.parameters())
        by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in (inner for outer in state for inner in stored_tensors(outer)):
            by_device.setdefault(tensor.device, []).extend(_digest(tensor))
        return structure, [torch.cat(parts) for parts in by_device.values()]


def _digest(tensor: Tensor) -> list[Tensor]:
    """Bytes that change with the tensor's. A large one is read once, and not copied or widened."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    data = tensor.contiguous().view(-1).view(torch.uint8)
    # An odd number of rows, so that flipping every sign does not cancel.
    rows = (len(data) // (8 * _COLUMNS) - 1) // 2 * 2 + 1
    if rows < 5:
        return [data]
    start = -int(data.storage_offset()) % 8
    rows -= 2 * bool(start)
    before, words, after = data.tensor_split([start, start + 8 * _COLUMNS * rows])
    return [before, words.view(torch.int64).view(rows, -1).sum(0).view(torch.uint8), after]


def _setting(value: Any, seen: set[int]) -> Any:
    """Something that is equal for equal settings. Other objects stand for themselves."""
    if type(value) in _SCALARS:
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        return id(value), versions([value])
    if id(value) in seen:
        return None
    seen.add(id(value))
    items = records.items(records.attributes(value) or value)
    return id(value) if items is None else [_setting(item, seen) for item in items]
