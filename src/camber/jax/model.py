"""The user's `apply` and `loss`, traced into a program and the values that the program reads.

Compiled code is cached by the program, and the values are its arguments. So code is reused when
only numbers have changed, and a function's identity never decides anything.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core.primitives import convert_element_type_p

from camber.base.errors import CamberError
from camber.base.float32 import in_full_float32
from camber.jax.meshes import untyped, without_typed_shardings
from camber.jax.tracing import sample_axis
from camber.jax.tracing.arithmetic import arithmetic
from camber.jax.tracing.graph import OUTPUT, Graph, Op, content, fingerprint, has_custom_vjp, trace
from camber.jax.tracing.linearity import nonlinear_rule
from camber.jax.tracing.softmax import stabilised
from camber.jax.trees import (
    Leaves,
    PyTree,
    is_real,
    is_traced,
    ravel,
    signature,
    snapshot,
    unravel,
    widen,
)

_LARGEST_COPIED = 2**20  # entries; a larger captured JAX array is taken for frozen weights


class Batch(NamedTuple):
    """Samples that are run together.

    Attributes:
        inputs: A pytree of arrays with the samples on axis 0.
        targets: Likewise.
        positions: (N,), the samples' positions in the data.
        rows: `None`, unless the arrays cannot be split. They then stay whole, and this (N,)
            array says which of their rows are the samples meant.
    """

    inputs: PyTree
    targets: PyTree
    positions: Any
    rows: Any = None

    @property
    def size(self) -> int:
        return self.positions.shape[0]

    @property
    def rows_in_arrays(self) -> int:
        return len(jax.tree.leaves((self.inputs, self.targets))[0])

    def take(self, index: Any) -> "Batch":
        if self.rows is not None:
            return self._replace(positions=self.positions[index], rows=self.rows[index])
        return jax.tree.map(lambda array: untyped(array)[index], self)

    def unsplit(self) -> "Batch":
        """The same samples, in a batch whose arrays `take` leaves whole."""
        return self._replace(rows=np.arange(self.size))


def each_unit(
    function: Callable[..., PyTree], batch: Batch, *arrays: PyTree, together: bool = False
) -> PyTree:
    """The stacked values of `function(unit, *its rows of the arrays)`.

    The units are batches of one sample or, with `together`, the one whole batch.
    """
    if together:
        result = function(batch, *jax.tree.map(lambda x: x[0], arrays))
        return jax.tree.map(lambda x: x[None], result)
    axes = 0 if batch.rows is None else Batch(None, None, 0, 0)
    return jax.vmap(lambda one, own: function(one.take(None), *own), (axes, 0))(batch, arrays)


class Program:
    """A graph from the parameters' and a batch's leaves to the losses, without captured values.

    Two programs are equal if they compute the same, derivatives included.

    Attributes:
        outputs: The values in the graph that are the real arrays returned by `apply`.
        arrays: The captured values that are passed one by one.
        scalars: The captured scalars, grouped by dtype. Each group is passed as one array.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = replace(graph, captured=dict.fromkeys(graph.captured))
        marks = [op for op in graph.ops if op.name == "name" and op.params["name"] == OUTPUT]
        self.outputs = [op.outputs[0] for op in marks]
        self.arrays: list[int] = []
        self.scalars: dict[Any, list[int]] = {}
        for i, value in graph.captured.items():
            is_scalar = isinstance(value, np.ndarray) and not value.shape
            (self.scalars.setdefault(value.dtype, []) if is_scalar else self.arrays).append(i)
        self._key = fingerprint(self.graph), tuple(self.arrays)
        self._hash = hash(self._key)

    @property
    def output_types(self) -> list[Any]:
        return [self.graph.types[i] for i in self.outputs]

    @property
    def output_size(self) -> int:
        return sum(kind.size for kind in self.output_types)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def require_unchanged(self) -> None:
        """Refuses to compile a backward rule that is no longer the one that was traced."""
        if has_custom_vjp(self.graph) and fingerprint(self.graph) != self._key[0]:
            raise CamberError(
                "A value that the backward rule of a custom_vjp reads has changed since the "
                "objective was built. Build a new objective."
            )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """A program with its captured values, for batches of one shape. `jit` takes it as a pytree.

    Attributes:
        scale: What the losses are multiplied by, if anything.
    """

    program: Program = field(metadata={"static": True})
    arrays: list[Any]
    scalars: list[Any]
    scale: Any = None

    def evaluate(
        self,
        params: Leaves,
        batch: Batch,
        targets: Sequence[int],
        output: Leaves | None = None,
        run: Callable[..., list[Any]] = Op.__call__,
    ) -> Leaves:
        """Values of the graph. If `output` is given, it stands for what `apply` returns."""
        program, graph = self.program, self.program.graph
        given = dict(zip(program.arrays, self.arrays, strict=True))
        for numbers, group in zip(program.scalars.values(), self.scalars, strict=True):
            given.update((i, _typed(group[k], graph.types[i])) for k, i in enumerate(numbers))
        leaves = [*params, *jax.tree.leaves((batch.inputs, batch.targets))]
        given.update(zip(graph.inputs, leaves, strict=True))
        if output is not None:
            given.update(zip(program.outputs, output, strict=True))
        return graph.evaluate(given, targets, run)

    def output(self, params: Leaves, batch: Batch) -> Leaves:
        return self.evaluate(params, batch, self.program.outputs)

    def losses(self, params: Leaves, batch: Batch, *given: Any) -> jax.Array:
        """The (N,) losses. `given` is passed on to `evaluate`, as its `output` and `run`."""
        (losses,) = self.evaluate(params, batch, self.program.graph.outputs, *given)
        losses = losses if self.scale is None else losses * self.scale
        return losses if batch.rows is None else jnp.asarray(losses)[batch.rows]

    def total(self, params: Leaves, batch: Batch, *given: Any) -> jax.Array:
        return self.losses(params, batch, *given).sum()

    def require_split(self, parameters: int) -> None:
        """Refuses a loss that reads the parameters, of which there are so many, past the output."""
        graph = self.program.graph
        bypassing = graph.differentiable_in(graph.inputs[:parameters], self.program.outputs)
        if graph.outputs[0] in bypassing:
            raise CamberError(
                "The GGN is split at the output of apply, but the loss depends on the parameters "
                "in another way too. Return all that it needs as a pytree of real arrays."
            )

    def unflatten(self, flat: jax.Array) -> Leaves:
        """A (W,) vector as the leaves of the output."""
        return unravel(flat, self.program.output_types)

    def loss_hessian(self, params: Leaves, batch: Batch, flat: jax.Array) -> Callable[..., Any]:
        """The product of (W,) vectors with the loss's Hessian at a flattened output."""
        _, vjp = jax.vjp(jax.grad(lambda at: self.total(params, batch, self.unflatten(at))), flat)
        return lambda vector: vjp(vector)[0]

    def split(self, params: Leaves, batch: Batch) -> tuple[jax.Array, Any, Any]:
        """The flattened output of `apply`, its vjp, and the product with the loss's Hessian."""
        self.require_split(len(params))
        output, vjp = jax.vjp(lambda point: ravel(widen(self.output(point, batch))), params)
        return output, lambda cotangent: vjp(cotangent)[0], self.loss_hessian(params, batch, output)


