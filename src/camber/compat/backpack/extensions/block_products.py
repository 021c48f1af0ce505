"""Products with each parameter's diagonal block, which are called after the backward pass."""

import weakref
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from camber.autograd.second_order import second_order_safe
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError, InvalidArgument, require_choice
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.extensions.base import BackpropExtension, Conclusion
from camber.compat.backpack.extensions.chain import chain_of
from camber.compat.backpack.recording import state_of
from camber.hbp.derivatives import Derivative, Port, Product
from camber.hbp.recursion import Exact, backpropagate, carried


@dataclass
class _Block:
    """A product, and the graph that it runs on."""

    product: Product
    root: Tensor
    parameter: Tensor

    def times(self, vectors: Tensor) -> Tensor:
        shape = self.parameter.shape
        if vectors.shape != shape and vectors.shape[1:] != shape:
            raise InvalidArgument(
                f"The product takes a tensor of shape {tuple(shape)}, or several along a first "
                f"axis, not one of shape {tuple(vectors.shape)}."
            )
        rows = vectors.detach().reshape(-1, shape.numel())
        try:
            with second_order_safe(self.root):
                return torch.stack([self.product(row) for row in rows]).view(vectors.shape)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            raise CamberError(
                "A parameter changed after backward(), and this product belongs to the old "
                "values. Take all products before the step."
            ) from error


class BlockProduct:
    """Maps (k, …) vectors, or one vector shaped like the parameter, to their products.

    The module holds the block. A graph refers to its parameters, so one that a parameter held
    would never be collected.
    """

    def __init__(self, block: _Block | None = None) -> None:
        self._block: Callable[[], _Block | None] = weakref.ref(block) if block else lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BlockProduct, ()

    def __call__(self, vectors: Tensor) -> Tensor:
        block = self._block()
        if block is None:
            raise CamberError(
                "The graph of this product is gone: a later backward pass replaced it, or the "
                "model was deleted or saved. Take the product from the parameter after each pass."
            )
        return block.times(vectors)


class _BlockProducts(BackpropExtension):
    keeps_graph = True
    is_curved = True  # whether the model's own second derivatives enter

    @abstractmethod
    def _products(self, found: BackwardPass) -> dict[str, Product]: ...

    def start(self, found: BackwardPass) -> Conclusion:
        variables = found.parameters.values() if self.is_curved else ()
        with second_order_safe(found.root, variables=variables):
            products = self._products(found)
        results = {}
        for name, product in products.items():
            block = _Block(product, found.root, found.parameters[name])
            state_of(found.owners[name]).products.setdefault(self.savefield, []).append(block)
            results[name] = BlockProduct(block)
        return lambda: results


class HMP(_BlockProducts):
    """`hmp`: the product with the parameter's block of the Hessian, a penalty's included."""

    def __init__(self, savefield: str = "hmp") -> None:
        super().__init__(savefield)

    def _products(self, found: BackwardPass) -> dict[str, Product]:
        def product(root: Tensor, leaf: Tensor) -> Product:
            slope = cache(partial(gradients, [root], [leaf], create_graph=True))
            return lambda v: gradients(slope(), [leaf], [v.view_as(leaf)])[0].flatten()

        return {name: product(found.root, leaf) for name, leaf in found.parameters.items()}


class GGNMP(_BlockProducts):
    """`ggnmp`: the product with the parameter's block of the GGN."""

    is_curved = False

    def __init__(self, savefield: str = "ggnmp") -> None:
        super().__init__(savefield)

    def _products(self, found: BackwardPass) -> dict[str, Product]:
        loss, output = found.loss, Port.of(found.loss.output)
        return {
            name: carried(Derivative(output, Port.of(leaf), name), loss.hessian_times, None, "zero")
            for name, leaf in found.parameters.items()
        }


class PCHMP(_BlockProducts):
    """`pchmp`: the product with the block of a positive-curvature Hessian (Chen et al. 2018).

    Args:
        savefield: The attribute.
        modify: What becomes of a layer's negative curvature: `"clip"` or `"abs"`.
    """

    def __init__(self, savefield: str = "pchmp", modify: str = "clip") -> None:
        require_choice("modify", modify, ("clip", "abs"))
        super().__init__(savefield)
        self.modify = modify

    def _products(self, found: BackwardPass) -> dict[str, Any]:
        stages, _, message = chain_of(found, self.modify)
        return backpropagate(stages, message, Exact(), self.modify).blocks
