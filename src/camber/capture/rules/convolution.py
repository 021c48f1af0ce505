"""Convolutions and transposed convolutions in one to three dimensions, as products with patches."""

import math

import torch
from torch import Tensor

from camber.autograd.graph import Node, output_shape, saved
from camber.autograd.replacements.decompositions import per_axis
from camber.capture.rules.base import RULES, Sorter, Use
from camber.per_sample.inputs import ALL, Inputs
from camber.per_sample.linear import Linear
from camber.per_sample.patches import Patches, Window
from camber.per_sample.views import StridedView


class Convolution(Use):
    label, row_axes, keeps_factors = "convolution", (0,), True

    def __init__(self, node: Node, weight: Tensor) -> None:
        groups, transposed = saved(node, "groups"), saved(node, "transposed")
        stride, dilation, padding = (
            tuple(per_axis(saved(node, name), weight.ndim - 2))
            for name in ("stride", "dilation", "padding")
        )
        kernel, positions = tuple(weight.shape[2:]), output_shape(node)[2:]
        self._window = Window(kernel, stride, dilation, padding, positions, groups, transposed)
        matrices = weight.unflatten(0, (groups, -1))
        matrices = matrices.transpose(1, 2) if transposed else matrices
        self._node, self._view = node, StridedView.of(matrices.movedim(2, -1))
        self._kept: dict[int, Inputs] = {}

    def factor(self, cotangent: Tensor, sort: Sorter) -> Linear:
        like, kept = sort.workspace.like, self._kept.get(sort.samples)
        patches = kept or Patches(sort(saved(self._node, "input")), self._window, like)
        if kept is None and sort.allowance.take(math.prod(patches.shape)):
            patches = self._kept[sort.samples] = Inputs.of(patches[ALL], like)
        cotangents, valid = cotangent.movedim(2, -1).reshape(*patches.shape[:3], -1), sort.valid
        if valid is not None:
            valid = torch.repeat_interleave(valid, math.prod(self._window.positions), 1)
        return Linear(self._view, sort.workspace, cotangents, patches, valid, sort.anchor)


RULES["Convolution", 1] = Convolution
