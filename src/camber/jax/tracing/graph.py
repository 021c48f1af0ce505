"""A traced function as a flat list of operations, which can be read, rewritten and run again."""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from camber.jax.trees import is_real

CUSTOM_JVP = ("custom_jvp_call",)
CUSTOM_VJP = ("custom_vjp_call", "custom_vjp_call_jaxpr")
CHECKPOINTS = ("checkpoint", "remat", "remat2")
OUTPUT = "camber output"  # marks in the trace where `apply` ends and `loss` begins
_INLINED = ("jit", "pjit", "closed_call")


@dataclass(frozen=True, eq=False)
class Op:
    """One operation. `inputs` and `outputs` are numbers of values in a `Graph`.

    It is a JAX primitive with its `equation`, or else a `function` that camber put in its place.
    Either way, `name` and `params` determine what it computes.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    equation: JaxprEqn | None = None
    function: Callable[..., Any] | None = None

    def __call__(self, *arrays: Any) -> list[Any]:
        if self.function is not None:
            return [self.function(*arrays, **self.params)]
        assert self.equation is not None
        primitive = self.equation.primitive
        bound: Any = primitive.get_bind_params(dict(self.params))
        # Older versions of JAX give the functions of a call apart from its other parameters.
        functions, params = bound if isinstance(bound, tuple) else ((), bound)
        with self.equation.ctx.manager:
            result = primitive.bind(*functions, *arrays, **params)
        return list(result) if primitive.multiple_results else [result]

    @property
    def has_effects(self) -> bool:
        return self.equation is not None and bool(self.equation.effects)

    def carries(self, live: set[int]) -> bool:
        """Whether a derivative may pass from its inputs to one of the `live` values."""
        return self.has_effects or (
            self.name != "stop_gradient" and not live.isdisjoint(self.outputs)
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """A jaxpr with its `jit` calls inlined.

    Attributes:
        ops: The operations, in order.
        types: The shape and dtype of each value, by its number.
        inputs: The function's arguments.
        outputs: Its results.
        captured: The arrays and Python scalars that the function read from outside. They are
            likely to change between two traces.
        literals: The scalars inside its `jit` calls, which are not.
    """

    ops: list[Op]
    types: list[Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    captured: dict[int, Any]
    literals: dict[int, Any]

    def needed(self, targets: Iterable[int], given: Iterable[int] = ()) -> list[Op]:
        """The operations that compute `targets` from the `given` values, and those with effects."""
        known = set(given)
        wanted, ops = set(targets) - known, []
        for op in reversed(self.ops):
            if op.has_effects or wanted.intersection(op.outputs):
                ops.append(op)
                wanted.update(set(op.inputs) - known)
        return ops[::-1]

    def evaluate(
        self,
        given: Mapping[int, Any],
        targets: Sequence[int],
        run: Callable[..., list[Any]] = Op.__call__,
    ) -> list[Any]:
        """The values of `targets`. `run(op, *arrays)` computes each operation."""
        values = {**self.literals, **self.captured, **given}
        for op in self.needed(targets, given):
            results = run(op, *(values[i] for i in op.inputs))
            values.update(
                (i, x) for i, x in zip(op.outputs, results, strict=True) if i not in given
            )
        return [values[i] for i in targets]

    def __call__(self, *arrays: Any) -> list[Any]:
        return self.evaluate(dict(zip(self.inputs, arrays, strict=True)), self.outputs)

    def differentiable_in(self, sources: Iterable[int], blocked: Iterable[int] = ()) -> set[int]:
        """The values that may have a derivative by `sources`, on paths that avoid `blocked`."""
        reached, closed = set(sources), set(blocked)
        for op in self.ops:
            if op.name != "stop_gradient" and (op.has_effects or reached.intersection(op.inputs)):
                reached.update(i for i in op.outputs if _is_inexact(self.types[i]))
                reached.difference_update(closed.intersection(op.outputs))
        return reached

    def feeding(self, targets: Iterable[int]) -> set[int]:
        """The values by which `targets` may have a derivative. An effect may pass any value on."""
        live = {i for i in targets if _is_inexact(self.types[i])}
        for op in reversed(self.ops):
            if op.carries(live):
                live.update(i for i in op.inputs if _is_inexact(self.types[i]))
        return live


def _is_inexact(kind: Any) -> bool:
    return hasattr(kind, "dtype") and jnp.issubdtype(kind.dtype, jnp.inexact)


def flatten(jaxpr: ClosedJaxpr | Jaxpr) -> Graph:
    ops: list[Op] = []
    types: list[Any] = []
    captured: dict[int, Any] = {}
    literals: dict[int, Any] = {}

    def new(kind: Any) -> int:
        types.append(kind)
        return len(types) - 1

    def visit(call: Any, arguments: Sequence[int], scalars: dict[int, Any]) -> list[int]:
        body = getattr(call, "jaxpr", call)
        numbers = dict(zip(body.invars, arguments, strict=True))
        for variable, value in zip(body.constvars, getattr(call, "consts", ()), strict=True):
            numbers[variable] = new(variable.aval)
            captured[numbers[variable]] = value

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return numbers[atom]
            number = new(atom.aval)
            (captured if np.ndim(atom.val) else scalars)[number] = atom.val
            return number

        for equation in body.eqns:
            name, inputs = equation.primitive.name, tuple(map(read, equation.invars))
            if name in _INLINED:
                outputs = visit(next(bodies(equation.params)), inputs, literals)
            else:
                outputs = [new(variable.aval) for variable in equation.outvars]
                ops.append(Op(name, inputs, tuple(outputs), equation.params, equation))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in body.outvars]

    inputs = tuple(new(variable.aval) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars)
    outputs = tuple(visit(jaxpr, inputs, captured))
    return Graph(ops, types, inputs, outputs, captured, literals)


def trace(function: Callable[..., Any], *arguments: Any) -> Graph:
    """The graph of `function` as it is now, on the leaves of `arguments`."""
    # JAX remembers traces by the function's identity, so it gets a new function each time.
    return flatten(jax.make_jaxpr(lambda *given: function(*given))(*arguments))


def bodies(params: Mapping[str, Any]) -> Iterator[Any]:
    """The jaxprs among an operation's parameters: a loop's body, or the branches of a `cond`."""
    for value in params.values():
        for item in value if isinstance(value, tuple | list) else (value,):
            if isinstance(item, ClosedJaxpr | Jaxpr):
                yield item


def derivative_rule(op: Op, types: Sequence[Any], order: int = 1) -> Graph:
    """What a `custom_jvp` or `custom_vjp` call computes when it is differentiated.

    JAX runs these rules only on demand, so a trace of the function itself does not show them.

    Returns:
        A graph of the call's inputs, followed by the tangents of those in `rule_inputs` (for
        a jvp) or the cotangents of its real outputs (for a vjp). With `order=2` its results
        include the derivative of that rule.
    """
    moving = rule_inputs(op, types)

    def call(inputs: list[Any], point: list[Any]) -> list[Any]:
        replaced = dict(zip(moving, point, strict=True))
        results = op(*(replaced.get(i, x) for i, x in enumerate(inputs)))
        return [x for x, i in zip(results, op.outputs, strict=True) if is_real(types[i])]

    def first(inputs: list[Any], vectors: list[Any], point: list[Any]) -> list[Any]:
        if op.name in CUSTOM_JVP:
            return jax.jvp(partial(call, inputs), [point], [vectors])[1]
        return jax.vjp(partial(call, inputs), point)[1](vectors)[0]

    def rule(inputs: list[Any], vectors: list[Any]) -> Any:
        point = [inputs[i] for i in moving]
        if order == 1:
            return first(inputs, vectors, point)
        if op.name in CUSTOM_JVP:
            return jax.jvp(partial(first, inputs, vectors), [point], [vectors])
        value, vjp = jax.vjp(partial(first, inputs, vectors), point)
        return value, vjp(value)

    sources = [op.inputs[i] for i in moving] if op.name in CUSTOM_JVP else op.outputs
    vectors = [types[i] for i in sources if is_real(types[i])]
    return trace(rule, [types[i] for i in op.inputs], vectors)


def has_custom_vjp(graph: Graph) -> bool:
    return any(
        op.name in CUSTOM_VJP or any(has_custom_vjp(flatten(body)) for body in bodies(op.params))
        for op in graph.ops
    )


def rule_inputs(op: Op, types: Sequence[Any]) -> list[int]:
    """The positions of the inputs that a custom derivative rule differentiates by."""
    first = op.params.get("num_consts", 0)
    return [k for k, i in enumerate(op.inputs) if k >= first and is_real(types[i])]


def fingerprint(graph: Graph, rules: bool = True) -> Hashable:
    """A value that is equal for two graphs only if they compute the same from equal inputs.

    The captured values count as inputs. With `rules`, the first two derivatives agree as well.
    """
    ops = [(op.name, op.inputs, op.outputs, _describe(op, graph.types, rules)) for op in graph.ops]
    literals = [(number, content(value)) for number, value in graph.literals.items()]
    numbers = graph.inputs, graph.outputs, tuple(graph.captured)
    return tuple(ops), tuple(graph.types), tuple(literals), numbers


def with_values(graph: Graph, rules: bool) -> Hashable:
    """The fingerprint of a graph together with its captured values."""
    return fingerprint(graph, rules), tuple(map(content, graph.captured.values()))


def _describe(op: Op, types: Sequence[Any], rules: bool) -> Hashable:
    if op.name not in CUSTOM_JVP + CUSTOM_VJP:
        return tuple((name, parameter(value, rules)) for name, value in op.params.items())
    function = parameter(next(bodies(op.params)), rules=False)
    if not rules:
        return function
    # A rule may lack a derivative that nobody asks for, and it raises again if somebody does.
    # What can be traced of it identifies it; if nothing can, it equals no other rule.
    for order in (2, 1):
        try:
            return function, with_values(derivative_rule(op, types, order), rules=False)
        except Exception:
            continue
    return function, op.equation


def parameter(value: Any, rules: bool = False) -> Hashable:
    """An operation's parameter, in a form that compares by content."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return with_values(flatten(value), rules)
    if isinstance(value, tuple | list):
        return tuple(parameter(item, rules) for item in value)
    if isinstance(value, float | np.floating | np.ndarray | jax.Array):
        return content(value)
    return value if isinstance(value, Hashable) else object()


