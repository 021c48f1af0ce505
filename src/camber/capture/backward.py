"""A backward pass that shows the cotangents at some nodes, and computes no weight's gradient."""

from collections.abc import Callable, Collection
from contextlib import ExitStack

from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.autograd.graph import Consumers, Node, downstream
from camber.autograd.hooks import OwnHook
from camber.autograd.vjp import vjp

Visit = Callable[[Node, Tensor | None], None]


def visit_cotangents(
    output: Tensor,
    cotangent: Tensor,
    nodes: Collection[Node],
    consumers: Consumers,
    visit: Visit,
    *,
    create_graph: bool = False,
) -> None:
    """Calls `visit` with each node and the cotangent of its first output, after any hooks there.

    A node that the pass runs through is visited on the way, so its cotangent need not be held. The
    nodes at which the pass ends are visited after it. `visit` must start no backward pass.
    """

    def on_the_way(node: Node, cotangents: tuple[Tensor | None, ...]) -> None:
        visit(node, cotangents[0])

    passed = downstream(consumers, nodes)
    ends = [node for node in nodes if node not in passed]
    with ExitStack() as stack:
        for node in nodes:
            if node in passed:
                stack.callback(node.register_prehook(OwnHook(on_the_way, node)).remove)
        edges = [GradientEdge(node, 0) for node in ends]
        found = vjp([output], edges, [cotangent], create_graph=create_graph)
    while ends:
        visit(ends.pop(), found.pop())
