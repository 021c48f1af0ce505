"""The inputs of a convolution, as the patches that its kernel meets."""

import math
from dataclasses import dataclass

from torch import Tensor

from camber.per_sample.inputs import Inputs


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

    def _canvas(self, images: Tensor) -> Tensor:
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

    def slide(self, images: Tensor, first_axis: int = 0) -> Tensor:
        """(n, …positions, G, …kernel, channels). An axis before `first_axis` keeps its lines."""
        canvas, axes = self._canvas(images), len(self.kernel)
        width, steps = canvas.shape[-1] // self.groups, canvas.stride()[1:-1]
        strides = [1] * axes if self.transposed else self.stride
        positions = (*canvas.shape[1 : 1 + first_axis], *self.positions[first_axis:])
        view = canvas.as_strided(
            (len(canvas), *positions, self.groups, *self.kernel[first_axis:], width),
            (
                canvas.stride(0),
                *(step * stride for step, stride in zip(steps, strides, strict=True)),
                width,
                *(steps[axis] * self.dilation[axis] for axis in range(first_axis, axes)),
                1,
            ),
        )
        return view.flip(list(range(axes + 2, 2 * axes + 2))) if self.transposed else view


class Patches(Inputs):
    """The patches of (N, F, channels, …) images, F for each sample.

    I runs over the kernel and then the channels, so that a copy moves whole runs of memory.

    Patches that are one step apart along the first axis share all their lines but one. So where
    `overlap` holds, a sum over patches can be taken over `lines`: patches along the other axes
    alone, of I / k entries for a kernel of height k.
    """

    def __init__(self, images: Tensor, window: Window, like: Tensor) -> None:
        self.images, self.window, self._like = images, window, like
        width = images.shape[2] // window.groups * math.prod(window.kernel)
        rows = images.shape[1] * math.prod(window.positions)
        self.shape, self.is_copied = (len(images), rows, window.groups, width), True
        steps_by_one = window.stride[0] == 1 and not window.transposed
        self.overlap = (
            steps_by_one and 1 < window.kernel[0] <= window.positions[0] and images.shape[1] == 1
        )

    def __getitem__(self, samples: slice) -> Tensor:
        images = self.images[samples].flatten(0, 1).to(self._like)
        return self.window.slide(images).reshape(-1, *self.shape[1:])

    def lines(self, samples: slice) -> Tensor:
        """A view (n, lines, …other positions, G, …other kernel axes, channels)."""
        return self.window.slide(self.images[samples, 0].to(self._like), 1)
