"""The exact diagonal of the Hessian.

Where the output is piecewise linear in a parameter, it is the GGN's. Elsewhere it takes batched
Hessian products. A linear map needs one for each entry of its output, which serves all samples at
once. If the parameter has fewer entries than that, or is no linear map's, it needs one for each
of its own entries.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from camber.autograd.graph import output_shape
from camber.autograd.hooks import before_hooks
from camber.autograd.vjp import BatchedVjp, gradients, vjp
from camber.base.quantities import DiagHessian
from camber.capture.capture import Capture
from camber.capture.linearity import piecewise_linear
from camber.capture.ownership import rows_first
from camber.capture.routes import Direct
from camber.objective.losses.given import GivenLoss
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.inputs import ALL
from camber.quantities.gauss_newton import DiagonalReducer
from camber.quantities.job import Job
from camber.quantities.reducer import reduces
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.shards.weights import own_part
from camber.tracing.codes import coupled_axes

_ESTIMATES = (
    "Estimates are cheap: camber.diagonal(camber.Hessian(objective)), or DiagGGN(samples=1)."
)


def _unit_vectors(like: Tensor, step: int, job: Job) -> Iterator[tuple[Tensor, Tensor]]:
    """The flat positions and the (k, *like.shape) unit vectors, at most `step` at a time."""
    step = max(min(step, job.workspace.chunk_entries() // max(like.numel(), 1)), 1)
    for entries in torch.arange(like.numel(), device=like.device).split(step):
        units = like.new_zeros(len(entries), like.numel()).scatter_(1, entries[:, None], 1)
        yield entries, units.view(-1, *like.shape)


def _diagonal(
    products: BatchedVjp, leaf: Tensor, step: int, job: Job, tick: Callable[[int], None]
) -> Tensor:
    """The diagonal of the derivative of a leaf's gradient in that leaf."""
    diagonal = leaf.new_zeros(leaf.numel())
    for entries, units in _unit_vectors(leaf, step, job):
        if (rows := products(units)[0]) is None:
            break
        diagonal[entries] = rows.reshape(len(entries), -1).gather(1, entries[:, None])[:, 0]
        tick(len(entries))
    return diagonal.view(leaf.shape)


def penalty_diagonal(gradient: Tensor, leaf: Tensor, job: Job, *, may_have_hooks: bool) -> Tensor:
    """From the penalty's gradient. If it acts entry by entry, a few products suffice."""

    def product(vector: Tensor) -> Tensor:
        return gradients([gradient], [leaf], [vector])[0]

    if next(coupled_axes(product, leaf), None) is None:
        return product(torch.ones_like(leaf))
    products = BatchedVjp(gradient, [leaf], may_have_hooks=may_have_hooks)
    return _diagonal(products, leaf, 256, job, lambda count: None)


@reduces(DiagHessian)
class HessianDiagonalReducer(DiagonalReducer):
    order = 2

    def __init__(self, quantity: DiagHessian, job: Job) -> None:
        super().__init__(quantity, job)
        self.per_sample = quantity.per_sample

    def begin(self, micro_batch: MicroBatch, capture: Callable[[], Capture]) -> Collection[str]:
        super().begin(micro_batch, capture)
        loss = micro_batch.loss
        if self.per_sample:
            loss.require_no_bypass()
        # Without separate samples, products in the parameters are still exact.
        is_coupled = micro_batch.coupling and not (self.per_sample or self.job.tolerates_coupling)
        is_separate = loss.owner is not None and not loss.bypass and not is_coupled
        has_ggn = is_separate and not isinstance(loss, GivenLoss)
        linear = piecewise_linear(capture().router) if has_ggn else set()
        if others := [name for name in self.job.parameters if name not in linear]:
            _Products(self, micro_batch, capture() if is_separate else None).add(others)
        return linear

    def record(self, name: str, diagonal: Tensor) -> None:
        """Adds a diagonal, with a leading axis of samples if it is per sample."""
        if self.per_sample:
            self.rows[name] += diagonal.to(self.job.like)
        else:
            self.accumulate(name, diagonal)

    def add_penalty(
        self, result: dict[str, Tensor], penalty: Callable[[], Tensor]
    ) -> dict[str, Tensor]:
        if not self.per_sample:
            found = vjp([penalty()], list(self.job.parameters.values()), create_graph=True)
            for (name, leaf), gradient in zip(self.job.parameters.items(), found, strict=True):
                if gradient is not None:
                    diagonal = penalty_diagonal(gradient, leaf, self.job, may_have_hooks=True)
                    result[name] += own_part(self.job.shards, name, diagonal).to(self.job.like)
        return result


