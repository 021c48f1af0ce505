"""The Hessian of an objective."""

import torch
from torch import Tensor

from camber.curvature.operator import CurvatureOperator, Product, by_name
from camber.objective.evaluation import Piece
from camber.objective.objective import Objective
from camber.objective.second_order import GradientGraph
from camber.objective.sweep import Sweep


class Hessian(CurvatureOperator):
    """The Hessian of the objective, penalty included, by exact products (Pearlmutter 1994).

    It belongs to the parameter values that it was built at: if they change, using it raises.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(Sweep(objective, "Hessian", twice=True), _prepare)

    def _add_once(self, product: Tensor, V: Tensor) -> None:
        sweep = self._sweep
        if sweep.objective.penalty is None:
            return
        with sweep.session():
            penalty = sweep.checked_penalty()
            assert penalty is not None
            graph = GradientGraph(penalty, torch.ones_like(penalty), sweep.parameters)
            wanted = list(self._wanted().values())
            for row, vector in zip(product.T, by_name(V, self.column_layout), strict=True):
                parts = graph.derivative(vector, wanted)
                for run, part in zip(self.row_layout.slices.values(), parts, strict=True):
                    if part is not None:
                        row[run] += part.flatten().to(row.device)


def _prepare(sweep: Sweep, piece: Piece) -> Product:
    graph = GradientGraph(*piece.loss.start(differentiable=True), sweep.parameters)
    sweep.check_second_derivatives(piece, graph)
    return lambda vector, wanted: graph.derivative(vector, list(wanted.values()))
