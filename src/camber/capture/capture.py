"""Turns a cotangent of the output into per-sample gradients."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.autograd.graph import Node, output_shape, outputs, run_node, unpacks_by_hook
from camber.autograd.hooks import hooked_nodes
from camber.autograd.tensors import versions
from camber.autograd.trusted import untrusted
from camber.autograd.vjp import BatchedVjp, gradients, refuse_writes, vmap
from camber.capture.backward import visit_cotangents
from camber.capture.ownership import rows_first
from camber.capture.routes import Direct, Route, Router, Through, direct_uses
from camber.capture.rules.base import Allowance, Sorter
from camber.per_sample.factored import Dense, Factored, OnDemand
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.inputs import ALL
from camber.per_sample.views import StridedView
from camber.per_sample.workspace import Workspace
from camber.runtime.micro_batch import MicroBatch

Gradients = dict[str, SampleGradient]

_SMALL = 2**26  # Bytes that are not worth saving.
_FEWEST_TOGETHER = 4


@dataclass(eq=False)
class _Layer:
    """Parameters that are handed on together, as a weight and its bias are.

    Attributes:
        nodes: Where the cotangents of their uses are read.
        is_deferred: Whether some rule runs a node's backward, which it cannot during a pass.
    """

    routes: dict[str, Route]
    nodes: set[Node]
    is_deferred: bool


class Capture:
    """The per-sample gradients of the parameters in one micro-batch's graph.

    Args:
        as_one_sample: Whether all rows count as those of one sample, whose gradient is their sum.
    """

    def __init__(
        self,
        micro_batch: MicroBatch,
        parameters: dict[str, Tensor],
        workspace: Workspace,
        *,
        as_one_sample: bool = False,
    ) -> None:
        self.micro_batch, self.parameters, self.workspace = micro_batch, parameters, workspace
        self.samples = 1 if as_one_sample else micro_batch.samples
        self.router = Router(micro_batch, parameters, self.samples)
        self._memory, self._allowance = workspace.memory // 4, Allowance()
        self._layers: dict[frozenset[str], list[_Layer]] = {}

    def expect_many_cotangents(self) -> None:
        """Lets rules keep their inputs from one cotangent to the next, such as patches."""
        worthwhile = min(max(self.micro_batch.graph_bytes, _SMALL // 4), self._memory)
        self._allowance.entries = worthwhile // self.workspace.like.element_size()

    def backward(
        self,
        cotangent: Tensor,
        names: Collection[str],
        wanted: Collection[str],
        deliver: Callable[[Gradients], None],
    ) -> None:
        """Makes one backward pass, and delivers each layer's gradients once it has passed them.

        Args:
            names: The parameters. One that the output does not depend on is not delivered.
            wanted: See `SampleGradient`.
        """
        layers = self._layers_of(frozenset(names))
        missing = {layer: len(layer.nodes) for layer in layers}
        readers: dict[Node, list[_Layer]] = {}
        for layer in layers:
            for node in layer.nodes:
                readers.setdefault(node, []).append(layer)
        reached: dict[_Layer, dict[Node, Tensor | None]] = {layer: {} for layer in layers}
        # A hook may write to a cotangent later in the pass, and a checkpoint gives out each saved
        # tensor once in a pass. On a graph that may have either, all layers wait for the end.
        is_guarded, watched = self.micro_batch.may_have_hooks, list[tuple[Tensor, list[int]]]()

        def finish(layer: _Layer) -> None:
            if ready := self._of_layer(layer, _Cotangents(reached.pop(layer)), wanted):
                deliver(ready)

        def visit(node: Node, found: Tensor | None) -> None:
            if found is not None and is_guarded:
                watched.append((found, versions([found])))
            for layer in readers[node]:
                reached[layer][node] = found
                missing[layer] -= 1
                if not (missing[layer] or layer.is_deferred or is_guarded):
                    finish(layer)

        with torch.no_grad():
            output = self.micro_batch.loss.output
            visit_cotangents(output, cotangent, readers, self.router.consumers, visit)
            for found, before in watched:
                refuse_writes([found], before)
            for layer in list(reached):
                finish(layer)
            if slow := [name for name in self.router.slow if name in names]:
                uses = self._by_backward_passes(cotangent, slow)
                deliver({name: self._gradient(name, [uses[name]], wanted) for name in slow})

    def group_size(self, names: Collection[str]) -> int:
        """How many cotangents `backward_together` should take: 1 unless the graph is small."""
        batch, workspace = self.micro_batch, self.workspace
        room = workspace.chunk_entries(cached=True) * workspace.like.element_size()
        size = room // (2 * max(batch.graph_bytes, batch.loss.output.nbytes, 1))
        routes = (self.router.routes.get(name, []) for name in names)
        if size < _FEWEST_TOGETHER or not self.router.slow.keys().isdisjoint(names):
            return 1
        if any(step.use.is_custom for route in routes for step in direct_uses(route)):
            return 1
        inner = {node: inputs for node, inputs in batch.graph.items() if inputs}
        is_hooked = batch.may_have_hooks and any(hooked_nodes(inner))
        return 1 if is_hooked or untrusted(inner) or any(map(unpacks_by_hook, inner)) else size

    def backward_together(
        self,
        cotangents: Tensor,
        names: Collection[str],
        wanted: Collection[str],
        deliver: Callable[[Gradients], None],
    ) -> None:
        """`backward` for k cotangents in one pass. Sample n under cotangent j is row j · N + n."""
        layers = self._layers_of(frozenset(names))
        nodes = list({node: None for layer in layers for node in layer.nodes})
        edges = [GradientEdge(node, 0) for node in nodes]
        found = BatchedVjp(self.micro_batch.loss.output, edges, may_have_hooks=False)(cotangents)
        reached = dict(zip(nodes, found, strict=True))
        with torch.no_grad():
            for layer in layers:
                if ready := self._of_layer(layer, _Cotangents(reached, len(cotangents)), wanted):
                    deliver(ready)

    def _of_layer(self, layer: _Layer, found: "_Cotangents", wanted: Collection[str]) -> Gradients:
        uses = {name: self._factor(route, found) for name, route in layer.routes.items()}
        return {n: self._gradient(n, own, wanted, found.copies) for n, own in uses.items() if own}

    def with_graph(self, cotangent: Tensor) -> Gradients:
        """The gradients of all parameters, such that autograd can differentiate them.

        A parameter that `needs_own_passes` takes a backward pass for each sample.
        """
        slow = [name for name in self.parameters if self.needs_own_passes(name)]
        routes = {name: route for name, route in self.router.routes.items() if name not in slow}
        nodes = {step.node for route in routes.values() for step in route}
        loss, found = self.micro_batch.loss, _Cotangents({})
        note = found.reached.__setitem__
        visit_cotangents(
            loss.output, cotangent, nodes, self.router.consumers, note, create_graph=True
        )
        uses = {name: self._factor(route, found) for name, route in routes.items()}
        leaves = [self.parameters[name] for name in slow]
        masks = loss.spread(torch.eye(loss.samples, dtype=torch.bool, device="cpu")) if slow else ()
        rows = [gradients([loss.output], leaves, [cotangent * m], create_graph=True) for m in masks]
        for name, *own in zip(slow, *rows, strict=True):
            stacked = torch.stack(own).to(self.workspace.like)
            uses[name] = [Dense(StridedView.whole(stacked.shape[1:]), self.workspace, stacked)]
        return {name: self._gradient(name, own, ()) for name, own in uses.items() if own}

    def needs_own_passes(self, name: str) -> bool:
        """Whether the parameter has a use to which no built-in rule applies directly."""
        return name in self.router.slow or _runs_backward(self.router.routes.get(name, []))

    def _layers_of(self, names: frozenset[str]) -> list[_Layer]:
        if names not in self._layers:
            chosen = {name: route for name, route in self.router.routes.items() if name in names}
            self._layers[names] = _into_layers(chosen)
        return self._layers[names]

    def _gradient(
        self, name: str, uses: list[Factored], wanted: Collection[str], copies: int = 1
    ) -> SampleGradient:
        shape = tuple(self.parameters[name].shape)
        return SampleGradient(shape, uses, copies * self.samples, wanted)

    def factor_use(self, step: Direct, cotangent: Tensor) -> Factored:
        """The per-sample gradients that one use gives for a cotangent of its node's output."""
        with torch.no_grad():
            return self._factor([step], _Cotangents({step.node: cotangent}))[0]

    def _factor(self, route: Route, cotangents: "_Cotangents") -> list[Factored]:
        found, copies, samples = [], cotangents.copies, cotangents.copies * self.samples
        for step in route:
            if isinstance(step, Through):
                if onward := self._factor(step.onward, cotangents):
                    shared = SampleGradient(output_shape(step.node), onward, samples)
                    found.append(self._through(step, shared))
            elif cotangents.reached[step.node] is not None:
                sorter = Sorter(
                    step.owners, samples, self.workspace, self._allowance, step.anchor, copies
                )
                found.append(step.use.factor(cotangents.for_use(step, sorter), sorter))
        return found

    def _through(self, step: Through, shared: SampleGradient) -> Factored:
        if step.use is None:
            compute = partial(_run_by_sample, step, shared)
            return OnDemand(step.view, self.workspace, compute, shared.whole.working_entries)
        # Each sample has a cotangent for all the rows, so the rule applies with shared inputs.
        axes = step.use.row_axes
        rows = rows_first(shared.materialize(ALL), axes, 1)
        rows = rows.reshape(len(rows), -1, *rows.shape[1 + len(axes) :])
        sorter = Sorter(None, len(rows), self.workspace, self._allowance, step.anchor)
        return step.use.factor(rows, sorter)

    def _by_backward_passes(self, cotangent: Tensor, names: list[str]) -> dict[str, Factored]:
        """The slow path: a backward pass for each sample. Small results share those passes."""
        leaves = {name: self.parameters[name] for name in names}
        views = {name: StridedView.whole(leaf.shape) for name, leaf in leaves.items()}
        entries = self.micro_batch.samples * sum(leaf.numel() for leaf in leaves.values())
        if entries * self.workspace.like.element_size() <= min(_SMALL, self._memory):
            found = self._by_sample(cotangent, list(leaves.values()), ALL)
            return {
                n: Dense(views[n], self.workspace, x) for n, x in zip(names, found, strict=True)
            }

        def one(leaf: Tensor, samples: slice) -> Tensor:
            return self._by_sample(cotangent, [leaf], samples)[0]

        return {n: OnDemand(views[n], self.workspace, partial(one, leaves[n])) for n in names}

    def _by_sample(self, cotangent: Tensor, leaves: list[Tensor], samples: slice) -> list[Tensor]:
        loss = self.micro_batch.loss
        every = torch.arange(loss.samples, device=cotangent.device)
        chosen = every[samples]
        results = [self.workspace.like.new_zeros(len(chosen), *leaf.shape) for leaf in leaves]
        backward = BatchedVjp(loss.output, leaves, may_have_hooks=self.micro_batch.may_have_hooks)
        each = max(self.micro_batch.graph_bytes, 4 * loss.output.nbytes, 1)
        step = max(min(min(_SMALL, self._memory) // each, 256), 1)
        for start in range(0, len(chosen), step):
            masks = loss.spread(chosen[start : start + step, None] == every)
            for result, part in zip(results, backward(cotangent * masks), strict=True):
                if part is not None:
                    result[start : start + step] = part
        return results


class _Cotangents:
    """One pass's cotangents at the nodes of a layer. Its uses share their sorting by sample.

    Args:
        copies: If more than one cotangent went back, they lie along a leading axis.
    """

    def __init__(self, reached: dict[Node, Tensor | None], copies: int = 1) -> None:
        self.reached, self.copies = reached, copies
        self._sorted: dict[tuple[Node, tuple[int, ...]], Tensor] = {}

    def for_use(self, step: Direct, sorter: Sorter) -> Tensor:
        cotangent, axes = self.reached[step.node], step.use.row_axes
        assert cotangent is not None
        if step.use.is_custom:
            return cotangent
        if (step.node, axes) not in self._sorted:
            cotangent = cotangent if self.copies == 1 else cotangent.movedim(0, -1)
            rows = replace(sorter, copies=1).widened(rows_first(cotangent, axes), len(axes))
            rows = rows if self.copies == 1 else rows.movedim(-1, 0).flatten(0, 1)
            self._sorted[step.node, axes] = rows
        return self._sorted[step.node, axes]


def _into_layers(routes: dict[str, Route]) -> list[_Layer]:
    """Joins each linear map's weight with its bias, and so with all that is tied to either."""
    by_anchor: dict[int | None, list[str]] = {}
    groups = {name: [name] for name in routes}
    for name, route in routes.items():
        for anchor in {step.anchor for step in direct_uses(route)} - {None}:
            other = groups[by_anchor.setdefault(anchor, [name])[0]]
            if other is not groups[name]:
                other += groups[name]
                groups |= dict.fromkeys(other, other)
    distinct = {id(group): group for group in groups.values()}.values()
    return [_layer({name: routes[name] for name in group}) for group in distinct]


def _layer(routes: dict[str, Route]) -> _Layer:
    nodes = {step.node for route in routes.values() for step in direct_uses(route)}
    return _Layer(routes, nodes, any(map(_runs_backward, routes.values())))


def _runs_backward(route: Route) -> bool:
    return any(isinstance(step, Through) or step.use.is_custom for step in route)


def _run_by_sample(step: Through, shared: SampleGradient, samples: slice) -> Tensor:
    """Runs the backward of the one node for each of these samples' gradients of its output."""
    cotangents, expected = shared.materialize(samples), outputs(step.node)[0]

    def backward(cotangent: Tensor) -> Tensor:
        result = run_node(step.node, cotangent.to(expected.device, expected.dtype))[step.position]
        return (result.to_dense() if result.is_sparse else result).sum_to_size(step.view.size)

    with torch.no_grad():
        if untrusted([step.node]):
            found = torch.stack([backward(cotangent) for cotangent in cotangents])
        else:
            found = vmap(backward, cotangents)
    return found.to(cotangents, memory_format=torch.contiguous_format, copy=True)
