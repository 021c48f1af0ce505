"""For each understood operation, the axes along which it works slice by slice."""

from collections.abc import Iterator, Sequence
from typing import Any

from camber.jax.tracing.graph import Op

# A lane is an axis along which an operation works slice by slice. It is given as its axis in each
# input (`None` where every slice sees that input whole), and its axis in the outputs.
Lane = tuple[Sequence[int | None], int]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh device_put digamma div eq eq_to erf
    erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to
    lgamma log log1p logistic lt lt_to max min mul name ne neg nextafter not or polygamma
    population_count pow random_clone random_fold_in real reduce_precision
    regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan
    tanh threefry2x32 xor zeta"""
)
REDUCTIONS = _names(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
_CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
_WINDOWS = _names("reduce_window_max reduce_window_min reduce_window_sum")
_SCATTERS = _names("scatter scatter-add scatter-max scatter-min scatter-mul scatter_add")
_MATRICES = _names("cholesky eigh lu qr svd triangular_solve")
_LAST_AXES = _names("bitcast_convert_type random_seed random_unwrap random_wrap")
_RANDOM = _names("random_bits random_split")


def lanes_of(op: Op, shapes: list[tuple[int, ...]], result: tuple[int, ...]) -> Iterator[Lane]:
    name, params, axes = op.name, op.params, range(len(shapes[0]) if shapes else 0)

    def through(kept: Any, operands: int = len(shapes)) -> Iterator[Lane]:
        """Lanes that keep their axis. Only the first `operands` inputs have them."""
        return (([a] * operands + [None] * (len(shapes) - operands), a) for a in kept)

    if name in ELEMENTWISE and (len(op.outputs) == 1 or len(set(shapes)) == 1):
        yield from (([a if shape else None for shape in shapes], a) for a in range(len(result)))
    elif name in REDUCTIONS or name == "squeeze":
        dropped = params["dimensions" if name == "squeeze" else "axes"]
        yield from (([a], k) for k, a in enumerate(a for a in axes if a not in dropped))
    elif name == "broadcast_in_dim":
        sources = {axis: k for k, axis in enumerate(params["broadcast_dimensions"])}
        yield from (([sources.get(a)], a) for a in range(len(result)))
    elif name == "iota":
        yield from (([], a) for a in range(len(result)) if a != params["dimension"])
    elif name == "transpose":
        yield from (([a], k) for k, a in enumerate(params["permutation"]))
    elif name == "stack":
        yield from (([a] * len(shapes), a + (a >= params["axis"])) for a in axes)
    elif name == "unstack":
        yield from (([a], a - (a > params["axis"])) for a in axes if a != params["axis"])
    elif name in ("concatenate", "sort"):
        yield from through(a for a in axes if a != params["dimension"])
    elif name in _CUMULATIVE or name in ("split", "top_k"):
        yield from through(a for a in axes if a != params.get("axis", -1) % len(axes))
    elif name == "rev":
        yield from through(a for a in axes if a not in params["dimensions"])
    elif name == "tile":
        yield from through(a for a in axes if params["reps"][a] == 1 or shapes[0][a] == 1)
    elif name in ("slice", "dynamic_slice"):
        yield from through((a for a in axes if result[a] == shapes[0][a]), 1)
    elif name == "dynamic_update_slice":
        yield from through((a for a in axes if shapes[0][a] == shapes[1][a]), 2)
    elif name == "pad":
        yield from through((a for a in axes if not any(params["padding_config"][a])), 1)
    elif name in _WINDOWS:
        steps = params["window_dimensions"], params["window_strides"], params["base_dilation"]
        plain = [a for a in axes if all(x[a] == 1 for x in steps) and not any(params["padding"][a])]
        yield from through(plain)
    elif name in _MATRICES or name == "fft":
        yield from through(axes[: -len(params.get("fft_lengths", (0, 0)))])
    elif name in _LAST_AXES:
        yield from through(range(min(len(axes), len(result))))
    elif name in _RANDOM and "fry" in str(op.equation and op.equation.invars[0].aval):
        yield from through(axes)  # under vmap, other generators draw everything from the first key
    elif name == "dot_general":
        (left_sum, right_sum), (left, right) = params["dimension_numbers"]
        pairs: list[Any] = [*zip(left, right, strict=True)]
        pairs += [(a, None) for a in axes if a not in (*left_sum, *left)]
        pairs += [(None, a) for a in range(len(shapes[1])) if a not in (*right_sum, *right)]
        yield from ((pair, k) for k, pair in enumerate(pairs))
    elif name == "conv_general_dilated" and params["batch_group_count"] == 1:
        numbers = params["dimension_numbers"]
        yield [numbers.lhs_spec[0], None], numbers.out_spec[0]
    elif name == "gather":
        yield from _gather_lanes(params, shapes, result)
    elif name in _SCATTERS:
        yield from _scatter_lanes(params["dimension_numbers"], shapes)


def _gather_lanes(params: Any, shapes: list[Any], result: tuple[int, ...]) -> Iterator[Lane]:
    numbers, operand = params["dimension_numbers"], shapes[0]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    batch_axes = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
    yield from (([paired.get(k), k], axis) for k, axis in enumerate(batch_axes))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(operand)) if axis not in dropped]
    for source, axis in zip(kept, numbers.offset_dims, strict=True):
        if result[axis] == operand[source] and source not in numbers.start_index_map:
            yield [source, None], axis


def _scatter_lanes(numbers: Any, shapes: list[Any]) -> Iterator[Lane]:
    operand, _, updates = shapes
    batch_axes = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    paired = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    yield from (([axis, k, batch_axes[k]], axis) for axis, k in paired)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(operand)) if axis not in dropped]
    for axis, source in zip(kept, numbers.update_window_dims, strict=True):
        if updates[source] == operand[axis] and axis not in numbers.scatter_dims_to_operand_dims:
            yield [axis, None, source], axis
