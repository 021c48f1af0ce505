"""J (C + D)⁻¹ Jᵀ for each sample: in closed form from factored gradients, or from draws."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from camber.autograd.second_order import recording_gradients
from camber.capture.capture import Capture, Gradients
from camber.capture.stacking import Stacker
from camber.curvature.jacobian import Jacobian
from camber.curvature.outputs import column_count, visit_graphs
from camber.kernels.pacing import PacedUnits
from camber.laplace.predictor import Moments, require_room
from camber.laplace.structures import Dampings, Eigen, Structure
from camber.objective.objective import Objective
from camber.objective.seeds import mix_seed
from camber.per_sample.stacked import Stack, Stacks
from camber.quantities.quadratic_form import Cache, QuadraticForm
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Sums

_ADVICE = "Choose some with predict(x, outputs=...), or estimate the variances with draws=100."
_STACKED_COLUMNS = 16


class Inverse:
    """(C + m · D)⁻¹ for k multiples m: a quadratic form, plus the sum of `Eigen.inverse`."""

    def __init__(
        self, structure: Structure, dampings: Dampings, multiples: Sequence[float]
    ) -> None:
        self.count, self.rank, self.form = len(multiples), 0, None
        self.vectors: dict[str, Tensor] = {}  # (rank, entries) for each parameter.
        if not isinstance(structure, Eigen):
            self.form = QuadraticForm(structure.curvature, dampings, multiples)
            return
        vectors, self.weights = structure.inverse(dampings, multiples)
        self.vectors, self.rank = {n: x.contiguous() for n, x in vectors.items()}, len(self.weights)
        if not structure.is_complete:
            zero = self.weights.new_zeros(())
            zeros = {name: zero.expand(shape) for name, shape in structure.layout.shapes.items()}
            self.form = QuadraticForm(zeros, dampings, multiples)

    def add_variances(self, into: Tensor, cache: Cache, gradients: Gradients) -> None:
        """Adds the form's share for one cotangent to an (n, k) tensor."""
        for term in self.form.terms(gradients, cache) if self.form else ():
            into[term.samples] += term.value()

    @torch.no_grad()
    def add_stacked(self, stacks: Stacks, variance: Tensor, covariance: Tensor | None) -> None:
        """Adds to (n, C, k) variances, or else to (n, C, C) covariances."""
        if self.vectors:
            coordinates = variance.new_zeros(*variance.shape[:2], len(self.weights))
            for name, stack in stacks.items():
                stack.add_products(self.vectors[name], coordinates)
            if covariance is None:
                variance += coordinates.square_() @ self.weights
            else:
                covariance.baddbmm_(coordinates * self.weights[:, 0], coordinates.mT)
        if self.form is None:
            return
        cache: Cache = {}
        columns = range(variance.shape[1])
        if covariance is None:
            for column in columns:
                self.add_variances(variance[:, column], cache, _column(stacks, column))
            return
        # All columns' chunks are alive at once, so each gets a share of the memory.
        stacks = {name: _with_share(stack, len(columns)) for name, stack in stacks.items()}
        for terms in zip(
            *(self.form.terms(_column(stacks, c), cache) for c in columns), strict=True
        ):
            rows = torch.stack([term.coordinates for term in terms], 1)
            covariance[terms[0].samples].baddbmm_(rows * terms[0].weights[0, ..., None, :], rows.mT)


def _column(stacks: Stacks, column: int) -> Gradients:
    return {name: stack.column(column) for name, stack in stacks.items()}


def _with_share(stack: Stack, parts: int) -> Stack:
    return replace(
        stack, workspace=replace(stack.workspace, memory=stack.workspace.memory // parts)
    )


def _zeros(
    objective: Objective, plan: Plan, micro_batch: MicroBatch, k: int, covariance: bool
) -> Moments:
    """The mean of a micro-batch, with variances to add to."""
    samples, count, like = micro_batch.samples, column_count(micro_batch), plan.like
    total = max(objective.data.expected_samples() or 0, micro_batch.offset + samples)
    require_room(total, count, k, covariance, like.element_size(), plan.memory)
    pairs = like.new_zeros(samples, count, count) if covariance else None
    return Moments(
        micro_batch.loss.output.detach().to(like), like.new_zeros(samples, count, k), pairs
    )


def exact(objective: Objective, inverse: Inverse, covariance: bool) -> list[Moments]:
    """One backward pass for each output of an objective from `outputs_only`."""
    plan, found = Plan.of(objective, "predict", ordered=True), list[Moments]()
    units = PacedUnits(objective, _ADVICE)

    def visit(capture: Capture) -> None:
        micro_batch = capture.micro_batch
        found.append(own := _zeros(objective, plan, micro_batch, inverse.count, covariance))
        count = own.variance.shape[1]
        if not (covariance or inverse.vectors):
            cache: Cache = {}
            for column, unit in enumerate(units(micro_batch, range(count))):
                add = partial(inverse.add_variances, own.variance[:, column], cache)
                capture.backward(unit, plan.parameters, (), add)
            return
        step = count if covariance else _STACKED_COLUMNS
        for first in range(0, count, step):
            columns, start = range(first, min(first + step, count)), 0
            stacker = Stacker(capture, len(columns), beside=2 * len(columns) * inverse.rank)
            for samples, stacks in stacker.pieces(partial(units, micro_batch, columns)):
                rows, start = slice(start, start + samples), start + samples
                pairs = None if own.covariance is None else own.covariance[rows]
                inverse.add_stacked(stacks, own.variance[rows, first : columns.stop], pairs)
                del stacks  # They must be gone before the next are made.

    visit_graphs(objective, plan, visit)
    return found


def drawn(
    objective: Objective, structure: Structure, dampings: Dampings, draws: int, covariance: bool
) -> list[Moments]:
    """An unbiased estimate, from one product with the Jacobian for each draw of the parameters."""
    plan, found = Plan.of(objective, "predict", ordered=True), list[Moments]()

    def work(data: Iterable[MicroBatch]) -> Sums:
        found.extend(_zeros(objective, plan, micro_batch, 1, covariance) for micro_batch in data)
        return {}

    with recording_gradients():
        Passes(objective, plan).run(work)
    jacobian, sizes = Jacobian(objective), [own.mean.numel() for own in found]
    step = max(plan.memory // (8 * sum(jacobian.shape) * plan.like.element_size()), 1)
    for first in range(0, draws, step):
        seeds = [mix_seed(plan.seed, number) for number in range(first, min(first + step, draws))]
        shifts = jacobian @ structure.flat_draws(dampings, seeds)
        for own, part in zip(found, shifts.split(sizes), strict=True):
            part = part.reshape(*own.variance.shape[:2], -1)
            own.variance.add_(part.square().sum(2, keepdim=True), alpha=1 / draws)
            if own.covariance is not None:
                own.covariance.baddbmm_(part, part.mT, alpha=1 / draws)
    return found
