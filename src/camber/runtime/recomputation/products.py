"""Second derivatives block by block, so that only one block's gradient has a graph at a time.

Write block k as y = f(x, θ), and let u be the cotangent of y. Its vjp is g(u, x, θ). A sweep from
the first block to the last differentiates ⟨g, (ẋ, v)⟩, where ẋ is the tangent that the earlier
blocks gave. The derivative in u is the tangent ẏ. Those in x and θ are the block's own curvature,
and one ordinary backward pass takes them all back to the parameters.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from camber.autograd.graph import (
    Graph,
    Node,
    creation_order,
    is_custom,
    next_creation_order,
    outputs,
    reachable,
    step_back,
    walk,
    zeros_for,
)
from camber.autograd.hooks import copies
from camber.autograd.modules import gradient_hooks
from camber.autograd.second_order import GradientGraph, SecondDerivative, Tensors, aligned
from camber.autograd.tensors import noise_like
from camber.autograd.trusted import untrusted
from camber.autograd.vjp import vjp

Edge = tuple[Node, int]
AtEdges = dict[Edge, Tensor]


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _add(totals: AtEdges, terms: Iterable[tuple[Edge, Tensor]]) -> AtEdges:
    for edge, term in terms:
        totals[edge] = totals[edge] + term if edge in totals else term
    return totals


def _backpropagate(cotangents: AtEdges, is_inside: Callable[[Node], bool]) -> AtEdges:
    """Sends cotangents through some nodes, and returns those that leave them. It runs no hooks.

    PyTorch's engine cannot be stopped there: where one input of a block comes from another, it
    would go on, and give total derivatives in place of partial ones.
    """

    def sources(node: Node) -> list[Node]:
        return [x for x, _ in node.next_functions if x is not None and is_inside(x)]

    nodes = reachable((node for node, _ in cotangents if is_inside(node)), sources)
    waiting = Counter(source for node in nodes for source in sources(node))
    ready = sorted((-creation_order(node), id(node), node) for node in nodes if not waiting[node])
    while ready:
        node = heappop(ready)[2]
        given = [cotangents.pop((node, index), None) for index in range(len(outputs(node)))]
        if any(cotangent is not None for cotangent in given):
            _add(cotangents, step_back(node, copies(given) if is_custom(node) else given))
        for source in sources(node):
            waiting[source] -= 1
            if not waiting[source]:
                heappush(ready, (-creation_order(source), id(source), source))
    return cotangents


def _into_blocks(graph: Graph, cuts: Sequence[int]) -> list[set[Node]]:
    """The nodes but the leaves, such that none takes the output of a later block."""
    numbers = {node: bisect_right(cuts, creation_order(node)) for node in graph if graph[node]}
    is_settled = False
    while not is_settled:  # The node of a view is made anew after its base has been written to.
        is_settled = True
        for node, number in numbers.items():
            if (latest := max(numbers.get(source, 0) for source, _ in graph[node])) > number:
                numbers[node], is_settled = latest, False
    blocks = [set[Node]() for _ in range(len(cuts) + 1)]
    for node, number in numbers.items():
        blocks[number].add(node)
    return list(filter(None, blocks))


class BlockwiseGradientGraph:
    """Stands in for a `GradientGraph` on a graph without hooks.

    Args:
        cuts: See `Footprint`.
        is_linear: Whether `derivative` is taken in the cotangent alone, whose value does not
            matter then.
    """

    def __init__(
        self,
        root: Tensor,
        cotangent: Tensor,
        parameters: Tensors,
        cuts: Sequence[int],
        *,
        is_linear: bool,
    ) -> None:
        self._root, self._cotangent, self._parameters = _edge(root), cotangent, parameters
        self._is_linear, graph = is_linear, walk(root)
        self._blocks = _into_blocks(graph, cuts)
        # The last block that takes each edge from outside itself.
        self._last_use = {
            edge: number
            for number, block in enumerate(self._blocks)
            for node in block
            for edge in graph[node]
            if edge[0] is not None and edge[0] not in block
        } | {self._root: len(self._blocks)}
        self._cotangents: AtEdges = {}
        pending = {self._root: cotangent.detach().to(root.dtype)}
        with torch.no_grad():
            for block in () if is_linear else reversed(self._blocks):
                self._cotangents |= {edge: x for edge, x in pending.items() if edge[0] in block}
                pending = _backpropagate(pending, block.__contains__)
                pending = {edge: x for edge, x in pending.items() if graph[edge[0]]}

    def derivative(self, vector: Tensors, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        named = ((self._parameters[name], part) for name, part in vector.items())
        tangents, curvature = {_edge(p): aligned(part.to(p)) for p, part in named}, AtEdges()
        # A sharded parameter has a hook that takes its gradients away as they come.
        wanted = {_edge(x): gradient_hooks(x) for x in inputs if x.requires_grad}
        for number, block in enumerate(self._blocks):
            self._cross(block, tangents, curvature)
            tangents = {e: x for e, x in tangents.items() if self._last_use.get(e, 0) > number}
            for edge in [edge for edge in curvature if not edge[0].next_functions]:
                if edge not in wanted:
                    del curvature[edge]
                elif wanted[edge]:
                    wanted[edge][0](curvature.pop(edge))
        tangent = tangents.get(self._root)
        roots: list[Any] = [None if tangent is None else self._cotangent]
        roots += [GradientEdge(*edge) for edge in curvature]
        return vjp(roots, inputs, [tangent, *curvature.values()])

    def _output_cotangents(self, block: set[Node]) -> AtEdges:
        if not self._is_linear:
            return {edge: x.detach() for edge, x in self._cotangents.items() if edge[0] in block}
        edges = (edge for edge in self._last_use if edge[0] in block)
        zeros = {edge: zeros_for(outputs(edge[0])[edge[1]]) for edge in edges}
        # An unknown backward may be singular at zero.
        return {e: noise_like(x) for e, x in zeros.items()} if untrusted(block) else zeros

    def _cross(self, block: set[Node], tangents: AtEdges, curvature: AtEdges) -> None:
        """Adds the tangents of the block's outputs, and its curvature at its inputs."""
        first = next_creation_order()
        leaves = {edge: x.requires_grad_() for edge, x in self._output_cotangents(block).items()}
        with torch.enable_grad():
            found = _backpropagate(dict(leaves), block.__contains__)
        pairs = [(g, tangents[e]) for e, g in found.items() if e in tangents and g.requires_grad]
        if self._is_linear:
            results = vjp([g for g, _ in pairs], list(leaves.values()), [x for _, x in pairs])
        else:

            def is_inside(node: Node) -> bool:
                return node in block or bool(node.next_functions and creation_order(node) >= first)

            # In PyTorch 2.11, a custom function's node dies with its tensor unless an edge owns it.
            owners = [(get_gradient_edge(gradient), tangent) for gradient, tangent in pairs]
            seeds = _add({}, (((edge.node, edge.output_nr), x) for edge, x in owners))
            del found, pairs
            with torch.no_grad():
                left = _backpropagate(seeds, is_inside)
                results = [left.pop(_edge(leaf), None) for leaf in leaves.values()]
                _add(curvature, left.items())
        tangents |= {edge: x for edge, x in zip(leaves, results, strict=True) if x is not None}


def gradient_graph(
    root: Tensor, cotangent: Tensor, parameters: Tensors, cuts: Sequence[int], *, is_linear: bool
) -> SecondDerivative:
    """The graph of a vjp: whole, or in blocks if there are `cuts`."""
    by_blocks = partial(BlockwiseGradientGraph, cuts=cuts, is_linear=is_linear)
    return (by_blocks if cuts and root.grad_fn else GradientGraph)(root, cotangent, parameters)
