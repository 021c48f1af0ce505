"""Finds the `attention_mask` that tells real positions from padding."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.dispatch import unobserved
from camber.objective.forward import is_encoder_decoder

_NAME = "attention_mask"


@cache
def _arguments(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else []


def _position(module: nn.Module) -> int | None:
    """Where the mask stands among the arguments of a module's forward."""
    names = _arguments(getattr(module.forward, "__func__", None))
    return names.index(_NAME) if _NAME in names else None


def _in_batch(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        yield batch.get(_NAME)
        batch = list(batch.values())
    if isinstance(batch, tuple | list):
        for item in batch:
            yield from _in_batch(item)


@contextmanager
def attention_masks(model: nn.Module, batch: Any) -> Iterator[list[Tensor]]:
    """Gives a list, and fills it with the (N, T) masks of the batch or of the modules' calls."""
    masks: list[Tensor] = []

    def note(mask: Any) -> None:
        if isinstance(mask, Tensor) and mask.ndim == 2 and all(mask is not seen for seen in masks):
            masks.append(mask)

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        position = _position(module)
        note(args[position] if position is not None and position < len(args) else kwargs.get(_NAME))

    for mask in _in_batch(batch):
        note(mask)
    with ExitStack() as stack:
        for module in () if masks else model.modules():
            if _position(module) is not None:
                stack.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)
        yield masks
    with unobserved():  # A trace would take this for the model's own reading of its samples.
        several = any(not torch.equal(mask, masks[0]) for mask in masks[1:])
    if masks and (several or is_encoder_decoder(model)):
        # Which layer each mask governs is not known, so one that fits no layer stands for them.
        masks[:] = [masks[0][:0]]