class _Identical:
    """Compares by identity. It does not keep a tracer alive, which JAX would report as a leak."""

    def __init__(self, value: Any) -> None:
        self._reference, self._hash = weakref.ref(value), id(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        own = self._reference()
        return isinstance(other, _Identical) and own is not None and own is other._reference()


def content(value: Any) -> Hashable:
    """The dtype, the shape and the bits of an array or a scalar. A tracer equals only itself."""
    if isinstance(value, jax.core.Tracer):
        return _Identical(value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            return value.dtype, content(jax.random.key_data(value))
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes(), digest_size=16).digest()


def footprint(jaxpr: ClosedJaxpr | Jaxpr) -> int:
    """An estimate of the bytes that running it takes, as if no value were freed or fused.

    Of the calls and loops inside it, only the largest counts.
    """
    equations = getattr(jaxpr, "jaxpr", jaxpr).eqns
    values = [variable.aval for equation in equations for variable in equation.outvars]
    inner = [
        footprint(body) * max(1, equation.params.get("unroll", 1))
        for equation in equations
        for body in bodies(equation.params)
    ]
    arrays = [value for value in values if hasattr(value, "dtype") and hasattr(value, "size")]
    own = sum(array.size * array.dtype.itemsize for array in arrays)
    return own + max(inner, default=0)
