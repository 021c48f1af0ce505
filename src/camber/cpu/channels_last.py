"""Runs two-dimensional convolutions channels-last, which a CPU's kernels and its pooling prefer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.autograd.dispatch import Call, Observer, tensors_in
from camber.autograd.replacements.overrides import Overrides, is_transformed
from camber.autograd.tensors import storage_id
from camber.tracing.axis_rules import SHAPE_ONLY, rule_for

_WORTH_COPYING = 2**15  # The entries of a convolution's input.
_SEE_STRIDES = ("as_strided", "as_strided_copy", "view_as_complex")


class ChannelsLast(Observer):
    """Changes the layout in one forward pass, and notices if the model could tell.

    Values do not depend on strides, except for `as_strided` and for kernels that camber does not
    know. And a reshape that was a view may now be a copy, which shows if either is written later.

    Args:
        give_up: Ends the pass, which must then be run without this.
    """

    def __init__(self, give_up: Callable[[], None]) -> None:
        self._give_up, self._is_active = give_up, False
        self._copied: set[int | None] = set()

    def overrides(self, others: Overrides) -> Overrides:
        """What to add to the `others` that are in force."""
        return {
            torch.conv2d: partial(self._convolve, others.get(torch.conv2d, torch.conv2d)),
            **{view: partial(self._view, view) for view in (Tensor.view, Tensor.view_as)},
            **{
                reader: partial(self._read_layout, reader)
                for reader in (Tensor.stride, Tensor.is_contiguous, Tensor.data_ptr)
            },
        }

    def _convolve(self, convolve: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_worthwhile = self._is_active or input.numel() >= _WORTH_COPYING
        if input.ndim != 4 or not is_worthwhile or is_transformed():
            return convolve(input, *args, **kwargs)
        self._is_active = True
        output = convolve(self._restrided(input), *args, **kwargs)
        return self._restrided(output)

    def _restrided(self, tensor: Tensor) -> Tensor:
        copied, self._copied = self._copied, set()  # No code of the user's sees this copy.
        tensor = tensor.contiguous(memory_format=torch.channels_last)
        self._copied = copied
        return tensor

    def _view(self, view: Any, tensor: Tensor, *shape: Any, **kwargs: Any) -> Tensor:
        """`x.view(len(x), -1)` expects the usual layout."""
        if not self._is_active:
            return view(tensor, *shape, **kwargs)
        if kwargs or isinstance(shape[0], torch.dtype):
            self._give_up()
        return tensor.reshape_as(*shape) if view is Tensor.view_as else tensor.reshape(*shape)

    def _read_layout(self, reader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_active:
            self._give_up()
        return reader(*args, **kwargs)

    def before(self, call: Call) -> None:
        if not self._is_active:
            return
        operation = call.operation
        is_known = operation.is_view or operation.name in SHAPE_ONLY or rule_for(call) is not None
        is_affected = any(not tensor.is_contiguous() for _, tensor in call.operands())
        if operation.name in _SEE_STRIDES or (is_affected and not is_known):
            self._give_up()
        if not self._copied.isdisjoint(map(storage_id, call.written())):
            self._give_up()

    def after(self, call: Call, result: Any) -> None:
        if not self._is_active or call.operation.is_view or call.operation.written:
            return
        made = set(map(storage_id, tensors_in(result)))
        if call.operation.name == "clone" and call["memory_format"] is not None:
            self._copied |= {storage_id(call.args[0]), *made}
        else:
            self._copied -= made

    def read(self, tensor: Tensor) -> None:
        if self._is_active and not tensor.is_contiguous():
            self._give_up()
