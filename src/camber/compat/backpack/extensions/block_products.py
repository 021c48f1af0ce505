"""Products with each parameter's diagonal block, which are called after the backward pass."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from camber.autograd.second_order import second_order_safe
from camber.autograd.tensors import identical
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError, InvalidArgument, require_choice
from camber.base.interrupts import held_interrupts
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.differentiable import (
    differentiable,
    refusing,
    reproduces,
    require_third_derivative,
)
from camber.compat.backpack.extensions.backprop_extension import BackpropExtension, Conclusion
from camber.compat.backpack.extensions.chain import chain_of
from camber.compat.backpack.recording import state_of
from camber.hbp.derivatives import Derivative, Port, Product
from camber.hbp.recursion import Exact, backpropagate, carried
from camber.runtime.isolation.state import exposed


@dataclass
class _Block:
    """A product, and the graph that it runs on.

    Attributes:
        values: Each parameter of that graph, with a copy of the values that it had.
        formula: After `create_graph=True`, the product with a graph, for (k, P) vectors and their
            products. It may raise a `CamberError`.
    """

    product: Product
    found: BackwardPass
    name: str
    savefield: str
    values: list[tuple[Tensor, Tensor]]
    formula: Callable[[Tensor, Tensor], Tensor] | None

    def times(self, vectors: Tensor) -> Tensor:
        shape = self.found.parameters[self.name].shape
        if vectors.shape != shape and vectors.shape[1:] != shape:
            raise InvalidArgument(
                f"The product takes a tensor of shape {tuple(shape)}, or several along a first "
                f"axis, not one of shape {tuple(vectors.shape)}."
            )
        rows = vectors.reshape(-1, shape.numel())
        products = _Symmetric.apply(rows, self)
        if self.formula is not None and torch.is_grad_enabled():
            try:
                with self.restored() as has_changed:
                    if has_changed:
                        raise CamberError("A parameter has changed since backward().")
                    formula = self.formula(rows, products)
                    products = differentiable(
                        products.detach(), formula, self.found, self.savefield
                    )
            except CamberError as error:
                products = refusing(products, self.found, self.savefield, str(error))
        return products.view(vectors.shape)

    @contextmanager
    def restored(self) -> Iterator[bool]:
        """The setting of a product. It gives whether a parameter had to get its old values back.

        Autograd does not notice a write to `.data`. BackPACK's own Newton-CG example updates each
        parameter in that way before it turns to the next one's product.
        """
        changed = [(p.data, old) for p, old in self.values if not identical(p.detach(), old)]
        try:
            with held_interrupts(), ExitStack() as stack:
                for data, old in changed:
                    stack.callback(data.copy_, data.clone())
                    data.copy_(old)
                with exposed(self.found.parameters), second_order_safe(self.found.root):
                    yield bool(changed)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            raise CamberError(
                "A parameter changed after backward(), and this product belongs to the old "
                "values. Take all products before the step."
            ) from error


class _Symmetric(torch.autograd.Function):
    """A block's products with (k, P) vectors. As it is symmetric, its vjp is the same product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, block: _Block) -> Tensor:
        ctx.block = block
        with block.restored():
            return torch.stack([block.product(row) for row in rows.detach()])

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor, None]:
        return _Symmetric.apply(cotangents, ctx.block), None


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
    is_curved = True  # Whether the model's own second derivatives enter.

    @abstractmethod
    def _products(self, found: BackwardPass) -> dict[str, Product]: ...

    def _formula(self, found: BackwardPass, leaf: Tensor, rows: Tensor) -> Tensor:
        """The products with (k, P) `rows`, computed with differentiable operations."""
        raise CamberError("camber differentiates this product only in the vector.")

    def _checked(self, found: BackwardPass, leaf: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        if found.variable_cotangents:
            raise CamberError("The `gradient` that backward() was given requires grad.")
        with found.differentiating_twice():
            formula = self._formula(found, leaf, rows)
        if not reproduces(formula, values, found):
            raise CamberError("camber has no differentiable formula for this loss.")
        return formula

    def start(self, found: BackwardPass) -> Conclusion:
        with found.differentiating_twice(only_in_cotangent=not self.is_curved):
            products = self._products(found)
        values = [(leaf, leaf.detach().clone()) for leaf in found.parameters.values()]
        results = {}
        for name, product in products.items():
            leaf = found.parameters[name]
            formula = partial(self._checked, found, leaf) if found.create_graph else None
            block = _Block(product, found, name, self.savefield, values, formula)
            state_of(found.owners[name]).products.setdefault(self.savefield, []).append(block)
            results[name] = BlockProduct(block)
        return lambda: results

    def with_graphs(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        return results  # A product gets its graph when it is called.


class HMP(_BlockProducts):
    """`hmp`: the product with the parameter's block of the Hessian, a penalty's included."""

    def __init__(self, savefield: str = "hmp") -> None:
        super().__init__(savefield)

    def _products(self, found: BackwardPass) -> dict[str, Product]:
        def product(root: Tensor, leaf: Tensor) -> Product:
            gradient = cache(partial(gradients, [root], [leaf], create_graph=True))
            return lambda v: gradients(gradient(), [leaf], [v.view_as(leaf)])[0].flatten()

        return {name: product(found.root, leaf) for name, leaf in found.parameters.items()}

    def _formula(self, found: BackwardPass, leaf: Tensor, rows: Tensor) -> Tensor:
        require_third_derivative(found)
        gradient = _vjp(found.root, leaf, None)
        return torch.stack([_vjp(gradient, leaf, row).flatten() for row in rows])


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

    def _formula(self, found: BackwardPass, leaf: Tensor, rows: Tensor) -> Tensor:
        terms = found.loss.parts
        if not all(term.has_constant_weights for term in terms):
            raise CamberError("It needs a loss from torch.nn whose weights are constants.")
        total = torch.zeros_like(rows)
        for term in terms:
            output = term.loss.output
            cotangent = torch.zeros_like(output, requires_grad=True)
            transposed = _vjp(output, leaf, cotangent)
            gradient = _vjp(term.loss.total, output, None)
            curved = (_vjp(gradient, output, _vjp(transposed, cotangent, row)) for row in rows)
            total = total + term.factor * torch.stack(
                [_vjp(output, leaf, c).flatten() for c in curved]
            )
        return total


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


def _vjp(output: Tensor, input: Tensor, cotangent: Tensor | None) -> Tensor:
    shaped = None if cotangent is None else cotangent.reshape(output.shape).to(output)
    return gradients([output], [input], [shaped], create_graph=True)[0]
