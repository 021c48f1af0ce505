"""The Kronecker factors of a layer, from the averaged Hessian in its output."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camber.base.errors import CamberError
from camber.hbp.chain import Stage
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run
from camber.linalg.kronecker.root import Root


@dataclass(frozen=True)
class Factors:
    """B, which is a sum over batches, and A, which is a mean over `rows` rows.

    The other fields are the arguments of `KroneckerBlock`.
    """

    run: Run
    output: Tensor
    input: Tensor | None = None
    rows: int = 0
    root: Tensor | None = None
    arrangement: Arrangement | None = None
    bias: Run | None = None

    @property
    def form(self) -> tuple[Any, ...]:
        """What two must have in common to be added."""
        return self.output.shape, self.rows == 0, self.bias

    def __add__(self, other: "Factors") -> "Factors":
        rows, mean, root = self.rows + other.rows, None, None
        if self.input is not None and other.input is not None:
            share = other.rows / rows
            mean = torch.lerp(self.input, other.input, share)
            if self.root is not None and other.root is not None:
                root = torch.cat([self.root * (1 - share) ** 0.5, other.root * share**0.5], dim=1)
                root = root if root.shape[1] < root.shape[2] else None
        return replace(self, output=self.output + other.output, input=mean, rows=rows, root=root)

    def block(self) -> KroneckerBlock:
        is_thin = self.root is not None and Root.is_thin(*self.root.shape[1:])
        return KroneckerBlock(
            self.run,
            self.output,
            Root(self.root) if self.root is not None and is_thin else self.input,
            arrangement=self.arrangement,
            bias=self.bias,
        )


def output_factor(stage: Stage, hessian: Tensor, *, groups: int, pooled: bool) -> Tensor:
    """(G, O, O): the sum of a layer's Hessian over its positions, or over all pairs of them."""
    axes = len(getattr(stage.layer, "kernel_size", ()))
    channels, *image = stage.output.shape[-1 - axes :]
    positions = math.prod(image)
    side = (len(hessian) // (channels * positions), groups, channels // groups, positions)
    formula = "mgotngps->gop" if pooled else "mgotmgpt->gop"
    return torch.einsum(formula, hessian.reshape(*side, *side))


def patches(layer: Any, inputs: Tensor) -> Tensor:
    """(rows, G, I): what the weight of a linear layer or a convolution meets, sample by sample."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(-1, 1, inputs.shape[-1])
    # The layer itself, with a kernel that copies, knows its padding, stride and dilation best.
    groups, kernel = layer.groups, layer.kernel_size
    width = layer.in_channels // groups * math.prod(kernel)
    copying = torch.eye(width, dtype=inputs.dtype, device=inputs.device).view(width, -1, *kernel)
    if layer.transposed:
        weight = torch.cat([copying.transpose(0, 1)] * groups)
        options = (layer.stride, layer.padding, layer.output_padding, groups, layer.dilation)
        copied = getattr(F, f"conv_transpose{len(kernel)}d")(inputs, weight, None, *options)
    else:
        copied = layer._conv_forward(inputs, torch.cat([copying] * groups), None)
    return copied.movedim(-1 - len(kernel), -1).reshape(-1, groups, width)


def arrangement(layer: Any) -> Arrangement | None:
    """How a layer's weight becomes G matrices of O × I."""
    shape = tuple(layer.weight.shape)
    if isinstance(layer, nn.Embedding):
        return Arrangement(shape, (1, 0))
    if getattr(layer, "transposed", False):
        grouped = (layer.groups, shape[0] // layer.groups, shape[1], math.prod(shape[2:]))
        return Arrangement(grouped, (0, 2, 1, 3))
    return None


def add_factors(total: dict[str, Factors], batch: dict[str, Factors]) -> dict[str, Factors]:
    """The factors of both. A weight and its bias go on sharing one B."""
    result, shared = total | batch, dict[tuple[int, int], Tensor]()
    for name in total.keys() & batch.keys():
        old, new = total[name], batch[name]
        if old.form != new.form:
            raise CamberError(f"{name} is used in another way in each batch. Pass one batch.")
        both = old + new
        output = shared.setdefault((id(old.output), id(new.output)), both.output)
        result[name] = replace(both, output=output)
    return result
