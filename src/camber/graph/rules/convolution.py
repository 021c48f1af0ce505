"""Convolutions and transposed convolutions in one to three dimensions, as products with patches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from camber.graph.forms import EVERY, Inputs, Outer
from camber.graph.place import Place
from camber.graph.rules.base import Grouping, Use, rule
from camber.objective.nodes import Node, output_shape


@dataclass(frozen=True)
class Window:
    """How a kernel slides over its input. Each tuple has an entry per spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    positions: tuple[int, ...]
    groups: int
    transposed: bool

    def canvas(self, images: Tensor) -> Tensor:
        """(n, channels, …) as a padded (n, …, channels) tensor that the kernel slides over.

        A transposed convolution is a plain one, with the kernel flipped, over spread-out inputs.
        """
        images = images.movedim(1, -1)
        if not (self.transposed or any(self.padding)):
            return images.contiguous()
        sizes, inside, crop = [], [], []
        for axis, size in enumerate(images.shape[1:-1]):
            pad, reach = self.padding[axis], self.dilation[axis] * (self.kernel[axis] - 1)
            if self.transposed:
                step, needed = self.stride[axis], self.positions[axis] + reach
                end = reach + (size - 1) * step + 1
                sizes.append(max(end, pad + needed))
                inside.append(slice(reach, end, step))
                crop.append(slice(pad, pad + needed))
            else:
                sizes.append(size + 2 * pad)
                inside.append(slice(pad, pad + size))
        canvas = images.new_zeros(len(images), *sizes, images.shape[-1])
        canvas[:, *inside] = images
        return canvas[:, *crop] if crop else canvas

    def patches(self, images: Tensor) -> Tensor:
        """(n, channels, …) as (n, T, G, I), with I running over the kernel and then the channels."""
        canvas, axes = self.canvas(images), len(self.kernel)
        width, steps = canvas.shape[-1] // self.groups, canvas.stride()[1:-1]
        strides = [1] * axes if self.transposed else self.stride
        view = canvas.as_strided(
            (len(canvas), *self.positions, self.groups, *self.kernel, width),
            (
                canvas.stride(0),
                *(step * stride for step, stride in zip(steps, strides, strict=True)),
                width,
                *(step * gap for step, gap in zip(steps, self.dilation, strict=True)),
                1,
            ),
        )
        if self.transposed:
            view = view.flip(list(range(axes + 2, 2 * axes + 2)))
        return view.reshape(len(canvas), math.prod(self.positions), self.groups, -1)


class Patches(Inputs):
    """The inputs of a convolution, from its (N, F, channels, …) images: F for each sample."""

    def __init__(self, images: Tensor, window: Window) -> None:
        self.images, self.window, self.copies = images, window, True
        width = images.shape[2] // window.groups * math.prod(window.kernel)
        rows = images.shape[1] * math.prod(window.positions)
        self.shape = (len(images), rows, window.groups, width)

    def __getitem__(self, samples: slice) -> Tensor:
        return self.window.patches(self.images[samples].flatten(0, 1)).reshape(-1, *self.shape[1:])


class Convolution(Use):
    label, row_axes = "convolution", (0,)

    def __init__(self, node: Node, weight: Tensor) -> None:
        axes, groups, transposed = weight.ndim - 2, node._saved_groups, node._saved_transposed
        settings = (node._saved_stride, node._saved_dilation, node._saved_padding)
        stride, dilation, padding = (tuple(x) * (axes // len(x)) for x in settings)
        kernel, positions = tuple(weight.shape[2:]), output_shape(node)[2:]
        self.window = Window(kernel, stride, dilation, padding, positions, groups, transposed)
        matrices = weight.unflatten(0, (groups, -1))
        self.place = Place.of((matrices.transpose(1, 2) if transposed else matrices).movedim(2, -1))
        self.node = node
        self._kept: Inputs | None = None

    def form(self, cotangent: Tensor, group: Grouping) -> Outer:
        inputs = self._kept or Patches(group(self.node._saved_input), self.window)
        if inputs.copies and group.may_keep(math.prod(inputs.shape)):
            inputs = self._kept = Inputs.held(inputs[EVERY])
        left = cotangent.movedim(2, -1).reshape(*inputs.shape[:3], -1)
        valid = group.valid
        if valid is not None:
            valid = torch.repeat_interleave(valid, math.prod(self.window.positions), 1)
        return Outer(self.place, left, inputs, valid, self.node)


rule(("Convolution", 1))(Convolution)
