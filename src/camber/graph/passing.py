"""Reads cotangents while a backward pass goes by: after any hooks, and without keeping them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from camber.graph.maxima import Consumers
from camber.objective.batched import Hooks
from camber.objective.nodes import Node, reachable
from camber.objective.overwriting import refuse_writes, versions


def on_the_way(consumers: Consumers, ends: Iterable[Node]) -> set[Node]:
    """The nodes that a backward pass runs to find the cotangents at its `ends`."""

    def takers(node: Node) -> Iterator[Node]:
        return (taker for taker, _, _ in consumers.get(node, ()))

    return reachable((taker for end in ends for taker in takers(end)), takers)


@contextmanager
def visiting(
    nodes: Collection[Node], visit: Callable[[Node, Tensor | None], None]
) -> Iterator[None]:
    """A pass calls `visit` with each node that it runs, and the cotangent of its first output."""

    def hook(node: Node, cotangents: tuple[Tensor | None, ...]) -> None:
        visit(node, cotangents[0])

    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.register_prehook(partial(hook, node)).remove)
        yield


@contextmanager
def after_hooks(nodes: Collection[Node], hooks: Hooks) -> Iterator[dict[Node, Tensor | None]]:
    """Fills with the cotangents that these nodes run on.

    What a pass returns for a node that it runs lacks what the hooks of its output have done.
    """
    seen: dict[Node, Tensor | None] = {}
    before: list[int] = []

    def see(node: Node, cotangent: Tensor | None) -> None:
        seen[node] = cotangent
        before.extend(versions([cotangent]))

    with visiting(() if hooks is Hooks.NONE else nodes, see):
        yield seen
    refuse_writes(list(seen.values()), before)
