"""Follows each parameter through the graph to the nodes where its samples can be told apart."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from camber.graph import views
from camber.graph.ownership import Ownership, Rows, find_owners, row_count
from camber.graph.place import Place, stand_in
from camber.graph.routing import routed_inputs
from camber.graph.rules import RULES, Use
from camber.graph.rules.broadcast import Broadcast
from camber.objective.evaluation import Piece
from camber.objective.experiments import remember
from camber.objective.nodes import (
    RESHAPES,
    Node,
    behind,
    is_complex,
    is_custom,
    kind,
    output_shape,
    reachable,
    signature,
)

_DEEPEST = 16
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Where")
_FUSED_CELLS = ("ThnnFusedLstmCell", "ThnnFusedGruCell")  # what a GPU runs in place of cuDNN
_SETTINGS = (
    "dim", "dim0", "dim1", "dims", "index", "start", "end", "shifts", "split_sizes", "training",
)  # fmt: skip


@dataclass
class Direct:
    """A use whose rows each belong to one sample."""

    node: Node
    use: Use
    ownership: Ownership


@dataclass
class Through:
    """A node whose output all samples share, as a position table's lookup or a normalised weight.

    That output is treated as a parameter, and its per-sample gradients are pulled back.
    """

    node: Node
    position: int
    place: Place
    use: Use | None
    onward: "Route"


Route = list[Direct | Through]


class NoRoute(Exception):
    """The parameter takes the general path. The message says why."""


class Router:
    """Finds the routes of the parameters in one piece's graph.

    Attributes:
        routes: For each parameter in the graph that has fast rules all the way.
        general: For each other parameter in the graph, why it has not.
    """

    def __init__(self, piece: Piece, parameters: dict[str, Tensor]) -> None:
        self.piece, self.graph = piece, piece.graph
        self.consumers: dict[Node, list[tuple[Node, int, int]]] = defaultdict(list)
        names, self.leaves = {id(p): name for name, p in parameters.items()}, {}
        for node, inputs in self.graph.items():
            for position, (source, output) in enumerate(inputs):
                if source is not None:
                    self.consumers[source].append((node, position, output))
            if not inputs and id(getattr(node, "variable", None)) in names:
                self.leaves[names[id(node.variable)]] = node
        self.routes: dict[str, Route] = {}
        self.general: dict[str, str] = {}
        self._owners: dict[Rows, Ownership | None] = {}
        self._numbers = {node: number for number, node in enumerate(self.graph)}
        self._known = self._known_owners()
        waiting = list(self.leaves)
        while waiting:  # each round probes the uses that the last one reached
            self._questions: dict[Rows, None] = {}
            vars(self).pop("_activations", None)
            waiting = [name for name in waiting if not self._settle(name, parameters[name])]
            self._probe(list(self._questions))

    def _known_owners(self) -> dict[tuple[int, tuple[int, ...], tuple[int, ...]], Ownership | None]:
        piece = self.piece
        key = ("owners", signature(self.graph, _SETTINGS), piece.samples, bool(piece.coupling))
        return remember(piece.facts, (*key, piece.loss.output.shape), dict)

    def _settle(self, name: str, parameter: Tensor) -> bool:
        self._open = False
        try:
            route = self._follow(self.leaves[name], 0, stand_in(tuple(parameter.shape)), 0)
        except NoRoute as reason:
            self.general[name] = str(reason)
            return True
        if not self._open:
            self.routes[name] = route
        return not self._open

    def _follow(self, source: Node, output: int, operand: Tensor, depth: int) -> Route:
        if source not in self.consumers:
            raise NoRoute("it reaches the output without a rule")
        route: Route = []
        for node, position, taken in self.consumers[source]:
            if taken != output:
                continue
            if is_complex(node):
                raise NoRoute(f"{kind(node)} is complex")
            outputs = {index for _, _, index in self.consumers.get(node, ())} or {0}
            replayed = views.replay(node, operand, outputs)
            for index, view in replayed.items():
                route += self._follow(node, index, view, depth)
            if not replayed:
                route += self._enter(node, position, operand, outputs, depth)
        return route

    def _enter(
        self, node: Node, position: int, operand: Tensor, outputs: set[int], depth: int
    ) -> Route:
        rule = RULES.get((kind(node), position))
        use = rule(node, operand) if rule and outputs == {0} else None
        reached = self._gates_of_bias(node, position) or node
        if reached is not node:
            use = Broadcast("shift", reached, operand)
        if use is not None:
            rows = (reached, use.row_axes)
            if not (row_count(rows) and operand.numel()):
                return []
            if not self._look_up(rows):
                self._questions[rows], self._open = None, True
                return []
            if (ownership := self._owners[rows]) is not None:
                if isinstance(use, Broadcast) and kind(node) == "Add":
                    use.anchor = self._map_before(node, position, use)
                return [Direct(reached, use, ownership)]
        cause = f"{kind(node)} " + ("has no rule for it" if use is None else "mixes the samples")
        single = len(node._input_metadata) == 1 and not is_custom(node)
        if not single or depth == _DEEPEST or node in self._activations:
            raise NoRoute(cause)
        try:
            onward = self._follow(node, 0, stand_in(output_shape(node)), depth + 1)
        except NoRoute:
            raise NoRoute(cause) from None
        shared = use if use is not None and not use.groups_itself else None
        return [Through(node, position, Place.of(operand), shared, onward)]

    def _gates_of_bias(self, node: Node, position: int) -> Node | None:
        """The product that a fused recurrent cell adds this bias to. They share a cotangent."""
        if kind(node) not in _FUSED_CELLS or position < 3:
            return None
        gates = self.graph[node][position - 3][0]
        return gates if kind(gates) == "Mm" and len(self.consumers[gates]) == 1 else None

    def _map_before(self, node: Node, position: int, bias: Broadcast) -> Node | None:
        """The matrix product that this addition is the bias of."""
        source = self.graph[node][1 - position][0]
        while source is not None and len(self.consumers[source]) == 1:
            if kind(source) not in RESHAPES:
                on_last_axis = len(bias.shape) - 1 not in bias.row_axes
                same_size = math.prod(output_shape(source)) == math.prod(bias.shape)
                return source if kind(source) == "Mm" and on_last_axis and same_size else None
            source = self.graph[source][0][0]
        return None

    def _key(self, rows: Rows) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        return self._numbers[rows[0]], rows[1], output_shape(rows[0])

    def _look_up(self, rows: Rows) -> bool:
        """Whether the ownership of these rows is known without an experiment."""
        if rows not in self._owners:
            count = row_count(rows)
            if self.piece.samples == 1:
                self._owners[rows] = Ownership(1, count)
            elif count == 1 and kind(rows[0]) in _ELEMENTWISE:  # nothing is broadcast
                self._owners[rows] = None
            elif self._key(rows) in self._known:
                self._owners[rows] = self._known[self._key(rows)]
        return rows in self._owners

    def _probe(self, questions: list[Rows]) -> None:
        for rows, found in zip(
            questions, find_owners(self.piece, questions) if questions else (), strict=True
        ):
            self._owners[rows] = found
            # That rows are mixed is always safe to assume: it leads to a slower, exact way.
            regular = found is not None and found.index is None and found.certain
            if found is None or (regular and rows[0] not in self._before_routing):
                self._known[self._key(rows)] = found

    @cached_property
    def _activations(self) -> set[Node]:
        """The nodes whose output is known to differ from sample to sample."""
        separate = (node for (node, _), found in self._owners.items() if found and found.certain)
        return reachable(separate, lambda node: (use[0] for use in self.consumers.get(node, ())))

    @cached_property
    def _before_routing(self) -> set[Node]:
        """The nodes whose rows may reach the output in an order that the data decides."""
        routed = (
            s for node in self.graph for s in routed_inputs(self.graph, node, self.piece.samples)
        )
        return behind(self.graph, routed)
