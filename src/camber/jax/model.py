"""The user's `apply` and `loss`, traced into a program and the values that the program reads.

Compiled code is cached by the program, and the values are its arguments. So code is reused when
only numbers have changed, and a function's identity never decides anything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core.primitives import convert_element_type_p

from camber.base.errors import CamberError
from camber.base.float32 import in_full_float32
from camber.jax.tracing import sample_axis
from camber.jax.tracing.graph import Graph, Op, content, fingerprint, has_custom_vjp, trace
from camber.jax.tracing.softmax import stabilised
from camber.jax.trees import Leaves, PyTree, is_real, signature, snapshot, widen

_OUTPUT = "camber output"  # marks in the trace where `apply` ends and `loss` begins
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

    def take(self, index: Any) -> "Batch":
        if self.rows is not None:
            return self._replace(positions=self.positions[index], rows=self.rows[index])
        return jax.tree.map(lambda array: array[index], self)

    def unsplit(self) -> "Batch":
        """The same samples, in a batch whose arrays `take` leaves whole."""
        return self._replace(rows=np.arange(self.size))


def each_sample(function: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
    """The stacked values of `function` on batches of one sample, along an axis named "samples"."""
    axes = 0 if batch.rows is None else Batch(None, None, 0, 0)
    return jax.vmap(lambda one: function(one.take(None)), (axes,), axis_name="samples")(batch)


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
        marks = [op for op in graph.ops if op.name == "name" and op.params["name"] == _OUTPUT]
        self.outputs = [op.outputs[0] for op in marks]
        self.arrays: list[int] = []
        self.scalars: dict[Any, list[int]] = {}
        for i, value in graph.captured.items():
            is_scalar = isinstance(value, np.ndarray) and not value.shape
            (self.scalars.setdefault(value.dtype, []) if is_scalar else self.arrays).append(i)
        self._key = fingerprint(self.graph), tuple(self.arrays)
        self._hash = hash(self._key)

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
    """A program with its captured values, for batches of one shape. `jit` takes it as a pytree."""

    program: Program = field(metadata={"static": True})
    arrays: list[Any]
    scalars: list[Any]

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
        return losses if batch.rows is None else jnp.asarray(losses)[batch.rows]

    def total(self, params: Leaves, batch: Batch, *given: Any) -> jax.Array:
        return self.losses(params, batch, *given).sum()

    def sample_gradients(self, params: Leaves, batch: Batch) -> Leaves:
        """The gradient of each sample's loss. Each leaf has shape (N, …)."""
        return widen(each_sample(lambda sample: jax.grad(self.total)(params, sample), batch))

    def split(self, params: Leaves, batch: Batch) -> tuple[Leaves, Any, Any]:
        """The output of `apply`, its vjp, and the product with the loss's Hessian in the output."""
        graph = self.program.graph
        bypassing = graph.differentiable_in(graph.inputs[: len(params)], self.program.outputs)
        if graph.outputs[0] in bypassing:
            raise CamberError(
                "The GGN is split at the output of apply, but the loss depends on the parameters "
                "in another way too. Return all that it needs as a pytree of real arrays."
            )
        output, vjp = jax.vjp(lambda point: self.output(point, batch), params)
        _, hessian = jax.vjp(jax.grad(lambda at: self.total(params, batch, at)), output)
        return output, lambda cotangent: vjp(cotangent)[0], lambda tangent: hessian(tangent)[0]


def _typed(scalar: jax.Array, kind: Any) -> jax.Array:
    """Restores the weak type of a Python scalar, by which custom derivative rules promote."""
    if not kind.weak_type:
        return scalar
    return convert_element_type_p.bind(scalar, new_dtype=kind.dtype, weak_type=True, sharding=None)


class _Trace(NamedTuple):
    graph: Graph
    model: Model


