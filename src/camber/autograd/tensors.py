"""Small facts about tensors: their memory, their precision, and random values for probes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

import torch
from torch import Tensor

from camber.base.interrupts import held_interrupts

# Kernels that handle a list of tensors in one launch.
add_each_, copy_each_ = torch._foreach_add_, torch._foreach_copy_
addcmul_each, addcmul_each_ = torch._foreach_addcmul, torch._foreach_addcmul_
mul_each, mul_each_ = torch._foreach_mul, torch._foreach_mul_


def storage_id(tensor: Tensor) -> int | None:
    """A number that all views of one memory share, or `None` for a sparse or an opaque tensor."""
    if tensor.layout is torch.strided and torch._C._has_storage(tensor):
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    return None


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory, type and strides tell all about its values."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and storage_id(tensor) is not None
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested)
    )


def stored_tensors(tensor: Tensor) -> list[Tensor]:
    """The strided tensors that hold a sparse, quantised or wrapped tensor's values."""
    if is_plain(tensor):
        return [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [x for own in inner if isinstance(own, Tensor) for x in stored_tensors(own)]
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.int_repr() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()]


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def versions(tensors: Iterable[Tensor | None]) -> list[int]:
    """The counters that autograd raises on each write in place."""
    return [x._version for x in tensors if x is not None and not x.is_inference()]


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


@contextmanager
def replaced_values(values: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Points tensors at other values for a while. Their own memory is not written."""
    with ExitStack() as stack:
        stack.enter_context(held_interrupts())
        for tensor, value in values:
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = value
        yield


def summing_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """float32 at least, as half precision loses a sum of a few hundred terms."""
    return reduce(torch.promote_types, dtypes, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.element_size() >= 4 else tensor.float()


def as_working(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor.to(like)`, without an operation where nothing changes."""
    return (
        tensor if tensor.dtype == like.dtype and tensor.device == like.device else tensor.to(like)
    )


def inner_product(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    """Of two vectors that come in matching parts, in float32 at least."""
    return sum(float((widened(a) * b.detach()).sum()) for a, b in zip(first, second, strict=True))


def absolute_sums(tensors: Iterable[Tensor]) -> Tensor:
    """One number for each tensor, all on the device of the first."""
    sums = [x.abs().sum(dtype=summing_dtype([x.dtype])) for x in tensors]
    return torch.stack([x.to(sums[0].device) for x in sums])


def rounding(dtype: torch.dtype) -> float:
    """A relative difference that two ways to compute one value stay below."""
    return min(256 * torch.finfo(dtype).eps, 0.02) if dtype != torch.float64 else 1e-10


def agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether the largest difference is within `tolerance` of the largest finite entry.

    It verifies a value. To decide a structure, use `identical` or a pattern of zeros.
    """
    if first.shape != second.shape or not first.is_floating_point() or first.numel() == 0:
        return torch.equal(first, second)
    first, second = first.detach(), second.detach()
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second.to(first), 0, tolerance * scale, equal_nan=True)


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether the tensors are equal entry by entry, with NaN equal to NaN."""
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())


@torch.no_grad()
def first_not_finite(named: Sequence[tuple[str, Tensor]]) -> str | None:
    """The name of the first tensor that holds NaN or infinity. All are on one device."""
    tensors = [tensor for _, tensor in named]
    sizes = [x.sum() for x in tensors] if tensors[0].is_cpu else torch._foreach_norm(tensors, 1)
    for (name, tensor), size in zip(named, torch.stack(sizes).tolist(), strict=True):
        if not math.isfinite(size) and not bool(tensor.isfinite().all()):  # A sum may overflow.
            return name
    return None


def noise_like(tensor: Tensor, generator: torch.Generator | int = 0) -> Tensor:
    """Standard normal entries, fixed by a seed or a CPU generator."""
    if isinstance(generator, int):
        generator = torch.Generator().manual_seed(generator)
    if tensor.numel() > 2**16 and not tensor.is_cpu:  # Drawing there saves a large copy.
        seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        generator = torch.Generator(tensor.device).manual_seed(seed)
    noise = torch.randn(
        tensor.shape, generator=generator, device=generator.device, dtype=torch.float32
    )
    return noise.to(tensor.device, tensor.dtype)


def uniform(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Entries in [0, 1) from a CPU generator, so that every device draws the same."""
    return torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32).to(like)
