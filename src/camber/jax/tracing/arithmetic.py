"""Sums up what a trace computes for one sample, to compare the traces at two batch sizes.

Python code can read the batch size, to divide by it or to branch on it, and `squeeze()` renumbers
the axes of a batch of one. A trace shows only the outcome. JAX also omits or adds axes of length 1
of its own accord, so shapes and axes are those of one sample's share, without such axes.
"""

import math
from collections.abc import Hashable, Sequence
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
from camber.jax.tracing.lanes import ELEMENTWISE, REDUCTIONS
from camber.jax.tracing.sample_axis import (
    LARGEST_INSPECTED,
    RULE,
    Proof,
    Samples,
    prove,
    uniform_axes,
)

Label = tuple[Hashable, bool]  # How a value is computed, and whether it may depend on the samples.

_LAYOUT = frozenset({"copy", "reshape", "squeeze"})
# Parameters of operations that do not change with the batch size unless the function does.
_SIZE_FREE = (
    "y", "k", "new_dtype", "strides", "start_indices", "permutation", "reverse", "padding",
    "padding_config", "window_dimensions", "window_strides",
)  # fmt: skip


def arithmetic(graph: Graph, parameters: int, size: int) -> Hashable:
    """The operations, their constants, and the shapes and the axes that they work on.

    Args:
        graph: As in `why_inseparable`, which must hold for it if `size` is above 1.
    """
    labels: list[Label] = [(f"input {k}", k >= parameters) for k in range(len(graph.inputs))]
    return _Summary(graph, prove(graph, parameters, size) if size > 1 else None).outputs(labels)


