"""The Kronecker factors B ⊗ A of a layer, where B comes from the averaged Hessian in its output.

A layer has G groups, each with O outputs and I inputs at each of T positions.
"""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camber.base.errors import CamberError
from camber.base.memory import free_bytes
from camber.hbp.chain import Stage
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run
from camber.linalg.kronecker.root import Root
from camber.per_sample.input_factor import InputFactor
from camber.per_sample.inputs import Inputs
from camber.per_sample.moments import SecondMoment
from camber.per_sample.patches import Window
from camber.per_sample.workspace import Workspace


@dataclass(frozen=True)
class Factors:
    """The sums behind one `KroneckerBlock`, whose arguments `run`, `arrangement` and `bias` are.

    Attributes:
        output: B, as (G, O, O) matrices or their (G, O) diagonals. It is a sum over the samples.
        input: The sums behind A, or `None` if the block is B alone.
        widest: The largest width at which A stays dense once a joint bias is appended.
    """

    run: Run
    output: Tensor
    input: InputFactor | None = None
    arrangement: Arrangement | None = None
    bias: Run | None = None
    widest: int = sys.maxsize

    @property
    def form(self) -> tuple[Any, ...]:
        """What two must have in common to be added."""
        return self.output.shape, self.input is None, self.bias

    def block(self) -> KroneckerBlock:
        """The result, in the type of B. It uses the sums of A up, so call this once only."""
        side = None
        if self.input is not None:
            side = self.input.finish(with_bias=self.bias is not None, widest=self.widest)
            like = self.output
            side = (
                replace(side, rows=side.rows.to(like)) if isinstance(side, Root) else side.to(like)
            )
        return KroneckerBlock(
            self.run, self.output, side, arrangement=self.arrangement, bias=self.bias
        )


def add_factors(total: dict[str, Factors], batch: dict[str, Factors]) -> dict[str, Factors]:
    """Adds a micro-batch's factors to `total`, whose input factors it updates in place."""
    result = total | batch
    sums: dict[tuple[int, int], Tensor] = {}  # A weight and its bias go on sharing one B.
    for name in total.keys() & batch.keys():
        old, new = total[name], batch[name]
        if old.form != new.form:
            raise CamberError(f"{name} is used in another way in each batch. Pass one batch.")
        if old.input is not None and new.input is not None:
            old.input.merge(new.input)
        output = sums.setdefault((id(old.output), id(new.output)), old.output + new.output)
        result[name] = replace(old, output=output)
    return result


def output_factor(stage: Stage, hessian: Tensor, *, groups: int, pooled: bool) -> Tensor:
    """(G, O, O): a layer's (F, F) Hessian summed over positions or, if `pooled`, their pairs."""
    axes = len(getattr(stage.layer, "kernel_size", ()))
    channels, *image = stage.output.shape[-1 - axes :]
    positions = math.prod(image)
    side = (len(hessian) // (channels * positions), groups, channels // groups, positions)
    formula = "mgotngps->gop" if pooled else "mgotmgpt->gop"
    return torch.einsum(formula, hessian.reshape(*side, *side))


def input_factor(
    stage: Stage, samples: int, sharing: str, *, with_bias: bool = False, widest: int = sys.maxsize
) -> InputFactor:
    """The sums behind A for one call of a layer.

    Args:
        sharing: As in `InputFactor.add`. With `"batch"`, each sample's input is replaced by the
            mean over the batch.
        with_bias: Whether the bias joins the weight's block.
        widest: A wider factor is kept as its diagonal.
    """
    layer, inputs = stage.layer, stage.layer_input
    like = torch.empty(0, dtype=stage.output.wide, device=inputs.device)
    if isinstance(layer, nn.Embedding):
        rows: Any = inputs.reshape(samples, -1).long()
        shape: tuple[int, ...] = (1, layer.num_embeddings)
    else:
        rows = _rows_by_sample(layer, inputs, samples, like)
        groups, width = rows.shape[2:]
        shape = (groups, width, width) if width <= widest else (groups, width)
    moment = SecondMoment.zeros(like, shape, may_buffer=True)
    factor = InputFactor(
        moment, like.new_zeros(()), like.new_zeros(shape[:2]) if with_bias else None
    )
    if sharing == "batch":
        moment.add(rows[:].mean(0) * samples**0.5)
        factor.count.add_(samples)
    else:
        factor.add([(rows, None)], sharing, Workspace(like, free_bytes(like.device)))
    if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
        # That entry gets no gradient. Its lookups still count as rows, because B sums over them.
        moment.matrix()[0, layer.padding_idx] = 0
    return factor


def _rows_by_sample(layer: Any, inputs: Tensor, samples: int, like: Tensor) -> Inputs:
    """The (N, T, G, I) inputs of a linear layer or a convolution."""
    if isinstance(layer, nn.Linear):
        return Inputs.of(inputs.reshape(samples, -1, 1, inputs.shape[-1]), like)
    images = inputs.reshape(samples, -1, *inputs.shape[-1 - len(layer.kernel_size) :])
    shape = (samples, *patches(layer, images[0]).shape)

    def make(chunk: slice) -> Tensor:
        return patches(layer, images[chunk].flatten(0, 1).to(like)).reshape(-1, *shape[1:])

    return Inputs(make, shape, is_copied=True)


def patches(layer: Any, inputs: Tensor) -> Tensor:
    """(N · T, G, I): the inputs that a layer's weight multiplies, in the order of its entries."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(-1, 1, inputs.shape[-1])
    axes = len(layer.kernel_size)
    images, padding = inputs.reshape(-1, *inputs.shape[-1 - axes :]), layer.padding
    reaches = [gap * (n - 1) for gap, n in zip(layer.dilation, layer.kernel_size, strict=True)]
    if not layer.transposed:
        images, padding = _padded(layer, images, reaches), (0,) * axes

    def positions(axis: int) -> int:
        size, stride, reach = images.shape[2 + axis], layer.stride[axis], reaches[axis]
        if not layer.transposed:
            return (size - reach - 1) // stride + 1
        return (size - 1) * stride + reach + 1 - 2 * padding[axis] + layer.output_padding[axis]

    shape = layer.kernel_size, layer.stride, layer.dilation, padding
    window = Window(*shape, tuple(map(positions, range(axes))), layer.groups, layer.transposed)
    by_channel = window.slide(images).movedim(-1, -1 - axes)
    return by_channel.reshape(-1, layer.groups, by_channel.shape[-1 - axes :].numel())


def _padded(layer: Any, images: Tensor, reaches: list[int]) -> Tensor:
    """The images as a convolution pads them. `reaches` is how far its kernel extends."""
    if layer.padding == "valid":
        return images
    totals = reaches if layer.padding == "same" else [2 * pad for pad in layer.padding]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    return F.pad(images, sides, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)


def arrangement(layer: Any) -> Arrangement | None:
    """How a layer's weight becomes (G, O, I), or `None` if a reshape does that."""
    shape = tuple(layer.weight.shape)
    if isinstance(layer, nn.Embedding):
        return Arrangement(shape, (1, 0))
    if getattr(layer, "transposed", False):
        grouped = (layer.groups, shape[0] // layer.groups, shape[1], math.prod(shape[2:]))
        return Arrangement(grouped, (0, 2, 1, 3))
    return None
