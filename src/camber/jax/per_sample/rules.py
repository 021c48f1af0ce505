"""The operations at which a parameter's gradient is a sum of outer products over rows.

A row is one position at which the operation applies the weight: a token, or a patch of an image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from camber.jax.per_sample.views import Axes, Site, View, merged, size_of
from camber.jax.tracing.graph import Op


@dataclass(frozen=True, eq=False)
class Use:
    """One operation that reads a site.

    Attributes:
        label: What `explain` calls it.
        loops: As in `View`.
        result: The shape and the type of the operation's result.
        features: The axes of that result that make up G and O. The others are rows.
        operand: The position of the operation's other input.
        read: Turns that input into (T, G, I) rows, or for a table into (T, 1, 1) indices.
    """

    label: str
    site: Site
    loops: Axes
    result: Any
    features: Sequence[int]
    operand: int
    read: Callable[[jax.Array], jax.Array] | None = None

    def cotangents(self, stacked: jax.Array) -> jax.Array:
        """(K, N, T, G, O), from the (K, N, *loops, …) cotangents of the result."""
        groups = self.site.shape[0] // size_of(tuple(loop for loop in self.loops if loop[1]))
        return self._in_rows(partial(_rows, features=self.features, groups=groups), stacked, 2)

    def inputs(self, stacked: jax.Array) -> jax.Array:
        """(N, T, G, I), from the (N, *loops, …) values of the other input."""
        assert self.read is not None
        return self._in_rows(self.read, stacked, 1)

    def _in_rows(self, read: Callable[..., jax.Array], stacked: jax.Array, lead: int) -> jax.Array:
        """The steps of a loop are further groups if each has its own weights, or else rows."""
        depth = lead + len(self.loops)
        rows = jax.vmap(read)(stacked.reshape(-1, *stacked.shape[depth:]))
        rows = rows.reshape(*stacked.shape[:depth], *rows.shape[1:])
        own = [lead + k for k, (_, stride) in enumerate(self.loops) if stride]
        rows = jnp.moveaxis(rows, own, range(depth + 1 - len(own), depth + 1))
        return rows.reshape(*stacked.shape[:lead], -1, self.site.shape[0], rows.shape[-1])


def _rows(array: jax.Array, features: Sequence[int], groups: int) -> jax.Array:
    """(T, G, width), where the last two axes are made of the `features` axes in that order."""
    array = jnp.moveaxis(array, features, range(array.ndim - len(features), array.ndim))
    width = size_of(tuple((n, 0) for n in array.shape[array.ndim - len(features) :]))
    return array.reshape(-1, groups, width // groups)


def _site(view: View, role: str, groups: Any, outputs: Any, inputs: Any) -> Site:
    stacked = [loop for loop in view.loops if loop[1]]
    axes = merged([*stacked, *groups]), merged(outputs), merged(inputs)
    return Site(view.leaf, view.offset, axes, role)


def _linear(op: Op, position: int, view: View, types: Sequence[Any]) -> Use | None:
    (summed, paired), other = op.params["dimension_numbers"], 1 - position
    free = [a for a in range(len(view.axes)) if a not in (*summed[position], *paired[position])]
    outputs, inputs = view.by_stride(free), view.by_stride(summed[position])
    result = types[op.outputs[0]]
    first = len(result.shape) - len(free) if position else len(paired[0])
    features = [*range(len(paired[0])), *(first + free.index(axis) for axis in outputs)]
    partner = dict(zip(summed[position], summed[other], strict=True))
    groups, *sides = ([view.axes[a] for a in axes] for axes in (paired[position], outputs, inputs))
    site = _site(view, "map", groups, *sides)
    own = [*paired[other], *(partner[axis] for axis in inputs)]
    read = partial(_rows, features=own, groups=size_of(tuple(groups)))
    return Use("linear", site, view.loops, result, features, other, read)


def _convolution(op: Op, position: int, view: View, types: Sequence[Any]) -> Use | None:
    numbers, groups = op.params["dimension_numbers"], op.params["feature_group_count"]
    if position != 1 or op.params["batch_group_count"] != 1:
        return None
    (size, stride), inputs = view.axes[numbers.rhs_spec[0]], view.by_stride(numbers.rhs_spec[1:])
    split = [(groups, stride * size // groups)], [(size // groups, stride)]
    site = _site(view, "map", *split, [view.axes[axis] for axis in inputs])
    window = [view.axes[axis][0] for axis in numbers.rhs_spec[2:]]
    order = [numbers.rhs_spec.index(axis) - 1 for axis in inputs]
    read = partial(_patches, params=op.params, window=window, order=order)
    return Use(
        "convolution", site, view.loops, types[op.outputs[0]], numbers.out_spec[1:2], 0, read
    )


def _patches(image: jax.Array, params: Any, window: list[int], order: list[int]) -> jax.Array:
    """(T, G, I). `order` sorts I's axes, of which 0 is the channel and the rest are the window.

    Slices are several times faster on a CPU than `conv_general_dilated_patches`.
    """
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    padding = [(0, 0, 0)] * image.ndim
    for k, axis in enumerate(numbers.lhs_spec[2:]):
        padding[axis] = (*params["padding"][k], params["lhs_dilation"][k] - 1)
    patches = jax.lax.pad(image, jnp.zeros((), image.dtype), padding)
    # The rows take the order that they have in the result.
    axes = [
        numbers.lhs_spec[k] for k in sorted(range(image.ndim), key=numbers.out_spec.__getitem__)
    ]
    rows = [axis for axis in axes if axis != numbers.lhs_spec[1]]
    patches = patches.transpose(*rows, numbers.lhs_spec[1])
    patches = patches.reshape(*patches.shape[:-1], groups, -1)
    for k, size in enumerate(window):
        axis, gap = rows.index(numbers.lhs_spec[2 + k]), params["rhs_dilation"][k]
        reach, step = patches.shape[axis] - gap * (size - 1), params["window_strides"][k]
        starts = range(0, gap * size, gap)
        shifted = [jax.lax.slice_in_dim(patches, i, i + reach, step, axis) for i in starts]
        patches = jnp.stack(shifted, len(rows) + 1 + k)  # The channels stay last, and contiguous.
    places = [len(rows) + (k or len(window) + 1) for k in order]
    return _rows(patches, [len(rows), *places], groups)


def _lookup(op: Op, position: int, view: View, types: Sequence[Any]) -> Use | None:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    is_stacked = any(stride for _, stride in view.loops)
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims or is_stacked:
        return None
    (indexed,) = numbers.start_index_map
    if list(sizes) != [1 if a == indexed else size for a, (size, _) in enumerate(view.axes)]:
        return None
    kept = [axis for axis in range(len(sizes)) if axis not in numbers.collapsed_slice_dims]
    outputs = view.by_stride(axis for axis in kept if axis != indexed)
    features = [numbers.offset_dims[kept.index(axis)] for axis in outputs]
    site = _site(view, "table", [], [view.axes[axis] for axis in outputs], [view.axes[indexed]])
    count, clips = view.axes[indexed][0], op.params["mode"] == jax.lax.GatherScatterMode.CLIP

    def read(indices: jax.Array) -> jax.Array:
        """An index out of range has no gradient unless it is clipped. It becomes `count`."""
        indices = indices.astype(int).reshape(-1, 1, 1)
        inside = jnp.clip(indices, 0, count - 1)
        return inside if clips else jnp.where(inside == indices, inside, count)

    return Use("embedding", site, view.loops, types[op.outputs[0]], features, 1, read)


def _shift(op: Op, position: int, view: View, types: Sequence[Any]) -> Use | None:
    features = view.by_stride(
        a for a, (size, stride) in enumerate(view.axes) if size > 1 and stride
    )
    site = _site(view, "bias", [], [view.axes[axis] for axis in features], [])
    return Use("shift", site, view.loops, types[op.outputs[0]], features, 1 - position)


_RULES = {
    "dot_general": _linear,
    "conv_general_dilated": _convolution,
    "gather": _lookup,
    "add": _shift,
}


def use_at(op: Op, position: int, view: View, types: Sequence[Any]) -> Use | None:
    """The use of a view that is the operation's input at `position`, if there is a rule for it."""
    if op.name not in _RULES or (view.is_broadcast and op.name != "add"):
        return None
    if not all(types[i].size for i in (*op.inputs, *op.outputs)):
        return None
    if not jnp.issubdtype(types[op.outputs[0]].dtype, jnp.floating):
        return None
    use = _RULES[op.name](op, position, view, types)
    return use if use is not None and use.site.is_slice else None
