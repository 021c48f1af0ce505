"""Follows each parameter through the graph, to the nodes where its samples can be told apart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.autograd.graph import (
    RESHAPES,
    Node,
    find_consumers,
    is_complex,
    is_custom,
    kind,
    leaf_nodes,
    output_shape,
    outputs,
)
from camber.autograd.hooks import has_node_hook, has_tensor_hook
from camber.capture import views
from camber.capture.ownership import Ownership, RowOwners, row_count
from camber.capture.rules import Use, rule_for
from camber.capture.rules.broadcast import Broadcast
from camber.per_sample.views import StridedView, stand_in
from camber.runtime.micro_batch import MicroBatch

_DEEPEST = 16
_FUSED_CELLS = ("ThnnFusedLstmCell", "ThnnFusedGruCell")  # A GPU runs these in place of cuDNN.


@dataclass(eq=False)
class Direct:
    """A use whose rows each belong to one sample.

    Attributes:
        node: Where its cotangent is read.
        anchor: A number that a linear map shares with its bias.
    """

    node: Node
    use: Use
    owners: RowOwners
    anchor: int | None


@dataclass(eq=False)
class Through:
    """A node whose output all samples share, as a position table's lookup or a normalised weight.

    That output is treated as a parameter, and its per-sample gradients are sent back through the
    node: by its rule if `use` is one, and else by its own backward.
    """

    node: Node
    position: int
    view: StridedView
    use: Use | None
    onward: "Route"
    anchor: int | None


Route = list[Direct | Through]


def direct_uses(route: Route) -> Iterator[Direct]:
    for step in route:
        yield from (step,) if isinstance(step, Direct) else direct_uses(step.onward)


class _NoRoute(Exception):
    """The parameter takes the slow path. The message says why."""


class Router:
    """Finds the routes of the parameters in one micro-batch's graph.

    Attributes:
        leaves: The node of each parameter that is in the graph.
        routes: For each of those that has fast rules all the way.
        slow: For each other one, why it has not.
    """

    def __init__(
        self, micro_batch: MicroBatch, parameters: dict[str, Tensor], samples: int | None = None
    ) -> None:
        self.graph, self.consumers = micro_batch.graph, find_consumers(micro_batch.graph)
        found = leaf_nodes(self.graph)
        self.leaves = {name: found[id(p)] for name, p in parameters.items() if id(p) in found}
        self.slow: dict[str, str] = {}
        self._may_have_hooks = micro_batch.may_have_hooks
        self._ownership = Ownership(micro_batch, self.consumers, samples or micro_batch.samples)
        self._numbers = {node: number for number, node in enumerate(self.graph)}
        routes: dict[str, Route] = {}
        with micro_batch.linearity.paused():
            # Without a trace, each round probes the uses that the one before has reached.
            while waiting := [n for n in self.leaves if n not in routes and n not in self.slow]:
                for name in waiting:
                    self._is_settled, operand = True, stand_in(parameters[name].shape)
                    try:
                        route = self._follow(self.leaves[name], 0, operand, 0)
                        routes |= {name: route} if self._is_settled else {}
                    except _NoRoute as reason:
                        self.slow[name] = str(reason)
                self._ownership.probe()
        self.routes = {name: routes[name] for name in self.leaves if name in routes}

    def _follow(self, source: Node, output: int, operand: Tensor, depth: int) -> Route:
        """The uses of one output of a node. `operand` stands for that output, as a view."""
        if source not in self.consumers:
            raise _NoRoute("it reaches the output without a rule")
        is_leaf = not self.graph[source]  # The hooks of parameters have been put aside.
        if self._may_have_hooks and not is_leaf and has_tensor_hook(GradientEdge(source, output)):
            raise _NoRoute(f"a hook may change the gradient of {kind(source)}")
        route: Route = []
        for node, position, taken in self.consumers[source]:
            if taken != output:
                continue
            if is_complex(node):
                raise _NoRoute(f"{kind(node)} is complex")
            if self._may_have_hooks and has_node_hook(node):
                raise _NoRoute(f"a hook may change the gradients of {kind(node)}")
            used = {index for _, _, index in self.consumers.get(node, ())} or {0}
            replayed = views.replay(node, operand, used)
            try:
                for index, view in replayed.items():
                    route += self._follow(node, index, view, depth)
            except _NoRoute as reason:
                if kind(node) != "Expand" or "hook" in str(reason):
                    raise
                replayed = {}  # A class token that is expanded to a batch of one sample.
            if not replayed:
                route += self._enter(node, position, operand, used, depth)
        return route

    def _enter(
        self, node: Node, position: int, operand: Tensor, used: set[int], depth: int
    ) -> Route:
        """The route on from a node that computes something from the operand."""
        rule = rule_for(node, position)
        use = rule(node, operand) if rule and used == {0} else None
        if (reached := self._gates_of_bias(node, position) or node) is not node:
            use = Broadcast("shift", reached, operand)
        anchor = self._map_before(node, position, use) if use and kind(node) == "Add" else reached
        if use is not None:
            rows = reached, use.row_axes
            if not (row_count(rows) and operand.numel()):
                return []
            if not self._ownership.ask(rows):
                self._is_settled = False
                return []
            if (owners := self._ownership.owners(rows)) is not None:
                return [Direct(reached, use, owners, self._numbers.get(anchor))]
        cause = f"{kind(node)} " + ("has no rule for it" if use is None else "mixes the samples")
        is_simple = len(outputs(node)) == 1 and not is_custom(node)
        if not is_simple or depth == _DEEPEST or self._ownership.varies_by_sample(node):
            raise _NoRoute(cause)
        try:
            onward = self._follow(node, 0, stand_in(output_shape(node)), depth + 1)
        except _NoRoute as reason:
            raise (reason if "hook" in str(reason) else _NoRoute(cause)) from None
        factored = use if use is not None and use.keeps_factors and reached is node else None
        view = StridedView.of(operand)
        return [Through(node, position, view, factored, onward, self._numbers.get(anchor))]

    def _gates_of_bias(self, node: Node, position: int) -> Node | None:
        """The product that a fused recurrent cell adds this bias to. They share a cotangent."""
        if kind(node) not in _FUSED_CELLS or position < 3:
            return None
        gates = self.graph[node][position - 3][0]
        return gates if kind(gates) == "Mm" and len(self.consumers[gates]) == 1 else None

    def _map_before(self, node: Node, position: int, bias: Use) -> Node | None:
        """The matrix product that this addition is the bias of."""
        source, shape = self.graph[node][-1 - position][0], output_shape(node)
        while source is not None and len(self.consumers[source]) == 1:
            if kind(source) not in RESHAPES:
                is_last_axis = len(shape) - 1 not in bias.row_axes
                is_same_size = math.prod(output_shape(source)) == math.prod(shape)
                return source if kind(source) == "Mm" and is_last_axis and is_same_size else None
            source = self.graph[source][0][0]
        return None
