"""Products with the first and second derivatives between two tensors of an autograd graph.

The structure of a derivative, such as being diagonal, is read from the graph or from exact zeros
in its products. No tolerance is involved, so the answer holds at any scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from camber.autograd.graph import COPIES, RESHAPES, Node, kind, output_shape, reachable
from camber.autograd.tensors import noise_like
from camber.base.errors import CamberError, InvalidArgument
from camber.tracing.codes import coupled_axes

Product = Callable[[Tensor], Tensor]  # from a flat vector to a flat vector

_MODIFICATIONS: dict[str, Product] = {"exact": lambda r: r, "clip": torch.relu, "abs": torch.abs}

# Common nodes whose entry i depends on entry i of each operand alone. Others are probed.
_ELEMENTWISE = {
    *RESHAPES,
    *COPIES,
    *("Add", "Sub", "Mul", "Div", "Neg", "NativeDropout", "Relu", "LeakyRelu", "Hardtanh"),
    *("Elu", "Gelu", "Silu", "Sigmoid", "Softplus", "Tanh"),
}


@dataclass(frozen=True, eq=False)
class Port:
    """A tensor's edge in the graph. Unlike the tensor, it survives a later in-place operation."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Port":
        return cls(get_gradient_edge(tensor), tensor.shape, tensor.dtype, tensor.device)

    @property
    def key(self) -> tuple[Any, int]:
        """The edge, in the form that `next_functions` lists it."""
        return self.edge.node, self.edge.output_nr

    @property
    def size(self) -> int:
        return self.shape.numel()

    @property
    def wide(self) -> torch.dtype:
        """The type that results are kept in: float32 at least."""
        return torch.promote_types(self.dtype, torch.float32)

    def full(self, value: float) -> Tensor:
        """A flat vector of the tensor's size."""
        return torch.full((self.size,), value, dtype=self.wide, device=self.device)

    def random(self) -> Tensor:
        """A flat vector of fixed noise. The global generator is not used."""
        return noise_like(self.full(0))

    def is_diagonal(self, product: Product) -> bool:
        """Whether a square matrix over this tensor's entries has only zeros off its diagonal."""
        like = self.full(0).view(self.shape)
        axes = coupled_axes(lambda probe: product(probe.flatten()).view(self.shape), like)
        return next(axes, None) is None


@dataclass(frozen=True)
class Residual:
    """The second-order term Σₖ δₖ ∇²zₖ.

    Attributes:
        product: Multiplies by it.
        diagonal: Its flat diagonal, if it is known to have no other entries.
    """

    product: Product
    diagonal: Tensor | None = None


class Derivative:
    """The derivatives of z = `output` in `source`, as products with flat vectors.

    Args:
        output: z.
        source: An input or a parameter.
        label: What computes z, for error messages.
        affine: Whether z is known to have no second derivative.
    """

    def __init__(self, output: Port, source: Port, label: str, *, affine: bool = False) -> None:
        self.output, self.source, self.label, self.affine = output, source, label, affine

    def vjp(self, cotangent: Tensor) -> Tensor:
        """Jᵀu."""
        return _vjp(self.output, self.source, cotangent)

    def jvp(self, tangent: Tensor) -> Tensor:
        """Jv, computed as the derivative of ⟨Jᵀu, v⟩ in u."""
        cotangent, gradient = self._vjp_graph
        return self.output.full(0) if gradient is None else _vjp(gradient, cotangent, tangent)

    @cached_property
    def _vjp_graph(self) -> tuple[Port, Port | None]:
        """u and Jᵀu. That is linear in u, so any u will do, but some backwards fail at zero."""
        with torch.inference_mode(False):
            cotangent = _shaped(self.output.random(), self.output).requires_grad_()
            return Port.of(cotangent), self._differentiable_vjp(cotangent)

    def _differentiable_vjp(self, cotangent: Tensor) -> Port | None:
        """Jᵀu with its graph, or `None` if it is a constant."""
        (found,) = torch.autograd.grad(
            [self.output.edge], [self.source.edge], cotangent, create_graph=True, allow_unused=True
        )
        return Port.of(found) if found is not None and found.requires_grad else None

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether the graph proves that all derivatives are diagonal. `False` proves nothing."""
        start = self.source.edge.node

        def operands(node: Node) -> list[Node]:
            return [operand for operand, _ in node.next_functions if operand is not start]

        return all(
            kind(node) in _ELEMENTWISE
            and torch.Size(output_shape(node)).numel() == self.source.size
            for node in reachable([self.output.edge.node], operands)
        )

    def residual(self, gradient: Tensor | None, mode: str, samples: int = 1) -> Residual | None:
        """The second-order term for the flat δ = `gradient`, or `None` if it is zero or dropped.

        Args:
            mode: `"exact"`, `"zero"`, `"clip"` or `"abs"`.
            samples: A diagonal term is summed over this many samples before `mode` modifies it.
        """
        if mode == "zero" or self.affine:
            return None
        if gradient is None:
            if self.residual(self.output.random(), "exact") is None:
                return None
            raise InvalidArgument(
                f"The second-order term of {self.label} needs output_gradient. Pass it, or drop "
                "the term with residual='zero'."
            )
        with torch.inference_mode(False):
            first = self._differentiable_vjp(_shaped(gradient, self.output).clone())
        if first is None:
            return None
        product = partial(_vjp, first, self.source)
        # With a diagonal matrix, the product with ones is that diagonal.
        response = product(self.source.full(1) if self.is_elementwise else self.source.random())
        if not response.any():
            return None
        if not response.isfinite().all():
            raise CamberError(
                f"The second derivative of {self.label} holds NaN or infinity. Check its input."
            )
        if not self.is_elementwise:
            if mode == "exact":
                return Residual(product)
            if not self.source.is_diagonal(product):
                raise CamberError(
                    f"residual={mode!r} is not defined for {self.label}: its second-order term is "
                    "not elementwise. Use residual='zero' or 'exact'."
                )
            response = product(self.source.full(1))
        diagonal = _MODIFICATIONS[mode](response.view(samples, -1).sum(0))
        return Residual(diagonal.mul, diagonal)


def _shaped(flat: Tensor, port: Port) -> Tensor:
    return flat.detach().to(port.device, port.dtype).reshape(port.shape)


def _vjp(output: Port, source: Port, cotangent: Tensor) -> Tensor:
    (result,) = torch.autograd.grad(
        [output.edge],
        [source.edge],
        _shaped(cotangent, output),
        retain_graph=True,
        allow_unused=True,
    )
    return source.full(0) if result is None else result.to_dense().reshape(-1).to(source.wide)
