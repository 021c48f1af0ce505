"""The Hessian of an objective."""

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.curvature.operator import CurvatureOperator, GradientGraph, Product, Tensors, by_name
from camber.objective.evaluation import Piece
from camber.objective.experiments import remember
from camber.objective.nodes import kind
from camber.objective.objective import Objective
from camber.objective.precision import noise_like, widened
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
                        row[run] += part.flatten()


def _prepare(sweep: Sweep, piece: Piece) -> Product:
    sweep.check_derivatives(piece, second=True)
    graph = GradientGraph(*piece.loss.start(differentiable=True), sweep.parameters)
    kinds = frozenset(map(kind, piece.graph))
    remember(piece.facts, ("symmetry", kinds), lambda: _check_symmetry(sweep, graph, kinds))
    return lambda vector, wanted: graph.derivative(vector, list(wanted.values()))


def _check_symmetry(sweep: Sweep, graph: GradientGraph, kinds: frozenset[str]) -> None:
    """⟨v, Hu⟩ = ⟨u, Hv⟩ at v = Hu, which exposes most kernels with a wrong second derivative."""

    def times(vector: Tensors) -> Tensors:
        parts = zip(vector.items(), graph.derivative(vector, sweep.leaves), strict=True)
        return {name: torch.zeros_like(x) if part is None else part for (name, x), part in parts}

    def inner(first: Tensors, second: Tensors) -> float:
        return sum(float((widened(first[name]) * second[name]).sum()) for name in first)

    generator = torch.Generator().manual_seed(0)
    u = {name: noise_like(parameter, generator) for name, parameter in sweep.parameters.items()}
    v = times(u)
    largest = max((float(part.abs().max()) for part in v.values() if part.numel()), default=0)
    if not 0 < largest < float("inf"):
        return
    unit = {name: part / largest for name, part in v.items()}
    dtypes = [sweep.autocast, *(leaf.dtype for leaf in sweep.leaves)]
    tolerance = max(1e-4, *(3 * torch.finfo(dtype).eps ** 0.5 for dtype in dtypes if dtype))
    expected, back = inner(unit, v), times(unit)
    if abs(inner(u, back) - expected) > tolerance * (expected + inner(back, back) ** 0.5):
        suspects = [name for name in kinds if "custom" in name] or kinds - {"AccumulateGrad"}
        raise CamberError(
            "Autograd's Hessian of this model is not symmetric, so some backward is not the "
            "derivative of its forward, or a hook changes gradients. The operations in question "
            f"are: {', '.join(sorted(suspects))}."
        )
