"""Divides the graph behind a loss at the outputs of extended modules.

Before this cut, gradients are split by sample. What comes after it only supplies the cotangents.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.autograd.graph import Graph, Node, kind, output_shape, reachable
from camber.autograd.hooks import before_hooks
from camber.base.errors import CamberError
from camber.compat.backpack.recording import COMPUTED

Edge = tuple[Node, int]


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


@dataclass
class Cut:
    """The module outputs that the backward pass from a root reaches first.

    Attributes:
        edges: Those outputs.
        penalties: The terms of the root that depend on parameters alone.
    """

    root: Tensor
    edges: list[Edge]
    penalties: list[Edge]

    def cotangents(self, edges: list[Edge], *, create_graph: bool = False) -> list[Tensor | None]:
        """The root's derivatives there, along the paths that cross the cut nowhere else."""
        with ExitStack() as stack:
            for node, index in self.edges:
                stack.callback(node.register_prehook(partial(_blocked, index)).remove)
            inputs = [GradientEdge(*edge) for edge in edges]
            return before_hooks(self.root, inputs, create_graph=create_graph)


def _blocked(index: int, cotangents: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        torch.zeros_like(c) if i == index and c is not None else c for i, c in enumerate(cotangents)
    )


def find_cut(
    root: Tensor, graph: Graph, candidates: Collection[Edge], leaves: Collection[Node], fault: str
) -> Cut:
    """Cuts at some of the `candidates`. Raises `fault` if `leaves` bypass them but in a penalty."""
    users: dict[Node, list[Node]] = defaultdict(list)
    met: dict[Edge, list[Node]] = defaultdict(list)
    pending: list[Node] = [root.grad_fn]
    while pending:
        node = pending.pop()
        for edge in graph[node]:
            if edge in candidates:
                met[edge].append(node)
            elif edge[0] is not None:
                pending += [] if edge[0] in users else [edge[0]]
                users[edge[0]].append(node)

    def downstream(nodes: Iterable[Node]) -> set[Node]:
        return reachable(nodes, lambda node: users.get(node, ()))

    of_cut = downstream(node for nodes in met.values() for node in nodes)
    aside = downstream(leaf for leaf in leaves if leaf in users) - of_cut
    joins = [
        (node, edge)
        for node in graph
        if node in of_cut
        for edge in graph[node]
        if edge[0] in aside and edge not in met
    ]
    if not met or any(COMPUTED in node.metadata for node in aside):
        raise CamberError(fault)
    if not all(_adds_scalars(node) for node, _ in joins):
        raise CamberError(fault)
    return Cut(root, list(met), list(dict.fromkeys(edge for _, edge in joins)))


def _adds_scalars(node: Node) -> bool:
    entries = torch.Size(output_shape(node)).numel()
    if kind(node) == "Stack":
        return entries == len(node.next_functions)
    return kind(node) in ("Add", "Sub") and entries == 1
