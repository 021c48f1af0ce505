"""Turns cotangents of the output into per-sample gradients."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.graph.forms import EVERY, Explicit, Form
from camber.graph.maxima import POOLS, Maxima, Pooling, pooling_at
from camber.graph.ownership import Ownership, Rows, row_count, rows_first
from camber.graph.passing import after_hooks, on_the_way, visiting
from camber.graph.place import Place, stand_in
from camber.graph.rank_one import SampleRows
from camber.graph.routes import Direct, Route, Router, Through, direct_uses
from camber.graph.rules import Use
from camber.graph.sample_gradient import SampleGradient
from camber.graph.through import pull_through
from camber.objective.batched import Hooks, pull_back_each, pull_back_many
from camber.objective.cutting import CACHE_BYTES
from camber.objective.evaluation import Piece
from camber.objective.losses.base import Column
from camber.objective.nodes import Node, kind, output_shape, runs_python

_SMALL = 2**26  # bytes that are not worth saving
_MOST_COLUMNS = 32
_WORTH_A_VISIT = 2**22  # bytes of graph


@dataclass
class _Allowance:
    """The entries that rules may keep from one cotangent to the next."""

    entries: int = 0


@dataclass
class _Grouping:
    """See `Grouping`. Without an ownership, every sample gets all rows."""

    ownership: Ownership | None
    samples: int
    like: Tensor
    allowance: _Allowance

    def __post_init__(self) -> None:
        valid = None if self.ownership is None else self.ownership.valid
        self.valid = None if valid is None else valid.to(self.like.device)

    def cast(self, tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return tensor.to(self.like if tensor.is_floating_point() else self.like.device)

    def __call__(self, tensor: Tensor, axes: int = 1) -> Tensor:
        tensor = self.cast(tensor)
        if self.ownership is not None:
            return self.ownership.group(tensor, axes)
        rows = tensor.reshape(-1, *tensor.shape[axes:])
        return rows.expand(self.samples, *rows.shape)

    def may_keep(self, entries: int) -> bool:
        fits = entries <= self.allowance.entries
        self.allowance.entries -= entries * fits
        return fits


class Cotangents:
    """One pass's cotangents at the uses. A node's weight and bias share their sorting by sample.

    Args:
        made: The forms of the uses whose cotangents were not kept.
    """

    def __init__(
        self,
        reached: dict[Node, Tensor | None],
        poolings: dict[Node, Pooling] | None = None,
        made: dict[Use, Form | None] | None = None,
    ) -> None:
        self._reached, self._made = reached, made or {}
        self._maxima = {
            node: Maxima(pooling, cotangent)
            for node, pooling in (poolings or {}).items()
            if (cotangent := reached.get(node)) is not None
        }
        self._by_row: dict[Node, SampleRows] = {}
        self._grouped: dict[Rows, Tensor] = {}

    def form(self, step: Direct, group: _Grouping) -> Form | None:
        node, use, axes = step.node, step.use, step.use.row_axes
        if use in self._made:
            return self._made[use]
        cotangent = self._reached[node]
        if cotangent is None:
            return None
        if (maxima := self._maxima.get(node)) is not None:
            is_plain = step.ownership.has_blocks(output_shape(node)[0], row_count((node, axes)))
            if is_plain and (form := use.form_at_maxima(maxima, group)) is not None:
                return form
            cotangent = maxima.spread
        if use.groups_itself:
            return use.form(cotangent, group)
        if axes == (0,) and cotangent.ndim == 2 and step.ownership.is_identity(cotangent.shape[0]):
            if node not in self._by_row:
                self._by_row[node] = SampleRows(group.cast(cotangent))
            if (form := use.form_by_row(self._by_row[node], group)) is not None:
                return form
        if (node, axes) not in self._grouped:
            self._grouped[node, axes] = group(rows_first(cotangent, axes), len(axes))
        return use.form(self._grouped[node, axes], group)


class Reader:
    """The per-sample gradients of the parameters in one piece's graph.

    Args:
        like: A tensor of the type to work in.
        memory: The bytes that may be held beside the graph.
    """

    def __init__(
        self, piece: Piece, parameters: dict[str, Tensor], like: Tensor, memory: int
    ) -> None:
        self.piece, self.parameters, self.like, self.memory = piece, parameters, like, memory
        self.router = Router(piece, parameters)
        self._allowance = _Allowance()

    def expect_many_cotangents(self) -> None:
        """Lets rules keep their inputs, such as a convolution's patches."""
        worthwhile = min(max(2 * self.piece.graph_bytes, _SMALL // 4), self.memory)
        self._allowance.entries = self._allowance.entries or worthwhile // self.like.element_size()

    @cached_property
    def columns_at_once(self) -> int:
        """As many as stay in the cache. A small graph is faster with several in each pass."""
        piece = self.piece
        is_plain = piece.hooks is Hooks.NONE and not any(map(runs_python, piece.graph))
        if not (piece.graph_bytes and is_plain):
            return 1  # Python code would be handed batched tensors
        return max(min(self.vectors_at_once(), CACHE_BYTES // piece.graph_bytes, _MOST_COLUMNS), 1)

    @cached_property
    def _poolings(self) -> dict[Node, Pooling]:
        """By convolution, where it has the results' type and device."""
        if self.piece.hooks is not Hooks.NONE:  # one may change the cotangent on its way
            return {}
        graph = self.piece.graph
        found = (pooling_at(graph, self.router.consumers, n) for n in graph if kind(n) in POOLS)
        return {p.convolution: p for p in found if p is not None and p.is_like(self.like)}

    def read(
        self, columns: Iterator[Column], names: Collection[str], at_once: int
    ) -> Iterator[tuple[int, dict[str, SampleGradient]]]:
        """Each column's sign, and its gradients of those `names` that the output depends on.

        They are emptied when the next are asked for, so that one pass is in memory at a time.
        """
        routes = {name: route for name, route in self.router.routes.items() if name in names}
        steps: dict[Node, list[Direct]] = {}
        for step in chain.from_iterable(map(direct_uses, routes.values())):
            steps.setdefault(step.node, []).append(step)
        passed = self._read_in_passing(steps) if at_once == 1 else set()
        nodes = [node for node in steps if node not in passed]
        edges = [GradientEdge(self._start(node), 0) for node in nodes]
        made: dict[Use, Form | None] = {}

        def make_forms(node: Node, cotangent: Tensor | None) -> None:
            reached = Cotangents({node: cotangent})
            made.update({s.use: reached.form(s, self.grouping(s.ownership)) for s in steps[node]})

        while some := list(islice(columns, at_once)):
            with visiting(passed, make_forms), after_hooks(nodes, self.piece.hooks) as hooked:
                found = pull_back_each(self.piece.loss.output, edges, [c for _, c in some])
            while some:
                sign, cotangent = some.pop(0)
                reached = dict(zip(nodes, found.pop(0), strict=True)) | hooked
                gradients = self._gradients(routes, reached, made, cotangent, names)
                del cotangent, reached
                made.clear()
                hooked.clear()
                yield sign, gradients
                gradients.clear()

    def _start(self, node: Node) -> Node:
        """Where the cotangent for this node's uses is taken."""
        return self._poolings[node].start if node in self._poolings else node

    def _read_in_passing(self, steps: dict[Node, list[Direct]]) -> set[Node]:
        """The nodes whose cotangents are reduced as they come, as those of norm layers are."""
        if self.piece.graph_bytes < _WORTH_A_VISIT:
            return set()
        brief = {n for n, uses in steps.items() if not any(s.use.keeps_cotangent for s in uses)}
        ends = (self._start(node) for node in steps if node not in brief)
        return brief and brief & on_the_way(self.router.consumers, ends)

    def _gradients(
        self,
        routes: dict[str, Route],
        reached: dict[Node, Tensor | None],
        made: dict[Use, Form | None],
        cotangent: Tensor,
        names: Collection[str],
    ) -> dict[str, SampleGradient]:
        with torch.no_grad():
            found = Cotangents(reached, self._poolings, made)
            uses = {name: self.forms(route, found) for name, route in routes.items()}
        if general := [name for name in self.router.general if name in names]:
            uses |= self._general(cotangent, general)
        return {
            name: self._gradient(self.parameters[name].shape, forms)
            for name, forms in uses.items()
            if forms
        }

    def _gradient(self, shape: tuple[int, ...], forms: list[Form]) -> SampleGradient:
        return SampleGradient(tuple(shape), forms, self.piece.samples, self.like)

    def grouping(self, ownership: Ownership | None) -> _Grouping:
        return _Grouping(ownership, self.piece.samples, self.like, self._allowance)

    def forms(self, route: Route, cotangents: Cotangents) -> list[Form]:
        """The forms of a route, from the cotangents at its direct uses."""
        forms = []
        for step in route:
            if isinstance(step, Through):
                onward = self.forms(step.onward, cotangents)
                if onward:
                    forms.append(
                        self._through(step, self._gradient(output_shape(step.node), onward))
                    )
            elif (form := cotangents.form(step, self.grouping(step.ownership))) is not None:
                forms.append(form)
        return forms

    def _through(self, step: Through, shared: SampleGradient) -> Form:
        use = step.use
        if use is None or use.label not in ("linear", "convolution", "embedding"):
            return Form(
                step.place,
                partial(pull_through, step, shared, self.piece.facts),
                shared.form.working_entries,
            )
        rows = rows_first(shared.explicit(EVERY), use.row_axes, 1)
        rows = rows.reshape(len(rows), -1, *rows.shape[1 + len(use.row_axes) :])
        return use.form(rows, self.grouping(None))

    def _general(self, cotangent: Tensor, names: list[str]) -> dict[str, list[Form]]:
        """A backward pass for each sample, batched. Small results share those passes."""

        def one(leaf: Tensor, samples: slice) -> Tensor:
            return self._by_sample(cotangent, [leaf], samples)[0]

        leaves = [self.parameters[name] for name in names]
        places = [Place.of(stand_in(tuple(leaf.shape))) for leaf in leaves]
        size = self.piece.samples * sum(leaf.numel() for leaf in leaves) * self.like.element_size()
        if size <= min(_SMALL, self.memory):
            found = self._by_sample(cotangent, leaves, EVERY)
            forms: list[Form] = [Explicit(*pair) for pair in zip(places, found, strict=True)]
        else:
            forms = [Form(p, partial(one, leaf)) for p, leaf in zip(places, leaves, strict=True)]
        return {name: [form] for name, form in zip(names, forms, strict=True)}

    def _by_sample(self, cotangent: Tensor, leaves: list[Tensor], samples: slice) -> list[Tensor]:
        loss, every = self.piece.loss, torch.arange(self.piece.samples, device=cotangent.device)
        chosen = every[samples]
        results = [self.like.new_zeros(len(chosen), *leaf.shape) for leaf in leaves]
        step = self.vectors_at_once()
        for start in range(0, len(chosen), step):
            masks = loss.spread(chosen[start : start + step, None] == every)
            found = pull_back_many(loss.output, leaves, cotangent * masks, self.piece.hooks)
            for result, part in zip(results, found, strict=True):
                if part is not None:
                    result[start : start + step] = part
        return results

    def vectors_at_once(self) -> int:
        """How many cotangents one batched backward pass may carry."""
        each = max(self.piece.graph_bytes, 4 * self.piece.loss.output.nbytes, 1)
        return max(min(min(_SMALL, self.memory) // each, 256), 1)
