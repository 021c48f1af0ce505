"""Convolutions and transposed convolutions in one to three dimensions, as products with patches."""

import math

import torch
from torch import Tensor

from camber.graph.forms import Outer
from camber.graph.maxima import Maxima
from camber.graph.patches import Patches, Window
from camber.graph.place import Place
from camber.graph.pooled import Bags, PooledOuter
from camber.graph.rules.base import Grouping, Use, rule
from camber.objective.kernels import per_axis
from camber.objective.nodes import Node, output_shape


@rule(("Convolution", 1))
class Convolution(Use):
    label, row_axes, is_structural = "convolution", (0,), True

    def __init__(self, node: Node, weight: Tensor) -> None:
        axes, groups, transposed = weight.ndim - 2, node._saved_groups, node._saved_transposed
        settings = (node._saved_stride, node._saved_dilation, node._saved_padding)
        stride, dilation, padding = (tuple(per_axis(x, axes)) for x in settings)
        kernel, positions = tuple(weight.shape[2:]), output_shape(node)[2:]
        self.window = Window(kernel, stride, dilation, padding, positions, groups, transposed)
        matrices = weight.unflatten(0, (groups, -1))
        self.place = Place.of((matrices.transpose(1, 2) if transposed else matrices).movedim(2, -1))
        self.node = node
        self._kept: Patches | None = None
        self._kept_bags: Bags | None = None

    def form(self, cotangent: Tensor, group: Grouping) -> Outer:
        patches = self._kept or Patches(group(self.node._saved_input), self.window)
        if patches.copies and group.may_keep(math.prod(patches.shape)):
            patches.keep()
            self._kept = patches
        left = cotangent.movedim(2, -1).reshape(*patches.shape[:3], -1)
        valid = group.valid
        if valid is not None:
            valid = torch.repeat_interleave(valid, math.prod(self.window.positions), 1)
        return Outer(self.place, left, patches, valid, self.anchor)

    def form_at_maxima(self, maxima: Maxima, group: Grouping) -> PooledOuter | None:
        bags = self._kept_bags
        if bags is None:
            bags = Bags(Patches(group(self.node._saved_input), self.window), maxima.pooling)
            if not bags.pays(group.like):
                return None
            if group.may_keep(bags.patches.shape[0] * bags.entries_each):
                bags.keep()
                self._kept_bags = bags
        return PooledOuter(self.place, maxima, bags, self.anchor)
