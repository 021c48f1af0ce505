"""Vector-Jacobian products (vjps): backward passes that leave the graph usable."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import walk
from camber.autograd.tensors import versions
from camber.autograd.trusted import untrusted
from camber.base.errors import CamberError
from camber.base.interrupts import allow_interrupt


def vjp(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor | None] | None = None,
    *,
    create_graph: bool = False,
) -> list[Tensor | None]:
    """`torch.autograd.grad` that keeps the graph, takes constant outputs and gives dense tensors.

    Outputs and inputs are tensors or `GradientEdge`s. An input that is not reached gives `None`.
    """
    allow_interrupt()
    live: list[Any] = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents or [None] * len(outputs), strict=True)
        if output is not None and getattr(output, "requires_grad", True)
    ]
    if not live or not inputs:
        return [None] * len(inputs)
    roots, given = zip(*live, strict=True)
    before = versions(given)
    try:
        found = torch.autograd.grad(
            roots, inputs, given, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    except RuntimeError as error:
        if "derivative for" not in str(error):
            raise
        raise CamberError(
            f"PyTorch cannot differentiate this model as often as needed: {str(error).rstrip('.')}."
            " Write that operation with elementary ones, or choose `params` that come after it."
        ) from error
    refuse_writes(given, before)
    return [g.to_dense() if g is not None and g.layout != torch.strided else g for g in found]


def gradients(
    outputs: Sequence[Any],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None] | None = None,
    *,
    create_graph: bool = False,
) -> list[Tensor]:
    """`vjp` in tensors, with zeros for those that are not reached."""
    found = vjp(outputs, inputs, cotangents, create_graph=create_graph)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


def refuse_writes(cotangents: Sequence[Tensor | None], before: list[int]) -> None:
    """Raises if a cotangent that camber still needs was written since its `versions` were read."""
    if versions(cotangents) != before:
        raise CamberError(
            "A hook or a custom backward writes to the gradient that it is given, which is needed "
            "again. Have it return a new tensor."
        )


class BatchedVjp:
    """`vjp` of one output for k cotangents at once.

    They go through the graph together, under `torch.vmap`, if all its nodes are trusted. Otherwise
    they go one after the other.

    Args:
        may_have_hooks: Whether the graph may have hooks, which must get plain tensors.
    """

    def __init__(self, output: Tensor, inputs: Sequence[Any], *, may_have_hooks: bool) -> None:
        self.output, self.inputs = output, inputs
        self._uses_vmap = not (may_have_hooks or untrusted(walk(output)))

    def __call__(self, cotangents: Tensor) -> list[Tensor | None]:
        """Takes (k, …) cotangents, and gives a (k, …) gradient for each input that is reached."""

        def reached(cotangent: Tensor) -> dict[int, Tensor]:
            found = vjp([self.output], self.inputs, [cotangent])
            return {index: gradient for index, gradient in enumerate(found) if gradient is not None}

        if self._uses_vmap and len(cotangents) > 2:
            found = vmap(reached, cotangents)
        else:
            rows = [reached(cotangent) for cotangent in cotangents]
            found = {index: torch.stack([row[index] for row in rows]) for index in rows[0]}
        return [found.get(index) for index in range(len(self.inputs))]


def vmap(function: Any, rows: Tensor) -> Any:
    """`torch.vmap`, without its warning where it loops over an operation."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.vmap(function)(rows)
