"""The Jacobian of the model's output in the parameters."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from camber.autograd.graph import walk
from camber.autograd.replacements.bilinear import hold_fixed
from camber.autograd.second_order import Tensors
from camber.autograd.tensors import noise_like
from camber.autograd.trusted import untrusted
from camber.autograd.vjp import vjp
from camber.curvature.dense import jacobian_product
from camber.curvature.operator import Graphs, ObjectiveOperator, Term, by_name, vector_layout
from camber.linalg.operator import Operator
from camber.objective.losses.general import as_one_tensor, floating_tensors
from camber.objective.objective import Objective
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Sums
from camber.runtime.recomputation.products import gradient_graph


class Linearization:
    """Products with the Jacobian J of one output.

    Jv is the derivative in u of ⟨Jᵀu, v⟩. Unlike forward mode, that reuses the forward pass and
    works wherever double backward does.
    """

    def __init__(self, output: Tensor, cuts: tuple[int, ...], checks: DerivativeChecks) -> None:
        self.output, graph = output, walk(output)
        hold_fixed(graph)
        checks.jacobian(graph)
        # Jᵀu is linear in u, so any u will do. But an unknown backward may be singular at zero.
        is_noisy = untrusted(graph) and not cuts
        cotangent = noise_like(output) if is_noisy else torch.zeros_like(output)
        self._cotangent = cotangent.requires_grad_()
        with checks.linearity.paused():
            self._transposed = gradient_graph(
                output, self._cotangent, checks.plan.parameters, cuts, is_linear=True
            )

    def times(self, vector: Tensors) -> Tensor:
        tangent = self._transposed.derivative(vector, [self._cotangent])[0]
        return torch.zeros_like(self.output) if tangent is None else tangent

    def transposed_times(self, cotangent: Tensor, wanted: Tensors) -> list[Tensor | None]:
        return vjp([self.output], list(wanted.values()), [cotangent])


def _prepare(micro_batch: MicroBatch, checks: DerivativeChecks) -> Linearization:
    output = as_one_tensor(floating_tensors(micro_batch.outputs), micro_batch.samples)
    return Linearization(output, micro_batch.cuts, checks)


class Jacobian(ObjectiveOperator):
    """The derivative of the flattened outputs, in the order of the data, in the parameters.

    Building it takes one pass, to count the rows. With a `group`, the rows are this rank's, and
    products with the transpose are summed over the ranks.
    """

    def __init__(self, objective: Objective) -> None:
        self._plan = Plan.of(
            objective, "Jacobian", order=2, reads_graph=False, ordered=True, takes_shards=True
        )
        graphs = Graphs(Passes(objective, self._plan), _prepare)
        self._layout = vector_layout(graphs.passes)
        sizes: list[int] = []

        def count(parts: Iterator[Linearization]) -> Sums:
            sizes[:] = (part.output.numel() for part in parts)
            return {}

        graphs.run(count, dict)
        super().__init__(
            graphs, (sum(sizes), self._layout.size), symmetric=False, columns=self._layout
        )

    def _dense_times_transposed(self, other: Operator) -> Tensor | None:
        self._require_whole("A dense matrix")
        if not isinstance(other, Jacobian):
            return None
        sides = [self] if other is self else [self, other]
        for side in sides:
            side @ side._plan.like.new_zeros(side.shape[1])  # This refuses a model that changed.
        return jacobian_product([x._graphs.passes for x in sides], (self.shape[0], other.shape[0]))

    def _multiply(self, V: Tensor) -> Tensor:
        blocks: list[Tensor] = []

        def work(parts: Iterator[Linearization]) -> Sums:
            blocks[:] = [V.new_zeros(0, V.shape[1])]
            for part in parts:
                blocks.append(torch.stack([part.times(v).flatten() for v in vectors], 1).to(V))
            return {}

        with by_name(V, self._layout, self._plan) as vectors:
            self._graphs.run(work, dict)
        return torch.cat(blocks)

    def _multiply_transposed(self, U: Tensor) -> Tensor:
        def terms(parts: Iterator[Linearization]) -> Iterator[tuple[int, Term]]:
            start = 0
            for part in parts:
                rows = U[start : start + part.output.numel()].clone()
                start += len(rows)
                for index, column in enumerate(rows.T):
                    cotangent = column.reshape(part.output.shape).to(part.output.device)
                    yield index, partial(part.transposed_times, cotangent, self._plan.parameters)

        return self._graphs.sum(terms, U.shape[1], self._layout).T