class Functions:
    """`apply` and `loss`, traced once for each shape of batch that they are run on."""

    def __init__(self, apply: Callable[..., Any], loss: Callable[..., Any], params: PyTree) -> None:
        self._apply, self._loss, self._params = apply, loss, params
        self._count = len(jax.tree.leaves(params))
        self._traces: dict[Any, _Trace] = {}
        self._obstacles: dict[Any, str | None] = {}
        self._large_arrays: dict[Any, jax.Array] = {}

    def model(self, batch: Batch, size: int | None = None) -> Model:
        """The model for this batch, or for `size` of its samples."""
        return self._trace(batch, size or batch.size).model

    def uses_parameters(self) -> bool:
        """Whether the losses of any batch that was traced may have a gradient."""
        graphs = (traced.graph for traced in self._traces.values())
        return any(g.outputs[0] in g.differentiable_in(g.inputs[: self._count]) for g in graphs)

    def largest_output(self) -> int:
        """The most entries that `apply` returns for a batch that was traced."""
        programs = (traced.model.program for traced in self._traces.values())
        return max(sum(p.graph.types[i].size for i in p.outputs) for p in programs)

    def obstacle(self, batch: Batch, size: int) -> str | None:
        """`None` if it is proved that `size` of the samples, run alone, have the same losses.

        Otherwise, what stands in the way of that proof. The answer depends on the traces alone and
        not on the batch's numbers, so it holds for all batches of this shape.
        """
        key = signature(batch), size
        if key not in self._obstacles:
            self._obstacles[key] = None if size == batch.size else self._find_obstacle(batch, size)
        return self._obstacles[key]

    @in_full_float32
    def _find_obstacle(self, batch: Batch, size: int) -> str | None:
        whole = self._trace(batch, batch.size).graph
        if cause := sample_axis.why_inseparable(whole, self._count, batch.size):
            return f"`{cause}` may combine samples, or treat them by their position in the batch"
        try:
            part = self._trace(batch, size).graph
        except Exception as error:  # the user's code may reject a batch size in any way
            return f"the model cannot be run on {size} of them ({type(error).__name__}: {error})"
        summary = sample_axis.arithmetic(whole, self._count, batch.size)
        if summary != sample_axis.arithmetic(part, self._count, size) or (
            size > 1 and sample_axis.why_inseparable(part, self._count, size)
        ):
            return (
                "a smaller batch is computed differently (apply or loss uses the batch size, or a "
                "value that it reads has changed since the objective was built)"
            )
        return None

    @in_full_float32
    def _trace(self, batch: Batch, size: int) -> _Trace:
        def resized(array: Any) -> Any:
            return jax.ShapeDtypeStruct((size, *array.shape[1:]), array.dtype)

        pair = jax.tree.map(resized, (batch.inputs, batch.targets))
        key = signature(pair)
        if key not in self._traces:
            graph = trace(lambda params, pair: self._losses(params, pair, size), self._params, pair)
            captured = {i: self._keep(x, graph.types[i]) for i, x in graph.captured.items()}
            graph = replace(graph, captured=captured)
            program = Program(stabilised(graph))
            scalars = [np.stack([captured[i] for i in group]) for group in program.scalars.values()]
            model = Model(program, [captured[i] for i in program.arrays], scalars)
            self._traces[key] = _Trace(graph, model)
        return self._traces[key]

    def _keep(self, value: Any, kind: Any) -> Any:
        """A captured value in a form that later writes and donations do not reach."""
        if isinstance(value, jax.core.Tracer):
            raise CamberError(
                "apply or loss reads a traced value. Build the objective outside jit."
            )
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

    def _losses(self, params: PyTree, pair: tuple[PyTree, PyTree], size: int) -> jax.Array:
        def mark(leaf: Any) -> Any:
            is_array = isinstance(leaf, jax.Array) and is_real(leaf)
            return checkpoint_name(leaf, _OUTPUT) if is_array else leaf

        inputs, targets = pair
        losses = self._loss(jax.tree.map(mark, self._apply(params, inputs)), targets)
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
