"""Notices when a model changes, as an operator belongs to the model that it was built on."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.modules import forward_hooks
from camber.autograd.tensors import agree, noise_like, versions, widened
from camber.base.errors import CamberError
from camber.base.float32 import at_full_precision
from camber.runtime.isolation import records

_SCALARS = frozenset({bool, int, float, str, type(None)})


class Fingerprint:
    """A sketch of the tensors and the settings of a model, and of the functions around it.

    It reads the values, as a write to `.data` raises no version counter.
    """

    def __init__(self, model: nn.Module, *functions: Any) -> None:
        self._model, self._functions = model, functions
        self._modes = [module.training for module in model.modules()]
        self._structure, self._copies, self._projections = self._sketch()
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
        if self._modes != [module.training for module in self._model.modules()]:
            raise CamberError(
                "The model changed between train() and eval() after this operator was built. "
                "Build the operator again."
            )
        structure, copies, projections = self._sketch()
        is_same = (
            structure == self._structure
            and _same(self._copies, copies, 0)
            # Another number of threads may round a projection differently.
            and _same(self._projections, projections, 4)
        )
        if not is_same:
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

    @at_full_precision
    @torch.no_grad()
    def _sketch(self) -> tuple[list[Any], list[Tensor], list[Tensor]]:
        roots = [x for x in (self._model, *self._functions) if isinstance(x, nn.Module)]
        state: list[Tensor] = [x for root in roots for x in (*root.parameters(), *root.buffers())]
        state += [x for m in self._model.modules() for x in vars(m).values() if type(x) is Tensor]
        structure: list[Any] = [(x.shape, x.dtype, x.device) for x in state]
        structure += map(id, self._model.parameters())
        exact, projected = [], []
        for tensor in state:
            tensor = (
                tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
            )
            if tensor.ndim < 2 or tensor.numel() < 2**16 or not tensor.is_floating_point():
                exact.append(tensor.flatten())
            else:
                rows = widened(tensor.flatten(1))
                projected.append(rows @ _direction(rows.shape[1], rows.dtype, rows.device))
        return structure, _joined(exact), projected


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


@lru_cache(maxsize=64)
def _direction(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return noise_like(torch.empty(size, dtype=dtype, device=device))


def _same(old: list[Tensor], new: list[Tensor], roundings: int) -> bool:
    return all(map(torch.equal, _joined(old), _joined(new))) or all(
        agree(a, b, roundings and roundings * torch.finfo(a.dtype).eps)
        for a, b in zip(old, new, strict=True)
    )


def _joined(vectors: list[Tensor]) -> list[Tensor]:
    """One vector for each type and device, as every comparison waits for an accelerator."""
    alike: dict[Any, list[Tensor]] = {}
    for vector in vectors:
        alike.setdefault((vector.dtype, vector.device), []).append(vector)
    return [torch.cat(group) for group in alike.values()]
