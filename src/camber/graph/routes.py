"""Follows each parameter through the graph to the nodes where its samples can be told apart."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from camber.graph import views
from camber.graph.bypassed_hooks import altered_by_node_hooks, altered_by_tensor_hooks
from camber.graph.known_routes import KnownRoute, Structures
from camber.graph.ownership import Ownership, Rows, find_owners, row_count
from camber.graph.place import Place, stand_in
from camber.graph.routing import routed_inputs
from camber.graph.rules import RULES, Use
from camber.graph.rules.broadcast import Broadcast
from camber.objective.batched import Hooks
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
_RowsKey = tuple[int, tuple[int, ...], tuple[int, ...]]


def direct_uses(route: Route) -> Iterator[Direct]:
    for step in route:
        yield from (step,) if isinstance(step, Direct) else direct_uses(step.onward)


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
        names = {id(parameter): name for name, parameter in parameters.items()}
        ends = (node for node, inputs in self.graph.items() if not inputs)
        named = ((names.get(id(getattr(node, "variable", None))), node) for node in ends)
        self.leaves = {name: node for name, node in named if name is not None}
        self.routes: dict[str, Route] = {}
        self.general: dict[str, str] = {}
        self._owners: dict[Rows, Ownership | None] = {}
        self._numbers = {node: number for number, node in enumerate(self.graph)}
        self._structures = Structures(list(self.graph))
        self._met_by: dict[str, Iterable[int]] = {}
        self._known, self._known_routes = self._findings()
        waiting = [name for name in self.leaves if not self._recall(name, parameters[name])]
        while waiting:  # each round probes the uses that the last one reached
            self._questions: dict[Rows, None] = {}
            vars(self).pop("_activations", None)
            waiting = [name for name in waiting if not self._settle(name, parameters[name])]
            self._probe(list(self._questions))
        # The order decides that of sums, which must not depend on what was known.
        self.routes = {name: self.routes[name] for name in self.leaves if name in self.routes}
        if piece.hooks is not Hooks.NONE:
            self._drop_hooked_routes([parameters[name] for name in self.leaves])

    @cached_property
    def consumers(self) -> dict[Node, list[tuple[Node, int, int]]]:
        """For each node who takes its outputs: the node, its operand's position, and the output."""
        found = defaultdict(list)
        for node, inputs in self.graph.items():
            for position, (source, output) in enumerate(inputs):
                if source is not None:
                    found[source].append((node, position, output))
        return found

    def _findings(self) -> tuple[dict[_RowsKey, Ownership | None], dict[Any, KnownRoute]]:
        """The owners and the routes that earlier graphs of this wiring had."""
        piece = self.piece
        wiring = signature(self.graph, _SETTINGS), piece.samples, bool(piece.coupling), piece.hooks
        owners = remember(piece.facts, ("owners", wiring, piece.loss.output.shape), dict)
        # Routes take more memory, so those of the last shape alone are kept.
        routes = remember(piece.facts, ("routes", wiring), dict)
        latest = piece.loss.output.shape, tuple(RULES.values())
        if latest not in routes:
            routes.clear()
        return owners, routes.setdefault(latest, {})

    def _start(self, name: str, parameter: Tensor) -> tuple[int, tuple[int, ...]]:
        return self._numbers[self.leaves[name]], parameter.shape

    def _recall(self, name: str, parameter: Tensor) -> bool:
        known = self._known_routes.get(self._start(name, parameter))
        if known is None or not known.holds(self._structures):
            return False
        route = self.routes[name] = []
        self._met_by[name] = known.met
        for number, use, ownership in known.steps:
            node = self._structures.nodes[number]
            self._owners[node, use.row_axes] = ownership
            route.append(Direct(node, use.at(node), ownership))
        return True

    def _settle(self, name: str, parameter: Tensor) -> bool:
        self._open, self._met = False, set[Node]()
        try:
            route = self._follow(self.leaves[name], 0, stand_in(tuple(parameter.shape)), 0)
        except NoRoute as reason:
            self.general[name] = str(reason)
            return True
        if not self._open:
            self.routes[name] = route
            self._met_by[name] = sorted(self._numbers[node] for node in self._met)
            self._memorise(name, parameter)
        return not self._open

    def _memorise(self, name: str, parameter: Tensor) -> None:
        steps = []
        for step in self.routes[name]:
            if not (isinstance(step, Direct) and step.use.is_structural):
                return
            rows = step.node, step.use.row_axes
            if self.piece.samples > 1 and self._key(rows) not in self._known:
                return  # the data decides who owns its rows
            steps.append((self._numbers[step.node], step.use.at(None), step.ownership))
        met = {number: self._structures[number] for number in self._met_by[name]}
        self._known_routes[self._start(name, parameter)] = KnownRoute(met, steps)

    def _drop_hooked_routes(self, leaves: list[Tensor]) -> None:
        """The wiring does not show hooks, so each graph is searched anew."""
        numbered = self._structures.nodes
        met = {name: [numbered[number] for number in self._met_by[name]] for name in self.routes}
        passed = {
            name: set(met[name]) - {step.node for step in direct_uses(route)}
            for name, route in self.routes.items()
        }
        by_node = altered_by_node_hooks(set().union(*met.values()), self.piece.loss.output, leaves)
        by_tensor = altered_by_tensor_hooks(set().union(*passed.values()))
        for name, nodes in met.items():
            altered = by_node | (by_tensor & passed[name])
            if (node := next((node for node in nodes if node in altered), None)) is not None:
                del self.routes[name]
                self.general[name] = f"a hook changes the gradients of {kind(node)}"

    def _follow(self, source: Node, output: int, operand: Tensor, depth: int) -> Route:
        if source not in self.consumers:
            raise NoRoute("it reaches the output without a rule")
        route: Route = []
        for node, position, taken in self.consumers[source]:
            if taken != output:
                continue
            self._met.add(node)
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
            self._met.add(reached)
            rows, use.anchor = (reached, use.row_axes), self._numbers[reached]
            if not (row_count(rows) and operand.numel()):
                return []
            if not self._look_up(rows):
                self._questions[rows], self._open = None, True
                return []
            if (ownership := self._owners[rows]) is not None:
                if isinstance(use, Broadcast) and kind(node) == "Add":
                    use.anchor = self._numbers.get(self._map_before(node, position, use))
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
            self._met.add(source)
            if kind(source) not in RESHAPES:
                on_last_axis = len(bias.shape) - 1 not in bias.row_axes
                same_size = math.prod(output_shape(source)) == math.prod(bias.shape)
                return source if kind(source) == "Mm" and on_last_axis and same_size else None
            source = self.graph[source][0][0]
        return None

    def _key(self, rows: Rows) -> _RowsKey:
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
