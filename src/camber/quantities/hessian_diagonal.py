"""The exact diagonal of the Hessian.

Where the output is piecewise linear in a parameter, it is the GGN's. Elsewhere it takes batched
Hessian products: one for each entry of a linear map's output, for all samples at once, where those
are fewer than the entries of the weight; and otherwise one for each entry of the parameter.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from camber.base.quantities import DiagHessian
from camber.graph.chunking import chunk_entries
from camber.graph.forms import EVERY, Outer
from camber.graph.linearity import piecewise_linear
from camber.graph.ownership import rows_first
from camber.graph.reader import Cotangents, Reader
from camber.graph.routes import Direct
from camber.graph.sample_gradient import SampleGradient
from camber.objective.batched import Hooks, pull_back_many
from camber.objective.evaluation import Piece
from camber.objective.losses.given import GivenLoss
from camber.objective.nodes import output_shape, pull_back
from camber.objective.precision import agree, noise_like, rounding
from camber.objective.ranks import Tally
from camber.objective.tensor_hooks import before_hooks
from camber.quantities.gauss_newton import DiagonalReducer
from camber.quantities.reducer import Job, reduces

_ESTIMATES = (
    "Estimates are cheap: camber.diagonal(camber.Hessian(objective)), or DiagGGN(samples=1)."
)


def _unit_vectors(like: Tensor, step: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The flat positions and the (k, *like.shape) unit vectors, `step` at a time."""
    step = max(min(step, chunk_entries(like, cached=False) // max(like.numel(), 1)), 1)
    for entries in torch.arange(like.numel(), device=like.device).split(step):
        units = like.new_zeros(len(entries), like.numel()).scatter_(1, entries[:, None], 1)
        yield entries, units.view(-1, *like.shape)


def _diagonal(
    slope: Tensor, leaf: Tensor, step: int, hooks: Hooks, tick: Callable[[int], None]
) -> Tensor:
    """The diagonal of ∂slope/∂leaf."""
    diagonal = leaf.new_zeros(leaf.numel())
    for entries, units in _unit_vectors(slope, step):
        products = pull_back_many(slope, [leaf], units, hooks)[0]
        if products is None:
            break
        diagonal[entries] = products.reshape(len(entries), -1).gather(1, entries[:, None])[:, 0]
        tick(len(entries))
    return diagonal.view(leaf.shape)


@reduces(DiagHessian)
class HessianDiagonalReducer(DiagonalReducer):
    twice = True

    def __init__(self, quantity: DiagHessian, job: Job) -> None:
        super().__init__(quantity, job)
        self.per_sample = quantity.per_sample

    def begin(self, piece: Piece, reader: Callable[[], Reader]) -> Collection[str]:
        super().begin(piece, reader)
        loss, sweep = piece.loss, self.job.sweep
        if sweep is not None:
            sweep.check_second_derivatives(piece)
        if self.per_sample:
            loss.require_no_bypass()
        # A step of training cannot afford the exact diagonal of coupled samples.
        tolerated = self.per_sample or sweep is None or sweep.objective.is_step
        # Without separate samples, products in parameter space are still exact.
        separate = loss.owner is not None and not loss.bypass and (tolerated or not piece.coupling)
        linear = separate and not isinstance(loss, GivenLoss)
        self.names = piecewise_linear(reader().router) if linear else set()
        others = [name for name in self.job.parameters if name not in self.names]
        if others:
            _Products(self, piece, reader() if separate else None).add(others)
        return self.names

    def record(self, name: str, diagonal: Tensor) -> None:
        """Adds a diagonal, with a leading axis of samples if it is per sample."""
        if self.per_sample:
            self.rows[name] += diagonal.to(self.job.like)
        else:
            self.accumulate(name, diagonal)

    def result(self, tally: Tally) -> dict[str, Tensor]:
        result, sweep = super().result(tally), self.job.sweep
        if self.per_sample or sweep is None or sweep.objective.penalty is None:
            return result
        with sweep.session():
            slopes = pull_back([sweep.checked_penalty()], sweep.leaves, create_graph=True)
            for (name, leaf), slope in zip(sweep.parameters.items(), slopes, strict=True):
                if slope is not None:
                    result[name] += penalty_diagonal(slope, leaf).to(sweep.like)
        return result


def penalty_diagonal(slope: Tensor, leaf: Tensor) -> Tensor:
    """Two products suffice for a penalty that acts entry by entry, as weight decay does."""
    probe = noise_like(leaf, torch.Generator().manual_seed(0))
    sums, probed = (pull_back([slope], [leaf], [v])[0] for v in (torch.ones_like(leaf), probe))
    if sums is None or probed is None:
        return torch.zeros_like(leaf)
    if agree(sums * probe, probed, rounding(leaf.dtype) / 16):
        return sums
    return _diagonal(slope, leaf, 256, Hooks.UNKNOWN, lambda count: None)


class _Products:
    """The diagonal of some parameters on one piece, by Hessian products."""

    def __init__(
        self, reducer: HessianDiagonalReducer, piece: Piece, reader: Reader | None
    ) -> None:
        self.reducer, self.piece, self.reader, self.job = reducer, piece, reader, reducer.job
        self.root, self.cotangent = piece.loss.start(differentiable=True)
        self.hooks = piece.hooks
        each = 4 * max(piece.graph_bytes, piece.loss.output.nbytes)
        self.step = max(min(min(2**27, self.job.memory // 4) // each, 512), 1)
        self._started, self._done, self._count = time.perf_counter(), 0, 0

    def add(self, names: list[str]) -> None:
        uses = {name: self._only_use(name) for name in names}
        sizes = {name: self._output_entries(use) for name, use in uses.items()}
        entries = {name: self.job.parameters[name].numel() for name in names}
        self._count = int(sum(min(sizes[name], entries[name]) for name in names))
        for name, use in uses.items():
            if use is not None and sizes[name] < entries[name]:
                self._by_outputs(name, use)
            else:
                self._by_entries(name, use)

    def _tick(self, count: int) -> None:
        self._done += count
        if time.perf_counter() - self._started > 1:
            self.job.forecast(self.piece, self._started, self._done, self._count, _ESTIMATES)

    def _only_use(self, name: str) -> Direct | None:
        """The parameter's one use, if its node is linear in it and every row has a known owner."""
        route = None if self.reader is None else self.reader.router.routes.get(name)
        if route is None or len(route) != 1 or not isinstance(step := route[0], Direct):
            return None
        return step if step.use.is_linear and step.ownership.certain else None

    def _output_entries(self, step: Direct | None) -> float:
        if (
            step is None
            or step.use.label not in ("linear", "convolution")
            or step.ownership.index is not None
        ):
            return math.inf
        return math.prod(output_shape(step.node)) / self.piece.samples

    def _slope(self, at: Tensor | GradientEdge, cotangent: Tensor) -> Tensor | None:
        slope = pull_back([self.root], [at], [cotangent], create_graph=True)[0]
        return slope if slope is not None and slope.requires_grad else None

    def _form(self, step: Direct, cotangent: Tensor) -> Outer:
        assert self.reader is not None
        with torch.no_grad():
            return self.reader.forms([step], Cotangents({step.node: cotangent}))[0]  # type: ignore[return-value]

    def _by_outputs(self, name: str, step: Direct) -> None:
        """diag[o, i] = Σₜₛ aₜᵢ H[(t, o), (s, o)] aₛᵢ, for the Hessian H in the map's output."""
        edge, axes = GradientEdge(step.node, 0), step.use.row_axes
        slope = self._slope(edge, self.cotangent)
        if slope is None:
            return
        form = self._form(step, slope.detach())
        samples, positions, groups, outputs = form.left.shape
        device = self.job.like.device
        numbers = torch.arange(slope.numel(), device=device).view(slope.shape)
        grouped = step.ownership.group(rows_first(numbers, axes), len(axes))
        if step.use.label == "convolution":
            grouped = grouped.movedim(2, -1)
        numbers = grouped.reshape(samples, positions, groups * outputs).permute(2, 1, 0)
        inputs = form.right[EVERY].permute(2, 0, 1, 3)  # (G, N, T, I)
        diagonal = inputs.new_zeros(
            groups * outputs, samples if self.reducer.per_sample else 1, inputs.shape[3]
        )
        every = torch.arange(groups * outputs * positions, device=device)
        for columns in every.split(self.step):
            channel, position = columns // positions, columns % positions
            units = slope.new_zeros(len(columns), slope.numel())
            units.scatter_(1, numbers[channel, position].to(slope.device), 1)
            products = pull_back_many(slope, [edge], units.view(-1, *slope.shape), self.hooks)[0]
            if products is None:
                return
            products = products.reshape(len(columns), -1).to(inputs)
            blocks = products.gather(1, numbers[channel].flatten(1)).view(-1, positions, samples)
            for group in (channel // outputs).unique().tolist():
                chosen = channel // outputs == group
                terms = blocks[chosen].permute(2, 0, 1) @ inputs[group]  # (N, k, I)
                terms *= inputs[group][:, position[chosen]]
                terms = terms if self.reducer.per_sample else terms.sum(0, keepdim=True)
                diagonal.index_add_(0, channel[chosen], terms.transpose(0, 1))
            self._tick(len(columns))
        whole = form.place.expand(
            diagonal.transpose(0, 1), tuple(self.job.parameters[name].shape), 1
        )
        self.reducer.record(name, whole if self.reducer.per_sample else whole[0])

    def _by_entries(self, name: str, step: Direct | None) -> None:
        leaf, loss = self.job.parameters[name], self.piece.loss

        def tick(count: int) -> None:
            self._tick(count // loss.samples + 1)

        if not self.reducer.per_sample:
            slope = self._slope(leaf, self.cotangent)
            if slope is not None:
                self.reducer.record(name, _diagonal(slope, leaf, self.step, self.hooks, self._tick))
        elif step is not None:
            self._by_entries_and_rows(name, step)
        else:
            edge = get_gradient_edge(loss.output)
            slope = before_hooks(self.root, [edge], self.cotangent, create_graph=True)[0]
            for sample, row in enumerate(self.reducer.rows[name]):
                mask = loss.spread(torch.arange(loss.samples, device=loss.output.device) == sample)
                own = pull_back([loss.output], [leaf], [slope * mask], create_graph=True)[0]  # type: ignore[operator]
                if own is not None:
                    row += _diagonal(own, leaf, self.step, self.hooks, tick).to(row)

    def _by_entries_and_rows(self, name: str, step: Direct) -> None:
        """A product reaches the parameter through its one use, whose rule splits it by sample."""
        leaf, rows = self.job.parameters[name], self.reducer.rows[name].view(self.piece.samples, -1)
        slope = self._slope(leaf, self.cotangent)
        if slope is None:
            return
        for entries, units in _unit_vectors(slope, self.step):
            products = pull_back_many(slope, [GradientEdge(step.node, 0)], units, self.hooks)[0]
            if products is None:
                return
            for entry, product in zip(entries.tolist(), products, strict=True):
                form = self._form(step, product)
                gradient = SampleGradient(tuple(leaf.shape), [form], len(rows), self.job.like)
                rows[:, entry] = gradient.explicit(EVERY).reshape(rows.shape)[:, entry]
            self._tick(len(entries))
