"""The inputs of a convolution, as the patches that its kernel meets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.graph.forms import EVERY, Inputs
from camber.objective import onednn

_POSITIONS_FOR_AN_OUTPUT = 4  # with more, making patches takes longer than multiplying them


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

    def shifts(self, images: Tensor) -> Tensor:
        """(…kernel, channels, n, …positions) for a plain convolution.

        One axis is taken at a time, from the last, so that the largest copies move long runs.
        """
        shifted = images.transpose(0, 1).contiguous()
        if any(self.padding):
            shifted = F.pad(shifted, [pad for pad in reversed(self.padding) for _ in range(2)])
        for axis in range(-1, -len(self.kernel) - 1, -1):
            gap = self.dilation[axis]
            windows = shifted.unfold(axis, gap * (self.kernel[axis] - 1) + 1, self.stride[axis])
            shifted = windows[..., ::gap].movedim(-1, 0).contiguous()
        return shifted


class Patches(Inputs):
    """The patches of (N, F, channels, …) images, F for each sample.

    I runs over the kernel and then the channels, so that a copy moves whole runs of memory.

    Patches that are one step apart along the first axis share all their lines but one. So where
    `overlap` holds, a sum over patches can be taken over `lines`: patches along the other axes
    alone, of I / k entries for a kernel of height k.
    """

    _has_few_shapes = True  # no more than oneDNN has compiled for the convolution itself

    def __init__(self, images: Tensor, window: Window) -> None:
        self.images, self.window, self.copies = images, window, True
        width = images.shape[2] // window.groups * math.prod(window.kernel)
        rows = images.shape[1] * math.prod(window.positions)
        self.shape = (len(images), rows, window.groups, width)
        self._kept: Tensor | None = None
        self._kept_by_entry: dict[range, Tensor] = {}

    def keep(self) -> None:
        """Holds the patches once they are made, in the layout that was last asked for."""
        self.copies = False

    def __getitem__(self, samples: slice) -> Tensor:
        if self.copies:
            return self._make(samples)
        if self._kept is None:
            self._kept_by_entry = {}
            self._kept = self._make(EVERY)
        return self._kept[samples]

    def by_entry(self, samples: slice) -> Tensor:
        chosen, kept = range(self.shape[0])[samples], self._kept_by_entry
        if chosen in kept:
            return kept[chosen]
        shifts = self.window.shifts(self.images[samples].flatten(0, 1))
        found = shifts.view(self.shape[3], len(chosen), self.shape[1])
        if not self.copies and sum(map(len, kept)) + len(chosen) <= self.shape[0]:
            self._kept, kept[chosen] = None, found
        return found

    @property
    def source_entries(self) -> int:
        return self.images.shape[1:].numel()

    def _suits_onednn(self, left: Tensor) -> bool:
        return not self.window.transposed and super()._suits_onednn(left)

    def _make(self, samples: slice) -> Tensor:
        return self.window.slide(self.images[samples].flatten(0, 1)).reshape(-1, *self.shape[1:])

    @property
    def overlap(self) -> bool:
        window = self.window
        steps_by_one = window.stride[0] == 1 and not window.transposed
        return (
            steps_by_one
            and 1 < window.kernel[0] <= window.positions[0]
            and self.images.shape[1] == 1
        )

    def lines(self, samples: slice) -> Tensor:
        """A view (n, lines, …other positions, G, …other kernel axes, channels)."""
        return self.window.slide(self.images[samples, 0], 1)

    def _copy_dominates(self, outputs: int) -> bool:
        return self.copies and self.overlap and outputs <= 32 and self.images.shape[2] >= 8

    def working_entries(self, outputs: int) -> int:
        saving = self.window.kernel[0] if self._copy_dominates(outputs) else 1
        return super().working_entries(outputs) // saving

    def _needs_no_patches(self, left: Tensor) -> bool:
        """Whether oneDNN's convolution serves. It copies its result, which must be small."""
        (samples, groups, outputs, positions), channels = left.shape, self.images.shape[2]
        is_small = samples * outputs * self.shape[3] <= onednn.SMALL_RESULT
        copies_fast = is_small and onednn.fill_registers(outputs, channels)
        return (
            (groups, self.images.shape[1], len(self.window.kernel)) == (1, 1, 2)
            and onednn.pays(outputs, channels, self.entries_each // channels, count=samples)
            and positions >= outputs * (1 if copies_fast else _POSITIONS_FOR_AN_OUTPUT)
            and not self.window.transposed
            and self.window.kernel != (1, 1)  # see `kernels.convolution`
            and onednn.accepts(left)
        )

    def times(self, left: Tensor, samples: slice) -> Tensor:
        """As `Inputs.times`, but I may come as its axes, which need not be in order in memory."""
        if self._needs_no_patches(left):
            window = self.window
            cotangents = left[:, 0].unflatten(2, window.positions)
            settings = (window.kernel, window.stride, window.padding, window.dilation)
            found = onednn.kernel_gradients_by_sample(
                cotangents, self.images[samples, 0], *settings
            )
            return found[:, None]
        if not self._copy_dominates(left.shape[2]):
            return super().times(left, samples)
        lines, height, count = self.lines(samples), self.window.kernel[0], self.shape[1]
        rows = lines.reshape(len(lines), -1, self.shape[2], self.shape[3] // height).transpose(1, 2)
        step = self.window.dilation[0] * rows.shape[2] // lines.shape[1]
        return torch.cat([left @ rows[:, :, i * step : i * step + count] for i in range(height)], 3)
