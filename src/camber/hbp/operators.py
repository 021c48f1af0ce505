"""The options of Hessian backpropagation, and its results as operators."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from array_api_compat import array_namespace
from torch import Tensor

from camber.base.errors import CamberError, require_choice, require_count
from camber.hbp.averaged import Averaged
from camber.hbp.derivatives import Product
from camber.hbp.recursion import Exact
from camber.linalg.algebra import Restricted
from camber.linalg.block_diagonal import row_slices
from camber.linalg.derivatives import differentiable_product
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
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
    """A matrix-free Hessian in one tensor. Its products are differentiable in the vector.

    Args:
        product: Its product with a flat vector.
        like: The tensor.
        require_unchanged: Raises if the model is no longer the one that `product` reads.
        name: The tensor's name, if it is a parameter.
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
        return differentiable_product(self._multiply, self._multiply, V)

    def _multiply(self, V: Tensor) -> Tensor:
        self._require_unchanged()
        return finite(torch.stack([self._product(column) for column in V.T]).T.to(self.dtype), V)


def finite(product: Tensor, vectors: Tensor) -> Tensor:
    """The product, or an error that says why it holds NaN or infinity."""
    if bool(product.isfinite().all()):
        return product
    if not bool(vectors.isfinite().all()):
        raise CamberError("The vector holds NaN or infinity.")
    raise CamberError(
        "A product with a backpropagated Hessian is not finite. Some operation has no finite "
        "derivative here (a root or a norm at zero), or overflows."
    )


def sub_blocks(
    block: Operator | KroneckerBlock, shape: tuple[int, ...], split: int
) -> list[Operator]:
    """A parameter's block as at most `split` diagonal sub-blocks, each of whole output rows."""
    slices = row_slices(shape, split)
    if isinstance(block, Operator):
        return [block] if len(slices) == 1 else [Restricted(block, [s], [s]) for s in slices]
    name, width = block.run.name, block.run.length // shape[0]
    operators: list[Operator] = []
    for entries in slices:
        rows = slice(entries.start // width, entries.stop // width)
        run = Run(name, 0, entries.stop - entries.start)
        part = block.replace(run=run, output=block.output.part(rows))
        layout = Layout({name: (rows.stop - rows.start, *shape[1:])})
        operators.append(KroneckerOperator(layout, [part]))
    return operators
