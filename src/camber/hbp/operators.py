"""The options of Hessian backpropagation, and its results as operators."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from array_api_compat import array_namespace
from torch import Tensor

from camber.base.errors import require_choice, require_count
from camber.hbp.averaged import Averaged
from camber.hbp.derivatives import Product
from camber.hbp.factors import Factors
from camber.hbp.recursion import Exact
from camber.linalg.algebra import Restricted
from camber.linalg.block_diagonal import row_runs
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import Run
from camber.linalg.layout import Layout
from camber.linalg.operator import Operator


@dataclass(frozen=True)
class Options:
    """The checked arguments that `backward_hessian` and `curvature` share."""

    residual: str
    average_input: str | None
    average_params: str | None
    split: int

    def __post_init__(self) -> None:
        require_choice("residual", self.residual, ("exact", "zero", "clip", "abs"))
        require_choice("average_input", self.average_input, (None, "outer", "mean"))
        require_choice("average_params", self.average_params, (None, "outer", "mean"))
        require_count("split", self.split)

    @property
    def is_exact(self) -> bool:
        return self.average_input is None and self.average_params is None

    def rules(self, samples: int) -> Exact | Averaged:
        if self.is_exact:
            return Exact()
        return Averaged(samples, self.average_input or "outer", self.average_params or "outer")


class BackpropagatedHessian(Operator):
    """A matrix-free Hessian in a tensor.

    Args:
        product: Its product with a flat vector.
        like: The tensor.
        require_unchanged: Raises if the model is no longer the one that `product` reads.
        name: The tensor's, if it is a parameter.
    """

    def __init__(
        self,
        product: Product,
        like: Tensor,
        require_unchanged: Callable[[], None],
        name: str | None = None,
    ) -> None:
        super().__init__(
            (like.numel(), like.numel()),
            torch.promote_types(like.dtype, torch.float32),
            like.device,
            array_namespace(like),
            symmetric=True,
            rows=None if name is None else Layout({name: like.shape}),
        )
        self._product, self._require_unchanged = product, require_unchanged

    def _matmat(self, V: Tensor) -> Tensor:
        self._require_unchanged()
        columns = [self._product(column) for column in V.detach().T]
        return torch.stack(columns).T.to(self.dtype)


def spans(shape: tuple[int, ...], split: int) -> list[slice]:
    """Where the sub-blocks of a parameter lie among its entries."""
    return [slice(*ends) for ends in pairwise(accumulate(row_runs(shape, split), initial=0))]


def sub_blocks(block: Operator | Factors, shape: tuple[int, ...], split: int) -> list[Operator]:
    """A parameter's block in at most `split` pieces of whole output rows."""
    pieces = spans(shape, split)
    if isinstance(block, Operator):
        return [block] if len(pieces) == 1 else [Restricted(block, [s], [s]) for s in pieces]
    name, width = block.run.name, block.run.length // shape[0]
    operators: list[Operator] = []
    for piece in pieces:
        rows = slice(piece.start // width, piece.stop // width)
        run = Run(name, 0, piece.stop - piece.start)
        factors = replace(block, run=run, output=block.output[:, rows, rows])
        layout = Layout({name: (rows.stop - rows.start, *shape[1:])})
        operators.append(KroneckerOperator(layout, [factors.block()]))
    return operators
