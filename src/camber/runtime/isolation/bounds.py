"""Makes a probe on an accelerator fail as it would on a CPU: with an exception.

Probes run the user's code on parts of a batch, where the edges of a graph may point at nodes that
are not there. A GPU meets that with a device-side assertion, after which the process cannot use it
again. So the arguments of the kernels that assert are checked beforehand.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from camber.autograd.dispatch import Call, Observer


def _require_within(values: Tensor, lowest: float, highest: float) -> None:
    values = values if values.is_floating_point() else values.long()  # A bound may not fit uint8.
    if not bool(((values >= lowest) & (values <= highest)).all()):
        raise IndexError(f"A value is outside its range, from {lowest} to {highest}.")


def _along_axis(tensor: Tensor, dim: int, index: Tensor, *rest: Any) -> None:
    _require_within(index, 0, (tensor.shape[dim] if tensor.ndim else 1) - 1)


def _from_either_end(tensor: Tensor, dim: int, index: Tensor, *rest: Any) -> None:
    size = tensor.shape[dim] if tensor.ndim else 1
    _require_within(index, -size, size - 1)


def _flat(tensor: Tensor, index: Tensor, *rest: Any) -> None:
    _require_within(index, -tensor.numel(), tensor.numel() - 1)


def _by_axes(tensor: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> None:
    axis = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            axis += index.ndim
            continue
        if index is not None:
            _from_either_end(tensor, axis, index)
        axis += 1


def _rows(table: Tensor, index: Tensor, *rest: Any) -> None:
    _along_axis(table, 0, index)


def _classes(scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> None:
    _along_axis(scores, min(scores.ndim - 1, 1), target[target.long() != ignored])


def _probabilities(input: Tensor, target: Tensor, *rest: Any) -> None:
    _require_within(input, 0, 1)
    _require_within(target, 0, 1)


def _masked_source(tensor: Tensor, mask: Tensor, source: Tensor) -> None:
    _require_within(mask.expand_as(tensor).sum(), 0, source.numel())


_KERNELS: dict[Callable[..., None], tuple[str, ...]] = {
    _along_axis: (
        "gather", "scatter", "scatter_add", "scatter_reduce",
        "index_add", "index_copy", "index_reduce", "index_select",
    ),
    _from_either_end: ("index_fill",),
    _flat: ("put", "take"),
    _by_axes: ("index", "index_put", "_index_put_impl"),
    _rows: ("embedding",),
    _classes: ("nll_loss_forward", "nll_loss2d_forward"),
    _probabilities: ("binary_cross_entropy",),
    _masked_source: ("masked_scatter",),
}  # fmt: skip
_CHECKS = {name: check for check, names in _KERNELS.items() for name in names}


class CheckedBounds(Observer):
    def before(self, call: Call) -> None:
        if (check := _CHECKS.get(call.operation.name)) is not None:
            check(*call.args)


def bounds_checks(devices: Iterable[torch.device]) -> list[Observer]:
    """The observers that a probe needs on these devices."""
    return [CheckedBounds()] if any(device.type != "cpu" for device in devices) else []
