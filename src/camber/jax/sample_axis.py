"""Proves from a trace that a batch may be split: that each loss depends on its own sample only.

The proof follows the sample axis through the operations, as `vmap` does. Only operations that are
listed here pass it on, so one that is not understood makes camber slower and never wrong.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from camber.jax.graph import (
    CUSTOM_JVP,
    CUSTOM_VJP,
    Graph,
    Op,
    bodies,
    content,
    derivative_rule,
    flatten,
    parameter,
    rule_inputs,
)
from camber.jax.trees import is_real


@dataclass(frozen=True)
class Samples:
    """Entry i along `axis` depends on sample (i // `repeat`) % N, and on no other."""

    axis: int
    repeat: int = 1


@dataclass(frozen=True)
class Shared:
    """The value depends on no sample. It is the same all along each of its `uniform` axes."""

    uniform: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Unknown:
    """The value may mix samples, since the operation named `cause`."""

    cause: str


State = Samples | Shared | Unknown

# A lane is an axis along which an operation works slice by slice. It is given as its axis in each
# input (`None` where every slice sees that input whole), and its axis in the outputs.
Lane = tuple[Sequence[int | None], int]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh device_put digamma div eq eq_to erf
    erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to
    lgamma log log1p logistic lt lt_to max min mul name ne neg nextafter not or polygamma
    population_count pow random_clone random_fold_in real reduce_precision
    regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan
    tanh threefry2x32 xor zeta"""
)
_REDUCTIONS = _names(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
_CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
_WINDOWS = _names("reduce_window_max reduce_window_min reduce_window_sum")
_SCATTERS = _names("scatter scatter-add scatter-max scatter-min scatter-mul scatter_add")
_MATRICES = _names("cholesky eigh lu qr svd triangular_solve")
_LAST_AXES = _names("bitcast_convert_type random_seed random_unwrap random_wrap")
_RANDOM = _names("random_bits random_split")
_CALLS = _names("checkpoint remat remat2")
_LAYOUT = _names("broadcast_in_dim copy reshape squeeze")
# Parameters of operations that do not change with the batch size unless the function does.
_SIZE_FREE = (
    "y", "k", "new_dtype", "start_indices", "permutation", "reverse", "padding", "padding_config",
    "window_dimensions", "window_strides",
)  # fmt: skip
_LARGEST_INSPECTED = 2**20  # entries of a captured array that is searched for uniform axes


def why_inseparable(graph: Graph, parameters: int, size: int) -> str | None:
    """`None` if each loss depends on its own sample alone, or else where the proof fails.

    Args:
        graph: From the parameters' leaves and then the batch's to the (N,) losses.
        parameters: How many of the inputs are parameters.
        size: N, at least 2.
    """
    states = [Shared() if k < parameters else Samples(0) for k in range(len(graph.inputs))]
    state = _Proof(graph, size).outputs(states)[0]
    if state == Samples(0) or (isinstance(state, Shared) and 0 in state.uniform):
        return None
    return state.cause if isinstance(state, Unknown) else "the order of the losses"


class _Proof:
    """The state of each value in a graph, which lies inside `order` custom derivative rules."""

    def __init__(self, graph: Graph, size: int, order: int = 0) -> None:
        self.graph, self.size, self.order = graph, size, order
        self.producers = {i: op for op in graph.ops for i in op.outputs}
        self.states: dict[int, State] = dict.fromkeys(graph.literals, Shared())

    def outputs(self, inputs: Sequence[State]) -> list[State]:
        graph, states = self.graph, self.states
        states |= {i: Shared(_uniform_axes(value)) for i, value in graph.captured.items()}
        states.update(zip(graph.inputs, inputs, strict=True))
        for op in graph.needed(graph.outputs):
            results = self._step(op, [states[i] for i in op.inputs])
            if not isinstance(results, list):
                results = [results] * len(op.outputs)
            states.update(zip(op.outputs, results, strict=True))
        return [states[i] for i in graph.outputs]

    def _inner(self, body: Any, states: Sequence[State], is_rule: bool = False) -> list[State]:
        graph = body if isinstance(body, Graph) else flatten(body)
        return _Proof(graph, self.size, self.order + is_rule).outputs(states)

    def _step(self, op: Op, states: list[State]) -> State | list[State]:
        if op.has_effects or not op.outputs:
            return Unknown(op.name)
        if op.name in _CALLS:
            return self._inner(next(bodies(op.params)), states)
        if op.name == "gather" and (state := self._own_rows(op)):
            return state
        if unknown := [state for state in states if isinstance(state, Unknown)]:
            return unknown[0]
        if op.name in CUSTOM_JVP + CUSTOM_VJP:
            return self._custom(op, states)
        if op.name == "cond" and isinstance(states[0], Shared):
            branches = [self._inner(body, states[1:]) for body in op.params["branches"]]
            return [_join(results, "cond") for results in zip(*branches, strict=True)]
        if op.name == "scan" and "num_carry" in op.params:
            return self._scan(op, states)
        shapes = [self.graph.types[i].shape for i in op.inputs]
        result = self.graph.types[op.outputs[0]].shape
        carried = {state.repeat for state in states if isinstance(state, Samples)}
        if op.name == "reshape" and op.params["dimensions"] is None:
            return self._reshape(states[0], shapes[0], result)
        lanes = [
            axis
            for axes, axis in _lanes(op, shapes, result)
            if all(map(_lies_along, states, shapes, axes))
        ]
        if not carried:
            return Shared(frozenset(lanes))
        if lanes and len(carried) == 1:
            return Samples(lanes[0], carried.pop())
        return Unknown(op.name)

    def _reshape(self, state: State, old: tuple[int, ...], new: tuple[int, ...]) -> State:
        """The axis of `new` whose span of strides contains the samples' or a uniform axis's."""
        spans = [(math.prod(new[axis + 1 :]), math.prod(new[axis:])) for axis in range(len(new))]
        if isinstance(state, Samples):
            stride = state.repeat * math.prod(old[state.axis + 1 :])
            for axis, (low, high) in enumerate(spans):
                if stride and stride % low == 0 and high % (stride * self.size) == 0:
                    return Samples(axis, stride // low)
            return Unknown("reshape")
        assert isinstance(state, Shared)
        varying = [
            (math.prod(old[axis + 1 :]), math.prod(old[axis:]))
            for axis, size in enumerate(old)
            if size > 1 and axis not in state.uniform
        ]
        if 0 in old:
            return Shared()
        return Shared(
            frozenset(
                axis
                for axis, (low, high) in enumerate(spans)
                if all(low % above == 0 or below % high == 0 for below, above in varying)
            )
        )

    def _custom(self, op: Op, states: list[State]) -> State | list[State]:
        """A custom derivative may mix samples where the function does not, so it is read too."""
        types = self.graph.types
        results = self._inner(next(bodies(op.params)), states)
        moving = [states[k] for k in rule_inputs(op, types)]
        # Rules may call each other without end, but camber takes two derivatives at most.
        if self.order == 2 or not any(isinstance(state, Samples) for state in moving):
            return results
        real = [state for state, i in zip(results, op.outputs, strict=True) if is_real(types[i])]
        given, expected = (moving, real) if op.name in CUSTOM_JVP else (real, moving)
        vectors = [Shared() if isinstance(state, Shared) else state for state in given]
        try:
            rule = derivative_rule(op, types)
        except Exception:  # the rule raises again if the function is ever differentiated
            return Unknown("a custom derivative")
        for found, wanted in zip(self._inner(rule, states + vectors, True), expected, strict=True):
            if isinstance(wanted, Samples) and _join([found, wanted], "") != wanted:
                return Unknown("a custom derivative")
        return results

    def _scan(self, op: Op, states: list[State]) -> State | list[State]:
        first, count = op.params["num_consts"], op.params["num_carry"]
        constants, carry, steps = states[:first], states[first:][:count], states[first + count :]
        if any(isinstance(state, Samples) and state.axis == 0 for state in steps):
            # A loop over the samples themselves, such as `lax.map`, must carry nothing over.
            alone = not carry and all(isinstance(state, Shared) for state in constants)
            return Samples(0) if alone and set(steps) == {Samples(0)} else Unknown("scan")
        body, steps = flatten(op.params["jaxpr"]), [_shift(state, -1) for state in steps]
        while True:
            results = self._inner(body, constants + carry + steps)
            joined = [_join(pair, "scan") for pair in zip(carry, results, strict=False)]
            if joined == carry:
                return carry + [_shift(state, 1) for state in results[count:]]
            carry = joined

    def _own_rows(self, op: Op) -> State | None:
        """The state of `x[arange(N), labels]`, where each sample reads its own row by number."""
        operand, table = self.states[op.inputs[0]], self.producers.get(op.inputs[1])
        if not isinstance(operand, Samples) or table is None or table.name != "concatenate":
            return None
        types, numbers = self.graph.types, op.params["dimension_numbers"]
        if table.params["dimension"] != len(types[op.inputs[1]].shape) - 1:
            return None
        indexed = set(numbers.start_index_map) & set(numbers.collapsed_slice_dims)
        if len(table.inputs) != len(numbers.start_index_map) or operand.axis not in indexed:
            return None
        columns = list(table.inputs)
        rows = columns.pop(numbers.start_index_map.index(operand.axis))
        own, count = Samples(0, operand.repeat), types[op.inputs[0]].shape[operand.axis]
        if _join([own, *(self.states[i] for i in columns)], "") != own:
            return None
        if types[rows].shape[0] != count or not _is_constant(rows, self.graph):
            return None
        with jax.ensure_compile_time_eval():
            (numbering,) = self.graph.evaluate({}, [rows])
        if not (np.arange(count) == np.asarray(numbering).T).all():
            return None
        rank = len(types[op.outputs[0]].shape)
        return Samples(min(set(range(rank)) - set(numbers.offset_dims)), operand.repeat)


def arithmetic(graph: Graph, parameters: int, size: int) -> Hashable:
    """A summary of what is computed for one sample, to compare traces at two batch sizes.

    Python code can read the batch size, to divide by it or to branch on it, and a trace shows only
    the outcome. The summary covers the operations, their constants and the entries per sample. It
    leaves out reshapes, which JAX omits or adds for axes of length 1.
    """
    labels = [(f"input {k}", k >= parameters) for k in range(len(graph.inputs))]
    return _summarise(graph, labels, size)


def _summarise(graph: Graph, inputs: list[Any], size: int) -> tuple[Any, ...]:
    """For each output, a hash of how it is computed, and whether it depends on the samples."""
    labels = {i: (_label(x), False) for i, x in (graph.literals | graph.captured).items()}
    labels.update(zip(graph.inputs, inputs, strict=True))
    ops = graph.needed(graph.outputs)
    tables = {op.inputs[1] for op in ops if op.name == "gather"}
    for op in ops:
        given = [labels[i] for i in op.inputs]
        types = [graph.types[i] for i in op.outputs]
        is_cast = op.name == "convert_element_type"
        if op.name in _LAYOUT or (is_cast and types[0].dtype == graph.types[op.inputs[0]].dtype):
            labels[op.outputs[0]] = given[0]
            continue
        if op.name in _CALLS:
            results = _summarise(flatten(next(bodies(op.params))), given, size)
            labels.update(zip(op.outputs, results, strict=True))
            continue
        if op.name == "concatenate" and op.outputs[0] in tables:
            given = [label for label in given if label[1]]  # without the column of row numbers
        varies = any(label[1] for label in given)
        inner = [flatten(body) for body in bodies(op.params)]
        details = [_summarise(g, [(k, False) for k in range(len(g.inputs))], size) for g in inner]
        details += [(k, parameter(op.params[k])) for k in _SIZE_FREE if k in op.params]
        entries = [getattr(kind, "size", 0) / size for kind in types if varies and not inner]
        if op.name in _REDUCTIONS or op.name == "dot_general":  # ones(N).sum() is the batch size
            summed = op.params["axes"] if "axes" in op.params else _contracted(op)
            details.append((math.prod(graph.types[op.inputs[0]].shape[a] for a in summed),))
        summary = hash((op.name, *given, *details, *entries))
        labels.update((i, ((summary, k), varies)) for k, i in enumerate(op.outputs))
    return tuple(labels[i] for i in graph.outputs)


def _contracted(op: Op) -> Sequence[int]:
    return op.params["dimension_numbers"][0][0]


def _label(value: Any) -> Hashable:
    """Identifies a constant, whatever the lengths of its uniform axes."""
    if isinstance(value, jax.Array) and value.size > _LARGEST_INSPECTED:
        return id(value)  # such as frozen weights, which both traces read from the same array
    if isinstance(value, jax.Array):
        return content(value)
    uniform = _uniform_axes(value)
    array = np.asarray(value)
    return content(array[tuple(0 if a in uniform else slice(None) for a in range(array.ndim))])


def _is_constant(value: int, graph: Graph) -> bool:
    used = {value}.union(*(op.inputs for op in graph.needed([value])))
    return used.isdisjoint(graph.inputs)


def _uniform_axes(value: Any) -> frozenset[int]:
    """The axes along which a small NumPy array, such as `np.zeros((N, D))`, does not vary."""
    if isinstance(value, jax.Array) or not 0 < np.size(value) <= _LARGEST_INSPECTED:
        return frozenset()
    array = np.asarray(value)
    return frozenset(axis for axis in range(array.ndim) if (array == array.take([0], axis)).all())


def _lies_along(state: State, shape: tuple[int, ...], axis: int | None) -> bool:
    if isinstance(state, Samples):
        return state.axis == axis
    return isinstance(state, Shared) and (axis is None or shape[axis] == 1 or axis in state.uniform)


def _join(states: Sequence[State], cause: str) -> State:
    """What is known of a value that may be any one of these."""
    if unknown := [state for state in states if isinstance(state, Unknown)]:
        return unknown[0]
    carriers = {state for state in states if isinstance(state, Samples)}
    uniform = [state.uniform for state in states if isinstance(state, Shared)]
    if not carriers:
        return Shared(frozenset.intersection(*uniform))
    carrier = carriers.pop()
    agree = not carriers and all(carrier.axis in axes for axes in uniform)
    return carrier if agree else Unknown(cause)


def _shift(state: State, by: int) -> State:
    """The state after a leading axis was added (1) or removed (−1)."""
    if isinstance(state, Samples):
        return Samples(state.axis + by, state.repeat)
    if isinstance(state, Shared):
        return Shared(frozenset(axis + by for axis in state.uniform if axis + by >= 0))
    return state


def _lanes(op: Op, shapes: list[tuple[int, ...]], result: tuple[int, ...]) -> Iterator[Lane]:
    name, params, axes = op.name, op.params, range(len(shapes[0]) if shapes else 0)

    def through(kept: Any, operands: int = len(shapes)) -> Iterator[Lane]:
        """Lanes that keep their axis. Only the first `operands` inputs have them."""
        return (([a] * operands + [None] * (len(shapes) - operands), a) for a in kept)

    if name in _ELEMENTWISE and (len(op.outputs) == 1 or len(set(shapes)) == 1):
        yield from (([a if shape else None for shape in shapes], a) for a in range(len(result)))
    elif name in _REDUCTIONS or name == "squeeze":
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
