"""Products with the Hessian or the GGN that autograd can differentiate in the parameters."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from camber.autograd.graph import walk
from camber.autograd.second_order import Tensors
from camber.autograd.tensors import noise_like
from camber.autograd.trusted import require_third_derivative
from camber.autograd.vjp import gradients
from camber.capture.differentiable import WholeGraphs
from camber.curvature.operator import CurvatureOperator
from camber.linalg.algebra import Derived
from camber.linalg.derivatives import with_gradient_of
from camber.runtime.micro_batch import MicroBatch

Product = Callable[[Tensors, list[Tensor]], list[Tensor]]
"""(the vector by name, the rows' parameters) -> rows, with their graph."""


class _Differentiable(Derived):
    """An operator with the values of another, and with graphs in its products."""

    def __init__(self, A: CurvatureOperator) -> None:
        super().__init__(
            [A], A.shape, symmetric=A.symmetric, rows=A.row_layout, columns=A.column_layout
        )
        self._plain = A
        self._graphs = WholeGraphs(A._graphs.passes.objective, A._graphs.passes.plan)

    def _prepare(self, micro_batch: MicroBatch) -> Product:
        raise NotImplementedError

    def _of_penalty(self) -> Product | None:
        return None

    @cached_property
    def _products(self) -> list[tuple[MicroBatch, Product]]:
        found: list[tuple[MicroBatch, Product]] = []
        self._graphs.run(lambda batch: found.append((batch, self._prepare(batch))))
        return found

    def _matmat(self, V: Tensor) -> Tensor:
        A, graphs = self._plain, self._graphs
        value, products = A._matmat(V.detach()), self._products
        scale = A._fixed_scale or A._scale(A._graphs.counts)
        wanted, columns = list(A._row_parameters().values()), []
        with graphs.passes.session():
            shares = [(scale, product) for _, product in products]
            shares += [(1.0, own)] if (own := self._of_penalty()) else []
            for column in V.T:
                for micro_batch, _ in products:
                    graphs.hold(micro_batch, 2)
                vector = A.column_layout.unflatten(column.contiguous())
                rows = [
                    factor * torch.cat([x.flatten().to(V) for x in product(vector, wanted)])
                    for factor, product in shares
                ]
                columns.append(torch.stack(rows).sum(0))
        return with_gradient_of(value, torch.stack(columns, 1))

    def _rmatmat(self, U: Tensor) -> Tensor:
        A = self._plain
        return type(self)(A._block(A.column_layout, A.row_layout))._matmat(U)

    def _along(self, root: Tensor, cotangent: Tensor) -> Product:
        """The derivative of ⟨vjp, vector⟩ in some tensors."""
        parameters = self._graphs.parameters
        first = gradients([root], list(parameters.values()), [cotangent], create_graph=True)
        by_name = dict(zip(parameters, first, strict=True))

        def product(vector: Tensors, wanted: list[Tensor]) -> list[Tensor]:
            parts = [part.to(by_name[name]) for name, part in vector.items()]
            return gradients([by_name[name] for name in vector], wanted, parts, create_graph=True)

        return product


class DifferentiableHessian(_Differentiable):
    def _prepare(self, micro_batch: MicroBatch) -> Product:
        return self._of_scalar(micro_batch.loss.total)

    def _of_penalty(self) -> Product | None:
        penalty = self._graphs.checks.penalty()
        return None if penalty is None else self._of_scalar(penalty)

    def _of_scalar(self, value: Tensor) -> Product:
        require_third_derivative(walk(value))
        return self._along(value, torch.ones_like(value))


class DifferentiableGGN(_Differentiable):
    def _prepare(self, micro_batch: MicroBatch) -> Product:
        output, hessian_times = micro_batch.loss.output, self._graphs.loss_hessian(micro_batch.loss)
        require_third_derivative(walk(output))
        # Jᵀu is linear in u, so its derivative there gives Jv at any u.
        cotangent = noise_like(output).requires_grad_()
        jacobian_times = self._along(output, cotangent)

        def product(vector: Tensors, wanted: list[Tensor]) -> list[Tensor]:
            middle = hessian_times(jacobian_times(vector, [cotangent])[0])
            return gradients([output], wanted, [middle], create_graph=True)

        return product
