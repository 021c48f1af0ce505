"""Floating-point types: what sums are taken in, what counts as equal, and test values."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from camber.objective.nodes import Node


def summing_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """float32 at least: half precision loses a sum of a few hundred terms."""
    return reduce(torch.promote_types, dtypes, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.element_size() >= 4 else tensor.float()


def inner_product(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    """Of two vectors that come in matching parts, in float32 at least."""
    return sum(float((widened(a) * b.detach()).sum()) for a, b in zip(first, second, strict=True))


def coarsest(nodes: Iterable[Node]) -> torch.dtype:
    """The least precise type that they give. A model may cast on its own, as with autocast."""
    dtypes = {output.dtype for node in nodes for output in node._input_metadata}
    real = (dtype for dtype in dtypes if dtype.is_floating_point)
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def rounding(dtype: torch.dtype) -> float:
    """A relative difference that rounding alone does not reach between two ways to one value."""
    return min(256 * torch.finfo(dtype).eps, 0.02) if dtype != torch.float64 else 1e-10


def agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether the largest difference is within `tolerance` of the largest finite entry."""
    if first.shape != second.shape:
        return False
    if not first.is_floating_point() or first.numel() == 0:
        return torch.equal(first, second)
    first, second = first.detach(), second.detach()
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second.to(first), 0, tolerance * scale, equal_nan=True)


def first_not_finite(named: Sequence[tuple[str, Tensor]]) -> str | None:
    """The name of the first tensor that holds NaN or infinity. All are on one device."""
    tensors = [tensor for _, tensor in named]
    sizes = [x.sum() for x in tensors] if tensors[0].is_cpu else torch._foreach_norm(tensors, 1)
    for (name, tensor), size in zip(named, torch.stack(sizes).tolist(), strict=True):
        if not math.isfinite(size) and not bool(tensor.isfinite().all()):  # a sum may overflow
            return name
    return None


def noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Standard normal entries that a CPU generator fixes. Many are drawn on the device itself."""
    if tensor.numel() > 2**16 and not tensor.is_cpu:
        seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        generator = torch.Generator(tensor.device).manual_seed(seed)
    noise = torch.randn(tensor.shape, generator=generator, device=generator.device)
    return noise.to(tensor.device, tensor.dtype)


def uniform(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Entries in [0, 1) from a CPU generator, so that every device draws the same."""
    return torch.rand(shape, generator=generator, device="cpu").to(like)
