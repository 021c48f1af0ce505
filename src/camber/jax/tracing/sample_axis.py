"""Proves from a trace that a batch may be split: that each loss depends on its own sample only.

The proof follows the sample axis through the operations, as `vmap` does. Only operations that are
listed here pass it on, so one that is not understood makes camber slower and never wrong.
"""

import math
from collections.abc import Sequence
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
    derivative_rule,
    flatten,
    rule_inputs,
)
from camber.jax.tracing.lanes import lanes_of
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


@dataclass(frozen=True)
class Summed(Unknown):
    """The value is a sum with one term for each sample, as the gradient of a weight is."""


State = Samples | Shared | Unknown

RULE = -1  # stands for a custom derivative rule among the numbers of an operation's bodies
_LINEAR = frozenset({
    "add", "add_any", "broadcast_in_dim", "convert_element_type", "copy", "neg", "reduce_sum",
    "reshape", "squeeze", "sub", "transpose",
})  # fmt: skip
LARGEST_INSPECTED = 2**20  # entries of a captured array that is searched for uniform axes


def why_inseparable(graph: Graph, parameters: int, size: int) -> str | None:
    """`None` if each loss depends on its own sample alone, or else where the proof fails.

    Args:
        graph: From the parameters' leaves and then the batch's to the (N,) losses, and perhaps
            to further arrays. These must hold the samples one after the other.
        parameters: How many of the inputs are parameters.
        size: N, at least 2.
    """
    states = prove(graph, parameters, size).states
    for state, i in ((states[i], i) for i in graph.outputs):
        rows = (*graph.types[i].shape, 1)[0]
        is_uniform = isinstance(state, Shared) and 0 in state.uniform
        if rows % size or not (is_uniform or state == Samples(0, rows // size)):
            return state.cause if isinstance(state, Unknown) else "the order of the results"
    return None


def prove(graph: Graph, parameters: int, size: int) -> "Proof":
    """The states of a graph's values, for arguments as in `why_inseparable`."""
    proof = Proof(graph, size)
    proof.outputs([Shared() if k < parameters else Samples(0) for k in range(len(graph.inputs))])
    return proof


class Proof:
    """The state of each value in a graph, which lies inside `order` custom derivative rules.

    Attributes:
        inner: The proofs for the bodies of its operations, by the operation and the body's number.
    """

    def __init__(self, graph: Graph, size: int, order: int = 0) -> None:
        self.graph, self.size, self.order = graph, size, order
        self.producers = {i: op for op in graph.ops for i in op.outputs}
        self.states: dict[int, State] = dict.fromkeys(graph.literals, Shared())
        self.inner: dict[tuple[Op, int], Proof] = {}

    def outputs(self, inputs: Sequence[State]) -> list[State]:
        graph, states = self.graph, self.states
        states |= {i: Shared(uniform_axes(value)) for i, value in graph.captured.items()}
        states.update(zip(graph.inputs, inputs, strict=True))
        for op in graph.needed(graph.outputs):
            results = self._step(op, [states[i] for i in op.inputs])
            if not isinstance(results, list):
                results = [results] * len(op.outputs)
            states.update(zip(op.outputs, results, strict=True))
        return [states[i] for i in graph.outputs]

    def _inner(self, op: Op, states: Sequence[State], number: int = 0) -> list[State]:
        known = self.inner.get((op, number))
        graph = known.graph if known else flatten(list(bodies(op.params))[number])
        self.inner[op, number] = proof = Proof(graph, self.size, self.order)
        return proof.outputs(states)

    def _step(self, op: Op, states: list[State]) -> State | list[State]:
        if op.has_effects or not op.outputs:
            return Unknown(op.name)
        if op.name in CHECKPOINTS:
            return self._inner(op, states)
        if op.name == "gather" and (state := self._own_rows(op)):
            return state
        if unknown := [state for state in states if isinstance(state, Unknown)]:
            return unknown[0] if _keeps_sum(op, states) else Unknown(unknown[0].cause)
        if op.name in CUSTOM_JVP + CUSTOM_VJP:
            return self._custom(op, states)
        if op.name == "cond" and isinstance(states[0], Shared):
            branches = [self._inner(op, states[1:], k) for k in range(len(op.params["branches"]))]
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
        return Summed(op.name) if _sums_samples(op, states) else Unknown(op.name)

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
        results = self._inner(op, states)
        moving = [states[k] for k in rule_inputs(op, types)]
        # Rules may call each other without end, but camber takes two derivatives at most.
        if self.order == 2 or not moving or not any(isinstance(x, Samples) for x in states):
            return results
        real = [state for state, i in zip(results, op.outputs, strict=True) if is_real(types[i])]
        given, expected = (moving, real) if op.name in CUSTOM_JVP else (real, moving)
        vectors = [Shared() if isinstance(state, Shared) else state for state in given]
        try:
            rule = derivative_rule(op, types)
        except Exception:  # the rule raises again if the function is ever differentiated
            return Unknown("a custom derivative")
        self.inner[op, RULE] = proof = Proof(rule, self.size, self.order + 1)
        for found, wanted in zip(proof.outputs(states + vectors), expected, strict=True):
            if isinstance(wanted, Samples) and _join([found, wanted], "") != wanted:
                return Unknown("a custom derivative")
            is_of_weight = op.name in CUSTOM_VJP and isinstance(wanted, Shared)
            if is_of_weight and not isinstance(found, Shared | Summed):
                return Unknown("a custom derivative")
        return results

    def _scan(self, op: Op, states: list[State]) -> State | list[State]:
        first, count = op.params["num_consts"], op.params["num_carry"]
        constants, carry, steps = states[:first], states[first:][:count], states[first + count :]
        if any(isinstance(state, Samples) and state.axis == 0 for state in steps):
            # A loop over the samples themselves, such as `lax.map`, must carry nothing over.
            alone = not carry and all(isinstance(state, Shared) for state in constants)
            return Samples(0) if alone and set(steps) == {Samples(0)} else Unknown("scan")
        steps = [_shift(state, -1) for state in steps]
        while True:
            results = self._inner(op, constants + carry + steps)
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


def _sums_samples(op: Op, states: list[State]) -> bool:
    first, other = states[0], states[-1]
    if not (isinstance(first, Samples) and isinstance(other, Samples)):
        return False
    if op.name == "dot_general":
        pairs = zip(*op.params["dimension_numbers"][0], strict=True)
        return (first.axis, other.axis) in pairs and first.repeat == other.repeat
    return op.name == "reduce_sum" and first.axis in op.params["axes"]


def _keeps_sum(op: Op, states: list[State]) -> bool:
    """Whether the operation is linear in inputs that are sums over the samples."""
    kinds = [type(state) for state in states]
    if op.name in ("mul", "div"):
        return kinds == [Summed, Shared] or (op.name == "mul" and kinds == [Shared, Summed])
    return op.name in _LINEAR and set(kinds) == {Summed}


def _is_constant(value: int, graph: Graph) -> bool:
    used = {value}.union(*(op.inputs for op in graph.needed([value])))
    return used.isdisjoint(graph.inputs)


def uniform_axes(value: Any) -> frozenset[int]:
    """The axes along which a small NumPy array, such as `np.zeros((N, D))`, does not vary."""
    if isinstance(value, jax.Array) or not 0 < np.size(value) <= LARGEST_INSPECTED:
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
        return Unknown(unknown[0].cause)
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
