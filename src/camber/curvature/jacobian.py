"""The Jacobian of the model's output in the parameters."""

import array_api_compat.torch as xp
import torch
from torch import Tensor

from camber.curvature.cache import GraphCache
from camber.curvature.operator import RunningSum, by_name, require_finite
from camber.linalg.operator import Operator
from camber.objective.bilinear import hold_fixed
from camber.objective.evaluation import Piece
from camber.objective.losses.general import as_one_tensor
from camber.objective.nodes import pull_back, walk
from camber.objective.objective import Objective
from camber.objective.ranks import Sums
from camber.objective.second_order import GradientGraph, Tensors
from camber.objective.sweep import Sweep


class Linearization:
    """Products with the Jacobian J of one output.

    Jv is the derivative in u of ⟨Jᵀu, v⟩. Unlike forward mode, that reuses the forward pass and
    works wherever double backward does.
    """

    def __init__(self, output: Tensor, parameters: Tensors) -> None:
        self.output = output
        hold_fixed(walk(output))
        self._cotangent = torch.zeros_like(output, requires_grad=True)
        self._transposed = GradientGraph(output, self._cotangent, parameters)

    def times(self, vector: Tensors) -> Tensor:
        tangent = self._transposed.derivative(vector, [self._cotangent])[0]
        return torch.zeros_like(self.output) if tangent is None else tangent

    def transposed_times(self, cotangent: Tensor, wanted: Tensors) -> list[Tensor | None]:
        return pull_back([self.output], list(wanted.values()), [cotangent])


def _prepare(sweep: Sweep, piece: Piece) -> Linearization:
    sweep.check_derivatives(piece, second=False)
    return Linearization(as_one_tensor(piece.outputs, piece.samples), sweep.parameters)


class Jacobian(Operator):
    """The derivative of the flattened outputs, in the order of the data, in the parameters.

    Building it takes one pass, to count the rows. With a `group`, the rows are this rank's, and
    products with the transpose are summed over the ranks.
    """

    def __init__(self, objective: Objective) -> None:
        self._sweep = sweep = Sweep(objective, "Jacobian", twice=True)
        sweep.needs_order = True
        self._cache, self._layout = GraphCache(sweep, _prepare), objective.layout
        sizes: list[int] = []

        def count() -> Sums:
            sizes.extend(part.output.numel() for part in self._cache)
            return {}

        sweep.run(count, dict)
        shape = (sum(sizes), self._layout.size)
        super().__init__(
            shape, sweep.dtype, sweep.device, xp, symmetric=False, columns=self._layout
        )
        self._progress, self._memory = objective.progress, objective.memory

    def _matmat(self, V: Tensor) -> Tensor:
        blocks = [V.new_zeros(0, V.shape[1])]

        def work() -> Sums:
            vectors = by_name(V, self._layout)
            for part in self._cache:
                blocks.append(torch.stack([part.times(v).flatten() for v in vectors], 1).to(V))
            return {}

        self._sweep.run(work, dict)
        return require_finite(torch.cat(blocks), V, "Jacobian")

    def _rmatmat(self, U: Tensor) -> Tensor:
        sweep, count = self._sweep, U.shape[1]

        def work() -> Sums:
            total, start = RunningSum(count, self._layout, sweep), 0
            for part in self._cache:
                rows = U.detach()[start : start + part.output.numel()].clone()
                start += len(rows)
                for index, column in enumerate(rows.T):
                    cotangent = column.reshape(part.output.shape).to(part.output.device)
                    total.add(index, part.transposed_times(cotangent, sweep.parameters))
            return {"rows": total.result()}

        rows = sweep.run(work, lambda: {"rows": U.new_zeros(count, self.shape[1])})["rows"]
        return require_finite(rows.T, U, "Jacobian")