def _typed(scalar: jax.Array, kind: Any) -> jax.Array:
    """Restores the weak type of a Python scalar, by which custom derivative rules promote."""
    if not kind.weak_type:
        return scalar
    return convert_element_type_p.bind(scalar, new_dtype=kind.dtype, weak_type=True, sharding=None)


def _abstract(array: jax.Array) -> Any:
    """Its shape and dtype. A trace holds no sharding, so it serves any batch size and any mesh."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=jax.typeof(array).weak_type)


class _Trace(NamedTuple):
    graph: Graph
    model: Model


class Functions:
    """`apply` and `loss`, traced once for each shape of batch that they are run on."""

    def __init__(
        self, apply: Callable[..., Any], loss: Callable[..., Any], params: PyTree, state: Any = None
    ) -> None:
        self.apply, self.loss, self.state = apply, loss, state
        self._params, self._scale = jax.tree.map(_abstract, params), None
        self._count = len(jax.tree.leaves(params))
        self._traces: dict[Any, _Trace] = {}
        self._obstacles: dict[Any, str | None] = {}
        self._large_arrays: dict[Any, jax.Array] = {}

    def model(self, batch: Batch, size: int | None = None) -> Model:
        """The model for this batch, or for `size` of its samples."""
        model = self._trace(batch, size or batch.size).model
        return model if self._scale is None else replace(model, scale=self._scale)

    def scaled(self, scale: Any) -> "Functions":
        """The same traces, with their losses multiplied by `scale`, or with `None` as they are."""
        other = copy(self)
        other._scale = scale
        return other

    def uses_parameters(self, in_output: bool = False) -> bool:
        """Whether the losses, or else the output, of any traced batch may have a gradient."""
        return any(
            not graph.differentiable_in(graph.inputs[: self._count]).isdisjoint(
                model.program.outputs if in_output else graph.outputs
            )
            for graph, model in self._traces.values()
        )

    def require_linear_rules(self) -> None:
        for graph, _ in self._traces.values():
            if name := nonlinear_rule(graph, graph.inputs[: self._count]):
                raise CamberError(
                    f"The backward rule of a custom_vjp applies `{name}` to the cotangent, as "
                    "clipping does. That is not linear, so it defines no derivative. Remove it."
                )

    def largest_output(self) -> int:
        """The most entries that `apply` returns for a batch that was traced."""
        return max(traced.model.program.output_size for traced in self._traces.values())

    def obstacle(self, batch: Batch, size: int, with_output: bool = False) -> str | None:
        """`None` if it is proved that `size` of the samples, run alone, have the same losses.

        With `with_output`, the same must hold for their rows of all that `apply` returns.
        Otherwise, what stands in the way of that proof. The answer depends on the traces alone and
        not on the batch's numbers, so it holds for all batches of this shape.
        """
        if size == batch.size:
            return None
        key = signature(batch), size, with_output
        if key not in self._obstacles:
            with without_typed_shardings():
                self._obstacles[key] = self._find_obstacle(batch, size, with_output)
        return self._obstacles[key]

    @in_full_float32
    def _find_obstacle(self, batch: Batch, size: int, with_output: bool) -> str | None:
        def graph_of(count: int) -> Graph:
            graph, model = self._trace(batch, count)
            outputs = model.program.outputs if with_output else ()
            return replace(graph, outputs=(*graph.outputs, *outputs))

        whole = graph_of(batch.size)
        if cause := sample_axis.why_inseparable(whole, self._count, batch.size):
            return f"`{cause}` may combine samples, or treat them by their position in the batch"
        try:
            part = graph_of(size)
        except Exception as error:  # the user's code may reject a batch size in any way
            return f"the model cannot be run on {size} of them ({type(error).__name__}: {error})"
        summary = arithmetic(whole, self._count, batch.size)
        is_coupled = size > 1 and sample_axis.why_inseparable(part, self._count, size)
        if is_coupled or summary != arithmetic(part, self._count, size):
            return (
                "a smaller batch is computed differently (apply or loss uses the batch size or "
                "a `squeeze()` without an axis, or a value that it reads has changed since the "
                "objective was built)"
            )
        return None

    @in_full_float32
    def _trace(self, batch: Batch, size: int) -> _Trace:
        def resized(array: Any) -> Any:
            return jax.ShapeDtypeStruct((size, *array.shape[1:]), array.dtype)

        pair = jax.tree.map(resized, (batch.inputs, batch.targets))
        key = signature(pair)
        if key not in self._traces:
            with without_typed_shardings():
                graph = self._graph(pair, size)
                captured = {i: self._keep(x, graph.types[i]) for i, x in graph.captured.items()}
                graph = replace(graph, captured=captured)
                program = Program(stabilised(graph))
            scalars = [np.stack([captured[i] for i in group]) for group in program.scalars.values()]
            model = Model(program, [captured[i] for i in program.arrays], scalars)
            self._traces[key] = _Trace(graph, model)
        return self._traces[key]

    def _graph(self, pair: PyTree, size: int) -> Graph:
        """The state's arrays are traced as arguments, and then count as captured values."""
        leaves, structure = jax.tree.flatten(self.state)
        arrays = {k: leaf for k, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

        def losses(params: PyTree, pair: PyTree, own: dict[int, Any]) -> jax.Array:
            state = jax.tree.unflatten(structure, [own.get(k, x) for k, x in enumerate(leaves)])
            given = () if self.state is None else (state,)
            return self._losses(self.apply(params, *given, pair[0]), pair[1], size)

        graph = trace(losses, self._params, pair, jax.tree.map(_abstract, arrays))
        count = len(graph.inputs) - len(arrays)
        captured = graph.captured | dict(zip(graph.inputs[count:], arrays.values(), strict=True))
        return replace(graph, inputs=graph.inputs[:count], captured=captured)

    def _keep(self, value: Any, kind: Any) -> Any:
        """A captured value in a form that later writes and donations do not reach."""
        if is_traced(value):
            return value
        with jax.ensure_compile_time_eval():
            if isinstance(value, jax.Array):
                return snapshot(value) if value.size <= _LARGEST_COPIED else value
            if hasattr(kind, "inner_aval"):  # a mutable reference stays one
                return value
            array = np.array(value, kind.dtype)
            if array.size <= _LARGEST_COPIED:
                return array
            # The traces for different batch sizes share one copy on the device.
            if (key := content(array)) not in self._large_arrays:
                self._large_arrays[key] = jax.device_put(array)
            return self._large_arrays[key]

    def _losses(self, output: PyTree, targets: PyTree, size: int) -> jax.Array:
        def mark(leaf: Any) -> Any:
            is_array = isinstance(leaf, jax.Array) and is_real(leaf)
            return checkpoint_name(leaf, OUTPUT) if is_array else leaf

        losses = self.loss(jax.tree.map(mark, output), targets)
        shape = getattr(losses, "shape", None)
        if shape != (size,) and not (size == 1 and shape == ()):
            what = type(losses).__name__ if shape is None else f"shape {shape}"
            raise CamberError(
                f"loss(output, target) must return one value per sample, of shape ({size},), "
                f"but it returned {what}. Sum over the other axes, and leave the mean over samples "
                "to camber."
            )
        if not is_real(losses):
            raise CamberError(f"The loss is of type {losses.dtype}. Return a real float.")
        return widen(jnp.reshape(losses, -1))