class _Summary:
    """Without a `proof`, each value is one sample's share as it is."""

    def __init__(self, graph: Graph, proof: Proof | None, *, is_rule: bool = False) -> None:
        self._graph, self._proof, self._is_rule = graph, proof, is_rule

    def outputs(self, inputs: Sequence[Label]) -> tuple[Label, ...]:
        graph, constants = self._graph, self._graph.literals | self._graph.captured
        labels: dict[int, Label] = {i: (_label(x), False) for i, x in constants.items()}
        labels.update(zip(graph.inputs, inputs, strict=True))
        ops = graph.needed(graph.outputs)
        tables = {op.inputs[1] for op in ops if op.name == "gather"}
        for op in ops:
            given = [labels[i] for i in op.inputs]
            if op.name in CHECKPOINTS:
                results = list(self._body(op, 0, next(bodies(op.params))).outputs(given))
            elif op.name == "concatenate" and op.outputs[0] in tables:
                columns = [label for label in given if label[1]]  # without the row numbers
                results = [(hash((op.name, *columns)), bool(columns))]
            elif self._is_layout(op, given):
                results = given[:1]
            else:
                varies = any(label[1] for label in given)
                summary = hash((op.name, *given, *self._details(op, given)))
                results = [((summary, k), varies) for k in range(len(op.outputs))]
            labels.update(zip(op.outputs, results, strict=True))
        return tuple(labels[i] for i in graph.outputs)

    def _body(self, op: Op, number: int, body: Any) -> "_Summary":
        proof = self._proof.inner.get((op, number)) if self._proof else None
        return _Summary(proof.graph if proof else flatten(body), proof, is_rule=self._is_rule)

    def _rule(self, op: Op, flags: list[bool]) -> Hashable:
        """A custom derivative can read the batch size where its function does not."""
        proof = self._proof.inner.get((op, RULE)) if self._proof else None
        try:
            graph = proof.graph if proof else derivative_rule(op, self._graph.types)
        except Exception as error:  # the rule raises again if the function is ever differentiated
            return type(error).__name__
        inputs = enumerate([*flags, *[True] * (len(graph.inputs) - len(flags))])
        return _Summary(graph, proof, is_rule=True).outputs(list(inputs))

    def _share(self, value: int) -> dict[int, int]:
        """The lengths of one sample's share, by axis, but for those of 1."""
        shape, proof = list(getattr(self._graph.types[value], "shape", ())), self._proof
        if proof and isinstance(state := proof.states.get(value), Samples):
            shape[state.axis] //= proof.size
        return {axis: length for axis, length in enumerate(shape) if length != 1}

    def _is_layout(self, op: Op, given: list[Label]) -> bool:
        """Whether it keeps a sample's entries and their order."""
        if op.name == "broadcast_in_dim":
            old, new = (list(self._share(i).values()) for i in (op.inputs[0], op.outputs[0]))
            return not given[0][1] or old == new
        if op.name == "transpose":
            moved = [a for a in op.params["permutation"] if a in self._share(op.inputs[0])]
            return moved == sorted(moved)
        if op.name == "convert_element_type":
            return bool(len({self._graph.types[i].dtype for i in (op.inputs[0], *op.outputs)}) == 1)
        return op.name in _LAYOUT

    def _details(self, op: Op, given: list[Label]) -> list[Hashable]:
        types, flags = self._graph.types, [label[1] for label in given]
        details: list[Hashable] = [
            (k, parameter(op.params[k])) for k in _SIZE_FREE if k in op.params
        ]
        for number, body in enumerate(bodies(op.params)):
            count = len(getattr(body, "jaxpr", body).invars)
            inputs = list(enumerate(_varying_in_body(op, flags) or [False] * count))
            details.append(self._body(op, number, body).outputs(inputs))
        is_custom = op.name in CUSTOM_JVP + CUSTOM_VJP and not self._is_rule
        if is_custom and any(flags) and rule_inputs(op, types):
            details.append(self._rule(op, flags))
        if op.name == "scan":
            details.append(self._steps(op))
        if op.name in REDUCTIONS or op.name == "dot_general":  # ones(N).sum() is the batch size
            details.append(math.prod(self._share(op.inputs[0]).get(a, 1) for a in _axes(op, 0)[0]))
        if any(flags) and next(bodies(op.params), None) is None:
            details += self._geometry(op, flags)
        return details

    def _steps(self, op: Op) -> int:
        """Those of a `scan` for each sample."""
        proof, length = self._proof, int(op.params["length"])
        if proof is None or (op, 0) in proof.inner:
            return length
        is_over_samples = any(proof.states[i] == Samples(0) for i in op.inputs)
        return length // proof.size if is_over_samples else length

    def _geometry(self, op: Op, flags: list[bool]) -> list[Hashable]:
        """The shapes of the shares, and which of their axes the operation works along."""
        found: list[Hashable] = [tuple(self._share(i).values()) for i in op.outputs]
        result = self._share(op.outputs[0]) if op.outputs else {}
        if op.name == "broadcast_in_dim":
            source, places = self._share(op.inputs[0]), op.params["broadcast_dimensions"]
            return [*found, tuple(axis in [places[a] for a in source] for axis in result)]
        if op.name in ELEMENTWISE and len(op.outputs) == 1:
            shapes = [self._graph.types[i].shape for i in op.inputs]
            return [*found, *(tuple(bool(s) and s[a] > 1 for a in result) for s in shapes)]
        for position, value in enumerate(op.inputs[: 1 if op.name == "gather" else None]):
            if flags[position]:
                share = list(self._share(value).items())
                marks = [[axis in own for axis, _ in share] for own in _axes(op, position)]
                found += [tuple(length for _, length in share), *map(tuple, marks)]
        return found


def _varying_in_body(op: Op, flags: list[bool]) -> list[bool] | None:
    """Which inputs of its bodies may depend on the samples, if those inputs are its own."""
    if op.name == "cond":
        return flags[1:]
    if op.name == "scan" and "num_carry" in op.params:
        first, count = op.params["num_consts"], op.params["num_carry"]
        return [*flags[:first], *[any(flags)] * count, *flags[first + count :]]
    return flags if op.name in CUSTOM_JVP + CUSTOM_VJP else None


def _axes(op: Op, position: int) -> list[Sequence[int]]:
    """The axes of an input that the operation works along: a list for each of their roles."""
    params = op.params
    if op.name == "dot_general":
        return [pair[position] for pair in params["dimension_numbers"]]
    if op.name == "gather":
        return [params["dimension_numbers"].start_index_map]
    named = (params[name] for name in ("axes", "dimensions", "axis", "dimension") if name in params)
    return [own if isinstance(own, Sequence) else [own] for own in named]


def _label(value: Any) -> Hashable:
    """Identifies a constant, whatever the lengths of its uniform axes."""
    if isinstance(value, jax.Array) and value.size > LARGEST_INSPECTED:
        return id(value)  # such as frozen weights, which both traces read from the same array
    if isinstance(value, jax.Array):
        return content(value)
    uniform = uniform_axes(value)
    array = np.asarray(value)
    return content(array[tuple(0 if a in uniform else slice(None) for a in range(array.ndim))])