class _Products:
    """The diagonal for some parameters on one micro-batch, by Hessian products."""

    def __init__(
        self, reducer: HessianDiagonalReducer, micro_batch: MicroBatch, capture: Capture | None
    ) -> None:
        self.reducer = reducer
        self.micro_batch = micro_batch
        self.capture = capture
        self.job = reducer.job
        self.root, self.cotangent = micro_batch.loss.start(differentiable=True)
        each = 4 * max(micro_batch.graph_bytes // 2, micro_batch.loss.output.nbytes)
        self.step = max(min(min(2**27, self.job.workspace.memory // 4) // each, 512), 1)
        self._started, self._done, self._count = time.perf_counter(), 0, 0

    def add(self, names: list[str]) -> None:
        uses = {name: self._only_use(name) for name in names}
        sizes = {name: self._output_entries(use) for name, use in uses.items()}
        entries = {name: self.job.parameters[name].numel() for name in names}
        self._count = int(sum(min(sizes[name], entries[name]) for name in names))
        for name, use in uses.items():
            if use is not None and sizes[name] < entries[name]:
                self._by_outputs(name, use)
            elif not self.reducer.per_sample:
                self._by_entries(name)
            elif use is not None:
                self._by_entries_and_rows(name, use)
            else:
                self._by_entries_and_samples(name)

    def _tick(self, count: int) -> None:
        self._done += count
        if time.perf_counter() - self._started > 1:
            samples = self.micro_batch.samples
            self.job.forecast(samples, self._started, self._done, self._count, _ESTIMATES)

    def _only_use(self, name: str) -> Direct | None:
        """The parameter's one use, if its node is linear in it and every row has a known owner."""
        route = None if self.capture is None else self.capture.router.routes.get(name)
        if route is None or len(route) != 1 or not isinstance(step := route[0], Direct):
            return None
        return step if step.use.is_linear and step.owners.is_certain else None

    def _output_entries(self, step: Direct | None) -> float:
        is_map = step is not None and step.use.label in ("linear", "convolution")
        if step is None or not is_map or step.owners.index is not None:
            return math.inf
        return math.prod(output_shape(step.node)) / self.micro_batch.samples

    def _gradient(self, at: Tensor | GradientEdge) -> Tensor | None:
        """The loss's gradient there, unless it is constant."""
        gradient = vjp([self.root], [at], [self.cotangent], create_graph=True)[0]
        return gradient if gradient is not None and gradient.requires_grad else None

    def _products(self, gradient: Tensor, at: Tensor | GradientEdge) -> BatchedVjp:
        return BatchedVjp(gradient, [at], may_have_hooks=self.micro_batch.may_have_hooks)

    def _by_outputs(self, name: str, step: Direct) -> None:
        """diag[o, i] = Σₜₛ aₜᵢ H[(t, o), (s, o)] aₛᵢ, for the Hessian H in the map's output."""
        assert self.capture is not None
        edge = GradientEdge(step.node, 0)
        axes = step.use.row_axes
        per_sample = self.reducer.per_sample
        if (gradient := self._gradient(edge)) is None:
            return
        use = self.capture.factor_use(step, gradient.detach())
        products = self._products(gradient, edge)
        samples, positions, groups, outputs = use.cotangents.shape
        # The flat position in the map's output of each (channel, position, sample).
        places = torch.arange(gradient.numel(), device=self.job.like.device).view(gradient.shape)
        places = step.owners.by_sample(rows_first(places, axes), len(axes))
        places = places.movedim(2, -1) if step.use.label == "convolution" else places
        places = places.reshape(samples, positions, groups * outputs).permute(2, 1, 0)
        inputs = use.inputs[ALL].permute(2, 0, 1, 3)  # (G, N, T, I)
        diagonal = inputs.new_zeros(groups * outputs, samples if per_sample else 1, inputs.shape[3])
        for columns in torch.arange(groups * outputs * positions, device=places.device).split(
            self.step
        ):
            channel, position = columns // positions, columns % positions
            units = gradient.new_zeros(len(columns), gradient.numel())
            units.scatter_(1, places[channel, position].to(gradient.device), 1)
            if (rows := products(units.view(-1, *gradient.shape))[0]) is None:
                return
            rows = rows.reshape(len(columns), -1).to(inputs)
            blocks = rows.gather(1, places[channel].flatten(1)).view(-1, positions, samples)
            for group in (channel // outputs).unique().tolist():
                chosen = channel // outputs == group
                terms = blocks[chosen].permute(2, 0, 1) @ inputs[group]  # (N, k, I)
                terms *= inputs[group][:, position[chosen]]
                terms = terms if per_sample else terms.sum(0, keepdim=True)
                diagonal.index_add_(0, channel[chosen], terms.transpose(0, 1))
            self._tick(len(columns))
        whole = use.view.expand(diagonal.transpose(0, 1), tuple(self.job.parameters[name].shape), 1)
        self.reducer.record(name, whole if per_sample else whole[0])

    def _by_entries(self, name: str) -> None:
        leaf = self.job.parameters[name]
        if (gradient := self._gradient(leaf)) is not None:
            diagonal = _diagonal(
                self._products(gradient, leaf), leaf, self.step, self.job, self._tick
            )
            self.reducer.record(name, diagonal)

    def _by_entries_and_rows(self, name: str, step: Direct) -> None:
        """A product reaches the parameter through its one use, whose rule splits it by sample."""
        assert self.capture is not None
        leaf = self.job.parameters[name]
        rows = self.reducer.rows[name].view(self.micro_batch.samples, -1)
        if (gradient := self._gradient(leaf)) is None:
            return
        products = self._products(gradient, GradientEdge(step.node, 0))
        for entries, units in _unit_vectors(leaf, self.step, self.job):
            if (cotangents := products(units)[0]) is None:
                return
            for entry, cotangent in zip(entries.tolist(), cotangents, strict=True):
                uses = [self.capture.factor_use(step, cotangent)]
                columns = SampleGradient(tuple(leaf.shape), uses, len(rows)).materialize(ALL)
                rows[:, entry] = columns.reshape(rows.shape)[:, entry]
            self._tick(len(entries))

    def _by_entries_and_samples(self, name: str) -> None:
        leaf, loss = self.job.parameters[name], self.micro_batch.loss
        edge = get_gradient_edge(loss.output)
        if (
            at_output := before_hooks(self.root, [edge], self.cotangent, create_graph=True)[0]
        ) is None:
            return

        def tick(count: int) -> None:
            self._tick(count // loss.samples + 1)

        for sample, row in enumerate(self.reducer.rows[name]):
            mask = loss.spread(torch.arange(loss.samples, device=loss.output.device) == sample)
            gradient = vjp([loss.output], [leaf], [at_output * mask], create_graph=True)[0]
            if gradient is not None:
                row += _diagonal(
                    self._products(gradient, leaf), leaf, self.step, self.job, tick
                ).to(row)
