"""Proves from a trace that a batch may be split: that each loss depends on its own sample only.

The proof follows the sample axis through the operations, as `vmap` does. Only operations that are
listed here pass it on, so one that is not understood makes camber slower and never wrong.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from camber.jax.tracing.graph import (
    CHECKPOINTS,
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
from camber.jax.tracing.lanes import REDUCTIONS, lanes_of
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

_LAYOUT = frozenset({"broadcast_in_dim", "copy", "reshape", "squeeze"})
# Parameters of operations that do not change with the batch size unless the function does.
_SIZE_FREE = (
    "y", "k", "new_dtype", "start_indices", "permutation", "reverse", "padding", "padding_config",
    "window_dimensions", "window_strides",
)  # fmt: skip
_LARGEST_INSPECTED = 2**20  # entries of a captured array that is searched for uniform axes


def why_inseparable(graph: Graph, parameters: int, size: int) -> str | None:
    """`None` if each loss depends on its own sample alone, or else where the proof fails.

    Args:
        graph: From the parameters' leaves and then the batch's to the (N,) losses, and perhaps
            to further arrays. These must hold the samples one after the other.
        parameters: How many of the inputs are parameters.
        size: N, at least 2.
    """
    states = [Shared() if k < parameters else Samples(0) for k in range(len(graph.inputs))]
    for state, i in zip(_Proof(graph, size).outputs(states), graph.outputs, strict=True):
        rows = (*graph.types[i].shape, 1)[0]
        is_uniform = isinstance(state, Shared) and 0 in state.uniform
        if rows % size or not (is_uniform or state == Samples(0, rows // size)):
            return state.cause if isinstance(state, Unknown) else "the order of the results"
    return None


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
        if op.name in CHECKPOINTS:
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
            for axes, axis in lanes_of(op, shapes, result)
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
        if op.name in CHECKPOINTS:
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
        if op.name in REDUCTIONS or op.name == "dot_general":  # ones(N).sum() is the batch size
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
