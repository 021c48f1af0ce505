"""Products with the first and second derivatives between two places of an autograd graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from camber.base.errors import CamberError, InvalidArgument

Product = Callable[[Tensor], Tensor]  # from a flat vector to a flat vector

MODIFICATIONS: dict[str, Product] = {"exact": lambda r: r, "clip": torch.relu, "abs": torch.abs}


@dataclass(frozen=True, eq=False)
class Port:
    """A tensor's place in the graph. Unlike the tensor, it survives a later in-place operation."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Port":
        return cls(get_gradient_edge(tensor), tensor.shape, tensor.dtype, tensor.device)

    @property
    def key(self) -> tuple[Any, int]:
        """The place, as `next_functions` names it."""
        return self.edge.node, self.edge.output_nr

    @property
    def size(self) -> int:
        return self.shape.numel()

    @property
    def wide(self) -> torch.dtype:
        """The type that results are kept in."""
        return torch.promote_types(self.dtype, torch.float32)

    def full(self, value: float) -> Tensor:
        return torch.full((self.size,), value, dtype=self.wide, device=self.device)

    def random(self, size: int | None = None, seed: int = 0) -> Tensor:
        """A fixed probe, which leaves the global generator alone."""
        generator = torch.Generator().manual_seed(seed)
        draws = torch.rand(self.size if size is None else size, generator=generator, device="cpu")
        return (4 * draws - 2).to(self.device, self.wide)

    def agree(self, first: Tensor, second: Tensor) -> bool:
        """Whether two results differ by rounding only."""
        tolerance = min(100 * torch.finfo(self.dtype).eps, 0.02)
        if first.numel() == 0:
            return True
        return bool((first - second).abs().max() <= tolerance * first.abs().max())


@dataclass(frozen=True)
class Residual:
    """The second-order term Σₖ δₖ ∇²zₖ: its product, and its diagonal if it has nothing else."""

    product: Product
    diagonal: Tensor | None = None


class Derivative:
    """How `output` depends on `source`, on flat vectors.

    Args:
        output: z.
        source: An input or a parameter.
        label: What computes z, for messages.
        affine: Whether z is known to have no second derivative.
    """

    def __init__(self, output: Port, source: Port, label: str, *, affine: bool = False) -> None:
        self.output, self.source, self.label, self.affine = output, source, label, affine

    def pull(self, cotangent: Tensor) -> Tensor:
        """Jᵀu."""
        return _vjp(self.output, self.source, cotangent)

    def push(self, tangent: Tensor) -> Tensor:
        """Jv, as the derivative of Jᵀu in u."""
        cotangent, pulled = self._linear_pull
        return self.output.full(0) if pulled is None else _vjp(pulled, cotangent, tangent)

    @cached_property
    def _linear_pull(self) -> tuple[Port, Port | None]:
        with torch.inference_mode(False):
            output = self.output
            cotangent = output.full(0).to(output.dtype).view(output.shape).requires_grad_()
            return Port.of(cotangent), self._recorded_pull(cotangent)

    def _recorded_pull(self, cotangent: Tensor) -> Port | None:
        (pulled,) = torch.autograd.grad(
            [self.output.edge], [self.source.edge], cotangent, create_graph=True, allow_unused=True
        )
        return Port.of(pulled) if pulled is not None and pulled.requires_grad else None

    def residual(self, gradient: Tensor | None, mode: str, samples: int = 1) -> Residual | None:
        """The second-order term for δ = `gradient`; `None` if it is zero or dropped.

        Experiments tell whether it is zero or diagonal, so no layer needs to declare that.
        A diagonal is summed over `samples` equal parts before `mode` modifies it.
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
            pulled = self._recorded_pull(_shaped(gradient, self.output).clone())
        if pulled is None:
            return None
        probe = self.source.random()
        response = _vjp(pulled, self.source, probe)
        if not response.any():
            return None
        if not response.isfinite().all():
            raise CamberError(
                f"The second derivative of {self.label} holds NaN or infinity. Check its input."
            )
        row_sums = _vjp(pulled, self.source, self.source.full(1))
        if self.source.agree(response, row_sums * probe):
            diagonal = MODIFICATIONS[mode](row_sums.view(samples, -1).sum(0))
            return Residual(diagonal.mul, diagonal)
        if mode != "exact":
            raise CamberError(
                f"residual={mode!r} is not defined for {self.label}: its second-order term is "
                "not elementwise. Use residual='zero' or 'exact'."
            )
        return Residual(lambda tangent: _vjp(pulled, self.source, tangent))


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
