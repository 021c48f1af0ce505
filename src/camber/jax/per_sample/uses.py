"""Finds every use of every parameter in a graph, through its loops and checkpoints.

A parameter is factored only if each path from it to the targets passes through views and then an
operation with a rule. Any other parameter's per-sample gradient is formed by JAX itself.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from camber.jax.per_sample.rules import Use, use_at
from camber.jax.per_sample.views import COPIES, Site, View
from camber.jax.tracing.graph import CHECKPOINTS, OUTPUT, Graph, Op, bodies, flatten

_RESHAPES = (*COPIES, "broadcast_in_dim", "reshape", "squeeze", "transpose")
_ELEMENTWISE = {"mul": "scale", "div": "scale", "add": "shift", "sub": "shift"}


@dataclass
class Scope:
    """A graph, with the uses in it and the scopes of its loops and checkpoints."""

    graph: Graph
    direct: dict[Op, Use] = field(default_factory=dict)
    nested: dict[Op, "Scope"] = field(default_factory=dict)

    def uses(self) -> list[Use]:
        return [*self.direct.values(), *(u for scope in self.nested.values() for u in scope.uses())]

    def without(self, leaves: Collection[int]) -> "Scope":
        direct = {op: use for op, use in self.direct.items() if use.site.name not in leaves}
        nested = {op: scope.without(leaves) for op, scope in self.nested.items()}
        return Scope(self.graph, direct, {op: s for op, s in nested.items() if s.uses()})


class Uses:
    """How the `targets` of a graph depend on its first `count` inputs.

    Args:
        formed: Parameters that are not to be factored, whatever their uses.

    Attributes:
        scope: The uses of the factored parameters.
        sites: The same uses, by site.
        formed: The other parameters that the targets depend on.
        labels: For each parameter, the rules of its uses.
        obstacles: For each parameter that has a use without a rule, what that is.
    """

    def __init__(
        self, graph: Graph, count: int, targets: Sequence[int], formed: Collection[int] = ()
    ) -> None:
        self.labels: dict[int, list[str]] = defaultdict(list)
        self.obstacles: dict[int, str] = {}
        self._elementwise: set[int] = set()
        self._anchors: dict[Use, Use] = {}
        inputs = enumerate(graph.inputs[:count])
        views = {i: View.whole(k, graph.types[i].shape) for k, i in inputs if graph.types[i].size}
        scope = self._search(graph, views, targets)
        by_leaf: dict[int, set[Site]] = defaultdict(set)
        for use in scope.uses():
            by_leaf[use.site.name].add(use.site)
        for leaf, sites in by_leaf.items():
            is_mixed = leaf in self._elementwise and any(site.role != "bias" for site in sites)
            if is_mixed or not _are_compatible(sites):
                self.obstacles.setdefault(leaf, "its uses read it in ways that share no structure")
        self.formed = sorted({*self.obstacles, *self._elementwise, *(by_leaf.keys() & formed)})
        self.scope = scope.without(self.formed)
        self.sites = self._by_site(self.scope.uses())

    def _search(self, graph: Graph, views: dict[int, View], targets: Sequence[int]) -> Scope:
        scope, live = Scope(graph), graph.feeding(targets)
        ops = [op for op in graph.ops if op.carries(live)]
        readers = Counter([*targets, *(i for op in ops for i in op.inputs)])
        producers = {i: op for op in ops for i in op.outputs}
        for op in ops:
            own = {k: views[i] for k, i in enumerate(op.inputs) if i in views}
            if not own:
                continue
            is_output = op.name == "name" and op.params["name"] == OUTPUT
            if 0 in own and not is_output and (results := own[0].after(op, graph.types)):
                views.update(zip(op.outputs, results, strict=True))
            elif op.name in CHECKPOINTS or (op.name == "scan" and "num_carry" in op.params):
                scope.nested[op] = self._enter(op, own, live)
            elif len(own) == 1 and (use := use_at(op, *next(iter(own.items())), graph.types)):
                if use.site.role == "bias":
                    source = producers.get(op.inputs[use.operand])
                    if (anchor := _anchor(op, use, scope, producers, readers)) is not None:
                        self._anchors[use] = anchor
                    elif len(use.features) > 1 or (source and source.name == "mul"):
                        # A table of positions and a norm's shift get their exact blocks.
                        self._elementwise.add(use.site.name)
                scope.direct[op] = use
                self.labels[use.site.name].append(use.label)
            else:
                for view in own.values():
                    self._without_rule(op, view)
        for view in (views[i] for i in targets if i in views):
            self.obstacles.setdefault(view.leaf, "it is passed on as it is")
        return scope

    def _without_rule(self, op: Op, view: View) -> None:
        is_vector = sum(size > 1 and stride > 0 for size, stride in view.axes) <= 1
        if op.name in _ELEMENTWISE and is_vector:  # Its gradient is no larger than its factors.
            self._elementwise.add(view.leaf)
            self.labels[view.leaf].append(_ELEMENTWISE[op.name])
        else:
            name = "the output" if op.name == "name" else f"`{op.name.removeprefix('camber ')}`"
            self.obstacles.setdefault(view.leaf, f"no rule for its use in {name}")

    def _enter(self, op: Op, own: dict[int, View], live: set[int]) -> Scope:
        body, carried = flatten(next(bodies(op.params))), op.params.get("num_carry", 0)
        if op.name == "scan":
            first, length = op.params["num_consts"], op.params["length"]
            for k in list(own):
                if first <= k < first + carried or not length:
                    self.obstacles.setdefault(own.pop(k).leaf, "a `scan` carries it")
                else:
                    own[k] = own[k].in_loop(length, is_stacked=k >= first)
        pairs = enumerate(zip(body.outputs, op.outputs, strict=True))
        targets = [inner for k, (inner, outer) in pairs if k < carried or outer in live]
        return self._search(body, {body.inputs[k]: view for k, view in own.items()}, targets)

    def _by_site(self, uses: list[Use]) -> dict[Site, list[Use]]:
        """A bias shares its weight's cotangents if their uses pair up one to one."""
        sites: dict[Site, list[Use]] = defaultdict(list)
        for use in uses:
            sites[use.site].append(use)
        maps = {frozenset(own): site for site, own in sites.items() if site.role == "map"}

        def with_weight(site: Site) -> Site:
            weight = maps.get(frozenset(map(self._anchors.get, sites[site])))  # type: ignore[arg-type]
            fits = weight and weight.shape[0] * weight.shape[1] == site.run.length
            return site._replace(weight=weight) if fits and not site.arrangement() else site

        return {with_weight(site): own for site, own in sites.items()}


