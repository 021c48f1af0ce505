"""Convolution and frozen batch norm with cheap second derivatives.

Both are y = B(x, w) + b with B linear in each argument, so their second derivatives are the same
fast kernels with other arguments. PyTorch's own double backward uses slower kernels, and also
computes the terms that the caller does not need.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.graph import Graph
from camber.autograd.replacements.decompositions import per_axis
from camber.autograd.replacements.overrides import Overrides, is_transformed

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class _Map(Protocol):
    def forward(self, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor: ...

    def linear_part(self, x: Tensor, w: Tensor, into: Tensor | None = None) -> Tensor:
        """The derivative in the input, along `x`; added to `into`, if that is given."""

    def backward(
        self, g: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *, linear: bool
    ) -> Gradients:
        """The gradients in x, w and b; with `linear`, those of `linear_part`."""


@dataclass(frozen=True)
class _Convolution:
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return torch.convolution(x, w, b, *self._settings)

    def linear_part(self, x: Tensor, w: Tensor, into: Tensor | None = None) -> Tensor:
        part = self.forward(x, w, None)
        return part if into is None else into.add_(part)

    def backward(
        self, g: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *, linear: bool
    ) -> Gradients:
        return torch.ops.aten.convolution_backward(g, x, w, [len(w)], *self._settings, wanted)


@dataclass(frozen=True)
class _FrozenNorm:
    mean: Tensor
    variance: Tensor
    eps: float

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, w, b, eps=self.eps)

    def linear_part(self, x: Tensor, w: Tensor, into: Tensor | None = None) -> Tensor:
        scale = (w * (self.variance + self.eps).rsqrt()).view(-1, *[1] * (x.ndim - 2))
        return x * scale if into is None else into.addcmul_(x, scale)

    def backward(
        self, g: Tensor, x: Tensor, w: Tensor, wanted: list[bool], *, linear: bool
    ) -> Gradients:
        mean, unused = torch.zeros_like(self.mean) if linear else self.mean, self.mean[:0]
        arguments = (w, mean, self.variance, unused, unused, False, self.eps, wanted)
        return torch.ops.aten.native_batch_norm_backward(g, x, *arguments)


def _only(gradients: Gradients, wanted: list[bool]) -> Gradients:
    return tuple(g if needed else None for g, needed in zip(gradients, wanted, strict=True))  # type: ignore[return-value]


class Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor | None, map: _Map) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.map, ctx.held_fixed = map, False
        return map.forward(x, w, b)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, w = (t.detach() if ctx.held_fixed else t for t in ctx.saved_tensors)
        return *BilinearAdjoint.apply(g, x, w, ctx.map, list(ctx.needs_input_grad[:3])), None


class BilinearAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, w: Tensor, map: _Map, wanted: list[bool]
    ) -> Gradients:
        ctx.save_for_backward(g if any(ctx.needs_input_grad[1:3]) else None, x, w)
        ctx.set_materialize_grads(False)
        ctx.map, ctx.takes_none = map, True  # See `graph.step_back`.
        return _only(map.backward(g, x, w, wanted, linear=False), wanted)

    @staticmethod
    def backward(
        ctx: Any, dx: Tensor | None, dw: Tensor | None, db: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        g, x, w = ctx.saved_tensors
        tangent = None
        if ctx.needs_input_grad[0]:
            if dw is None and db is None:
                tangent = None if dx is None else ctx.map.linear_part(dx, w)
            else:
                tangent = ctx.map.forward(x, torch.zeros_like(w) if dw is None else dw, db)
                tangent = tangent if dx is None else ctx.map.linear_part(dx, w, tangent)
        wanted = [
            ctx.needs_input_grad[1] and dw is not None,
            ctx.needs_input_grad[2] and dx is not None,
            False,
        ]
        mixed: Gradients = (None, None, None)
        if any(wanted):
            found = ctx.map.backward(
                g, x if dx is None else dx, w if dw is None else dw, wanted, linear=True
            )
            mixed = _only(found, wanted)
        return tangent, mixed[0], mixed[1], None, None


def hold_fixed(graph: Graph) -> None:
    """Promises that this graph's gradients will be differentiated in their cotangent alone.

    That is all that a Jacobian-vector product needs, and it saves the mixed derivatives.
    """
    for node in graph:
        if hasattr(node, "held_fixed"):
            node.held_fixed = True


def _is_plain(x: Tensor, *others: Tensor | None) -> bool:
    return (
        all(
            type(t) in (Tensor, torch.nn.Parameter) and t.dtype == x.dtype
            for t in (x, *others)
            if t is not None
        )
        and not torch.is_autocast_enabled(x.device.type)
        and not is_transformed()
    )


def _convolve(
    function: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str) or input.ndim != weight.ndim or not _is_plain(input, weight, bias):
        return function(input, weight, bias, stride, padding, dilation, groups)
    stride, padding, dilation = (per_axis(x, weight.ndim - 2) for x in (stride, padding, dilation))
    return Bilinear.apply(input, weight, bias, _Convolution(stride, padding, dilation, groups))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if (
        training
        or weight is None
        or input.element_size() < 4  # Devices differ in the types that its backward then takes.
        or running_mean is None
        or running_var is None
        or not _is_plain(input, weight, bias, running_mean, running_var)
    ):
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return Bilinear.apply(input, weight, bias, _FrozenNorm(running_mean, running_var, eps))


BILINEAR: Overrides = {
    torch.conv1d: partial(_convolve, torch.conv1d),
    torch.conv2d: partial(_convolve, torch.conv2d),
    torch.conv3d: partial(_convolve, torch.conv3d),
    F.batch_norm: _batch_norm,
}
