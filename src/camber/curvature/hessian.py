"""The Hessian of an objective."""

from functools import partial

import torch
from torch import Tensor

from camber.autograd.second_order import GradientGraph, SecondDerivative, Tensors
from camber.curvature.differentiable import DifferentiableHessian
from camber.curvature.operator import CurvatureOperator, Product, by_name
from camber.linalg.operator import Operator
from camber.objective.objective import Objective
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.recomputation.products import gradient_graph
from camber.runtime.shards.weights import own_part


class Hessian(CurvatureOperator):
    """The Hessian of the objective, penalty included, by exact products (Pearlmutter 1994).

    It belongs to the parameter values that it was built at: if they change, using it raises.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective, _prepare)

    def _with_graph(self) -> Operator:
        return DifferentiableHessian(self)

    def _add_penalty(self, product: Tensor, V: Tensor) -> None:
        passes = self._graphs.passes
        if passes.objective.penalty is None:
            return
        plan = passes.plan
        with by_name(V, self.column_layout, plan) as vectors, passes.session():
            penalty = self._graphs.checks.penalty()
            assert penalty is not None
            graph = GradientGraph(penalty, torch.ones_like(penalty), plan.parameters)
            for row, vector in zip(product.T, vectors, strict=True):
                parts = _product(graph, vector, self._row_parameters())
                for (name, span), part in zip(self.row_layout.slices.items(), parts, strict=True):
                    if part is not None:
                        row[span] += own_part(plan.shards, name, part).flatten().to(row.device)


def _prepare(micro_batch: MicroBatch, checks: DerivativeChecks) -> Product:
    root, cotangent = (micro_batch.head or micro_batch.loss).start(differentiable=True)
    graph = gradient_graph(
        root, cotangent, checks.plan.parameters, micro_batch.cuts, is_linear=False
    )
    checks.hessian(micro_batch, graph)
    return partial(_product, graph)


def _product(graph: SecondDerivative, vector: Tensors, wanted: Tensors) -> list[Tensor | None]:
    return graph.derivative(vector, list(wanted.values()))
