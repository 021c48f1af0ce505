"""Large float32 matrix products through oneDNN, on the processors where that is faster.

PyTorch multiplies with MKL, which does not use AVX-512 on AMD's processors. It also ships oneDNN,
which does, and the same float32 arithmetic then runs twice as fast. oneDNN's plain product takes
one pair of matrices, the left one row-major. The other products are written as convolutions.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import starmap

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.nn import functional as F

from camber.objective.processor import is_amd_with_avx512

REGISTER = 16  # entries
SMALL_RESULT = 2**20  # entries; a convolution's backward holds its result several times

_WORK_FOR_A_THREAD = 2**23  # multiplications; with fewer, the call costs more than it saves
_NARROWEST = REGISTER
_LONGEST_SUM = 2**13  # rows; a convolution may add them one by one, and so lose digits


@cache
def _outruns_blas() -> bool:
    backends = torch.backends
    return backends.mkl.is_available() and backends.mkldnn.is_available() and is_amd_with_avx512()


def is_preferred() -> bool:
    return _outruns_blas() and bool(torch.backends.mkldnn.enabled)


def pays(*sizes: int, count: int = 1) -> bool:
    """Whether oneDNN is the faster for `count` products with these three sizes."""
    work = count * math.prod(sizes)
    return (
        work >= _WORK_FOR_A_THREAD * torch.get_num_threads()
        and min(sizes) >= _NARROWEST
        and is_preferred()
    )


def accepts(*operands: object) -> bool:
    """Whether they are ordinary float32 tensors on the CPU, with no transform or cast in force."""
    return (
        all(map(_is_ordinary, operands))
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _is_ordinary(x: object) -> bool:
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, torch.nn.Parameter)
        and (x.dtype, x.layout) == (torch.float32, torch.strided)
        and x.is_cpu
        and not (x.is_nested or _functorch.is_legacy_batchedtensor(x))
    )


def rounded(rows: int) -> int:
    """The largest of a few sizes, four to an octave, that so many rows fill.

    oneDNN compiles a kernel for each shape, and keeps it, at 0.5 MB each. With sequences of any
    length that would add up to gigabytes. So it gets a round number of rows, and MKL the rest.
    """
    dropped = max(rows.bit_length() - 3, 0)
    return rows >> dropped << dropped


def product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ matrix + bias` for (R, I) rows, with no graph."""
    count = rounded(len(rows))
    if count == len(rows):
        return _plain_product(rows, matrix, bias)
    return torch.cat(
        [_plain_product(rows[:count], matrix, bias), F.linear(rows[count:], matrix.T, bias)]
    )


def outer_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` for (R, O) and (R, I) rows, with no graph."""
    count, outputs, inputs = rounded(len(left)), left.shape[1], right.shape[1]
    if count > _LONGEST_SUM:
        first, *others = zip(left.split(_LONGEST_SUM), right.split(_LONGEST_SUM), strict=True)
        return reduce(Tensor.add_, starmap(outer_products, others), outer_products(*first))
    if count < len(left):
        return outer_products(left[:count], right[:count]).addmm_(left[count:].T, right[count:])
    if count < 4 * inputs or outputs * inputs > SMALL_RESULT or not left.is_contiguous():
        return _plain_product(left.T, right, None)
    # Transposing `left` would take as long as the product. As pixels, its rows stay as they are.
    pixels = [_as_pixels(rows, math.gcd(count, 32)) for rows in (left, right)]
    return kernel_gradient(pixels, (1, 1), (1, 1), (0, 0), (1, 1)).squeeze_((2, 3))


def products_by_sample(first: Tensor, second: Tensor) -> Tensor:
    """The (A, n, B) sums over T of (A, n, T) times (n, T, B). Each sample is a group."""
    samples, _, width = second.shape
    kernels = second.reshape(-1, width, 1, 1)
    pixels = F.conv_transpose2d(_as_pixels(first.flatten(1), 1), kernels, groups=samples)
    return pixels.movedim(1, -1).reshape(len(first), samples, width)


def kernel_gradients_by_sample(
    cotangents: Tensor, images: Tensor, *window: Sequence[int]
) -> Tensor:
    """The (n, O, …kernel, C) gradients of a 2-D convolution's weight, without making patches.

    Args:
        cotangents: (n, O, H', W').
        images: (n, C, H, W).
        window: The kernel's size, the stride, the padding and the dilation.
    """
    (samples, outputs), channels = cotangents.shape[:2], images.shape[1]
    # Each sample is a group. Channels-last, one pixel of all groups is long, which hurts the cache.
    blocked = fill_registers(outputs, channels)
    layout = torch.contiguous_format if blocked else torch.channels_last
    pair = [_side_by_side(x, layout) for x in (cotangents, images)]
    found = _weight_gradient(pair, window, layout, groups=samples)
    return found.movedim(1, -1).unflatten(0, (samples, -1))


def fill_registers(*channels: int) -> bool:
    """Whether oneDNN can keep groups of so many channels in its own blocked layout."""
    return all(count % REGISTER == 0 for count in channels)


def kernel_gradient(pair: list[Tensor], *window: Sequence[int]) -> Tensor:
    """A 2-D convolution's weight gradient, from its cotangents and images, channels-last."""
    return _weight_gradient(pair, window, torch.channels_last, groups=1)


def _plain_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if not (right.is_contiguous() or right.T.is_contiguous()):  # it has no fast kernel for those
        right = right.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")


def _as_pixels(rows: Tensor, images: int) -> Tensor:
    """The rows of a matrix as the pixels of channels-last images of width one."""
    return rows.contiguous().view(images, -1, 1, rows.shape[1]).movedim(-1, 1)


def _side_by_side(images: Tensor, layout: torch.memory_format) -> Tensor:
    """(n, C, H, W) images as one, of n C channels."""
    if layout == torch.contiguous_format:
        return images.contiguous().view(1, -1, *images.shape[2:])
    return images.permute(2, 3, 0, 1).contiguous().flatten(2)[None].movedim(-1, 1)


def _weight_gradient(
    pair: list[Tensor], window: Sequence[Sequence[int]], layout: torch.memory_format, groups: int
) -> Tensor:
    (cotangents, images), (kernel, *steps) = pair, window
    shape = (cotangents.shape[1], images.shape[1] // groups, *kernel)
    unread = torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=layout)
    settings = (*steps, False, (0, 0), groups, (False, True, False))
    backward = torch.ops.aten.convolution_backward.default
    return backward(cotangents, images, unread, None, *settings)[1]