def _anchor(
    op: Op, bias: Use, scope: Scope, producers: dict[int, Op], readers: Counter[int]
) -> Use | None:
    """The linear map whose result goes to this shift alone, which adds an entry to each output."""
    value, path, types = op.inputs[bias.operand], list[Op](), scope.graph.types
    while readers[value] == 1 and (source := producers.get(value)):
        if types[value].size != bias.result.size:
            return None
        if source in scope.direct and (use := scope.direct[source]).site.role == "map":
            numbers = _output_numbers(use)
            for step in reversed(path):
                numbers = numbers.transpose(step.params.get("permutation", range(numbers.ndim)))
                numbers = numbers.reshape(types[step.outputs[0]].shape)
            is_alike = [bool(s) for _, s in use.loops] == [bool(s) for _, s in bias.loops]
            return use if is_alike and np.array_equal(numbers, _output_numbers(bias)) else None
        if source.name not in _RESHAPES or len(source.inputs) != 1:
            return None
        if source.name == "reshape" and source.params["dimensions"] is not None:
            return None
        value, path = source.inputs[0], [*path, source]
    return None


def _output_numbers(use: Use) -> np.ndarray:
    """For each entry of the use's result, which of the G · O outputs it is."""
    shape, numbers = use.result.shape, np.zeros((), np.int32)
    for axis in use.features:
        along = [-1 if a == axis else 1 for a in range(len(shape))]
        numbers = numbers * shape[axis] + np.arange(shape[axis], dtype=np.int32).reshape(along)
    return np.broadcast_to(numbers, shape)


def _are_compatible(sites: Collection[Site]) -> bool:
    """Whether any two sites of a parameter are disjoint, or the same matrix up to a transpose."""
    for one, other in pairwise(sorted(sites, key=lambda site: site.offset)):
        groups, outputs, inputs = one.view
        is_alike = other.view == one.view or (not groups and other.view == ((), inputs, outputs))
        is_tied = one.run == other.run and is_alike and "bias" not in (one.role, other.role)
        if not (one.run.stop <= other.run.start or is_tied):
            return False
    return True
