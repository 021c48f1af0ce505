"""A forward pass that keeps each use's inputs, and backward passes that give its cotangents.

A zero is added to the result of each use. The derivative by that zero is the cotangent there.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from camber.jax.model import Batch, Model, each_unit
from camber.jax.per_sample.factored import Factored, Formed, Gradients, Linear, Lookup
from camber.jax.per_sample.rules import Use
from camber.jax.per_sample.uses import Scope, Uses
from camber.jax.per_sample.views import Site
from camber.jax.tracing.graph import Op
from camber.jax.trees import Leaves, ravel, result_type
from camber.linalg.kronecker.block import Run

Target = Literal["losses", "output", "own output"]
"""What is differentiated. The last is the output without the rows of other samples."""


def uses_of(model: Model, count: int, target: Target, formed: Collection[int] = ()) -> Uses:
    program = model.program
    if target != "losses":
        model.require_split(count)
    targets = program.graph.outputs if target == "losses" else program.outputs
    return Uses(program.graph, count, targets, formed)


class Capture:
    """The forward pass of N units, each a sample or else, with `together`, the whole batch.

    Args:
        formed: The parameters that are not to be factored.

    Attributes:
        output: (N, W), the flattened target of each unit.
        sites: The uses at each site.
        inputs: (N, T, G, I) for each use of a weight, or (N, T, 1, 1) indices into a table.
    """

    def __init__(
        self,
        model: Model,
        params: Leaves,
        batch: Batch,
        target: Target,
        *,
        together: bool = False,
        formed: Collection[int] = (),
    ) -> None:
        if batch.rows is not None and not together:
            formed = range(len(params))  # Each sample has a cotangent for all rows of the batch.
        found = uses_of(model, len(params), target, formed)
        self.sites, self._formed, uses = found.sites, found.formed, found.scope.uses()
        self._uses, self._params, self.dtype = uses, params, result_type(params)
        count = 1 if together else batch.size

        def forward(unit: Batch, zeros: Leaves, own: Leaves) -> tuple[jax.Array, list[Any]]:
            replaced, seen = dict(zip(found.formed, own, strict=True)), dict[Use, Any]()
            point = [replaced.get(k, leaf) for k, leaf in enumerate(params)]
            run = partial(_run, found.scope, dict(zip(uses, zeros, strict=True)), seen)
            if target == "losses":
                values = [model.losses(point, unit, None, run)]
            else:
                values = model.evaluate(point, unit, model.program.outputs, None, run)
            if target == "own output" and unit.rows is not None:
                values = [x.reshape(unit.rows_in_arrays, -1)[unit.rows] for x in values]
            return ravel([x.astype(self.dtype) for x in values]), [seen[use] for use in uses]

        zeros = [
            jnp.zeros((count, *(n for n, _ in use.loops), *use.result.shape), use.result.dtype)
            for use in uses
        ]
        copies = [jnp.broadcast_to(params[k], (count, *params[k].shape)) for k in found.formed]
        each = partial(each_unit, forward, batch, together=together)
        self.output, self._vjp, operands = jax.vjp(each, zeros, copies, has_aux=True)
        self.inputs = {
            use: use.inputs(x if use.site.role == "table" else x.astype(self.dtype))
            for use, x in zip(uses, operands, strict=True)
            if use.read
        }

    def cotangents(self, columns: jax.Array) -> tuple[dict[Use, jax.Array], list[Factored]]:
        """For (K, N, W) cotangents of the output: (K, N, T, G, O) by use, and the formed sites."""
        columns = columns.astype(self.dtype)
        if len(columns) == 1:
            found = jax.tree.map(lambda x: x[None], self._vjp(columns[0]))
        else:
            found = jax.vmap(self._vjp)(columns)
        at_uses, own = jax.tree.map(lambda x: x.astype(self.dtype), found)
        rows = {use: use.cotangents(x) for use, x in zip(self._uses, at_uses, strict=True)}
        sites = [Site.plain(Run(k, 0, self._params[k].size)) for k in self._formed]  # type: ignore[arg-type]
        flat = (x.reshape(*columns.shape[:2], 1, -1, 1) for x in own)
        return rows, list(map(Formed, sites, flat))

    def gradients(self, columns: jax.Array | None = None) -> Gradients:
        """Those for (K, N, W) cotangents of the output. Default: one cotangent of ones."""
        columns = jnp.ones((1, *self.output.shape)) if columns is None else columns
        rows, sites = self.cotangents(columns)
        for site, uses in self.sites.items():
            cotangents = jnp.concatenate([rows[use] for use in uses], 2)
            if site.role == "bias":
                sites.append(Formed(site, cotangents.sum(2)[..., None]))
                continue
            inputs = jnp.concatenate([self.inputs[use] for use in uses], 1)
            is_table = site.role == "table"
            sites.append(
                Lookup(site, cotangents, inputs[..., 0, 0])
                if is_table
                else Linear(site, cotangents, inputs)
            )
        shapes = tuple(leaf.shape for leaf in self._params)
        return Gradients(shapes, columns.shape[:2], self.dtype, sites)


def _run(scope: Scope, zeros: dict[Use, Any], seen: dict[Use, Any], op: Op, *arrays: Any) -> Leaves:
    """Runs one operation, adds the zero of a use to its result, and notes its input in `seen`."""
    if (use := scope.direct.get(op)) is not None:
        seen[use] = jax.lax.stop_gradient(arrays[use.operand]) if use.read else None
        return [op(*arrays)[0] + zeros[use]]
    if (inner := scope.nested.get(op)) is None:
        return op(*arrays)
    uses, graph = inner.uses(), inner.graph

    def body(arguments: Any, own: Leaves) -> tuple[Leaves, list[Any]]:
        noted: dict[Use, Any] = {}
        run = partial(_run, inner, dict(zip(uses, own, strict=True)), noted)
        given = dict(zip(graph.inputs, arguments, strict=True))
        return graph.evaluate(given, graph.outputs, run), [noted[use] for use in uses]

    own = [zeros[use] for use in uses]
    if op.name == "scan":
        results, operands = _scan(op, body, arrays, own)
    else:
        results, operands = jax.checkpoint(body, policy=op.params["policy"])(arrays, own)
    seen.update(zip(uses, operands, strict=True))
    return results


def _scan(op: Op, body: Callable[..., Any], arrays: Any, zeros: Leaves) -> tuple[Leaves, Any]:
    first, count = op.params["num_consts"], op.params["num_carry"]

    def step(carry: Leaves, sliced: Any) -> tuple[Leaves, Any]:
        results, operands = body([*arrays[:first], *carry, *sliced[0]], sliced[1])
        return results[:count], (results[count:], operands)

    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    start, steps = list(arrays[first : first + count]), arrays[first + count :]
    carry, (stacked, operands) = jax.lax.scan(step, start, (steps, zeros), **options)
    return [*carry, *stacked], operands
