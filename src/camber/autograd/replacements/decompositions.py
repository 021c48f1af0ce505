"""Plain formulas for the operations with a derivative that PyTorch lacks or gets wrong.

Each has the signature of the function that it stands in for. `overrides` says when it does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.tensors import widened

_IMPOSSIBLE = -1e30  # A log-probability of -inf would give NaN derivatives.
_REGISTER = 16  # float32 channels in an AVX-512 register


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel's second derivative is wrong, with no error."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def as_strided_scatter(
    input: Tensor, src: Tensor, size: Any, stride: Any, storage_offset: int | None = None
) -> Tensor:
    """PyTorch gives `input` the gradient of the overwritten entries, and not that of the others.

    For `src` it takes `input` to be contiguous, and to start where its memory does.
    """
    place = size, stride, storage_offset
    stored = input.untyped_storage().nbytes() // input.element_size()
    unwritten = torch.full((stored,), -1, device=input.device)
    sources = torch.as_strided_scatter(
        unwritten.as_strided(input.shape, input.stride(), input.storage_offset()),
        torch.arange(src.numel(), device=input.device).view(src.shape),
        *place,
    )
    written = src.flatten()[sources.clamp(min=0)] if src.numel() else input
    result = torch.as_strided_scatter(input.detach(), src.detach(), *place)  # It has the strides.
    return result.copy_(torch.where(sources < 0, input, written.to(input.dtype)))


def max_unpool(
    unpool: Callable[..., Tensor], input: Tensor, indices: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Overlapping windows may share a maximum. PyTorch then counts its gradient once for each."""
    first = -int(unpool.__name__[-2])  # The first spatial axis.
    places = indices.flatten(first)
    ordered, order = places.sort(stable=True)
    is_last = F.pad(ordered.diff() != 0, (0, 1), value=True)
    is_written = torch.zeros_like(is_last).scatter(-1, order, is_last).view(input.shape)
    return unpool(torch.where(is_written, input, input.detach()), indices, *args, **kwargs)


def per_axis(setting: Any, axes: int) -> list[int]:
    """A convolution's stride, padding or dilation, of which one value may stand for all axes."""
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * axes if len(values) == 1 else values


def convolution(
    convolve: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Calls `convolve`, but takes the stride out of a 1 × 1 kernel on a few channels first.

    With that stride, and channels-last, oneDNN's weight gradient is wrong or hangs (its bug 6035).
    """
    axes = weight.ndim - 2
    if input.is_cpu and weight.shape[2:].numel() == 1 and weight.shape[1] < _REGISTER:
        steps = per_axis(stride, axes)
        is_unpadded = padding == "valid" or not any(per_axis(padding, axes))
        if max(steps) > 1 and len(steps) == axes and is_unpadded:
            picks = tuple(slice(None, None, step) for step in steps)
            input, stride = input[(slice(None),) * (input.ndim - axes) + picks], 1
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The dense derivative of the lookup. `scale_grad_by_freq` would make it something else."""
    return F.embedding(input, weight, padding_idx, max_norm, norm_type)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    used = torch.ones_like(input, dtype=torch.bool)
    if input.ndim == 1:  # The bags are padded to one length.
        if offsets is None:
            raise ValueError("offsets must be given with a one-dimensional input")
        if not include_last_offset:
            offsets = F.pad(offsets, (0, 1), value=len(input))
        lengths = offsets.diff()[:, None]
        steps = torch.arange(max(int(lengths.max()), 1), device=input.device)
        used = steps < lengths
        places = torch.where(used, offsets[:-1, None] + steps, len(input))
        # The filler is an index that occurs anyway, so that `max_norm` rescales no further row.
        input = torch.cat([input, input[:1] if len(input) else input.new_zeros(1)])[places]
        if per_sample_weights is not None:
            per_sample_weights = F.pad(per_sample_weights, (0, 1))[places]
    if padding_idx is not None:
        used = used & (input != padding_idx % len(weight))
    rows, used = embedding(input, weight, None, max_norm, norm_type), used[..., None]
    if mode == "max":
        return torch.where(used.any(1), rows.masked_fill(~used, -torch.inf).max(1).values, 0)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    total = (rows * used).sum(1)
    return total / used.sum(1).clamp(min=1) if mode == "mean" else total


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The built-in one folds the samples into the channels, where no rule can tell them apart."""
    return _by_channel(F.instance_norm(input, running_mean, running_var, **options), weight, bias)


def _by_channel(input: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    shape = (-1,) + (1,) * (input.ndim - 2)
    input = input if scale is None else input * scale.view(shape)
    return input if shift is None else input + shift.view(shape)


def _standardised(input: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = widened(input) - widened(input).mean(list(axes), keepdim=True)
    variance = centred.square().mean(list(axes), keepdim=True)
    return (centred * (variance + eps).rsqrt()).to(input.dtype)


# The fused norms treat the mean and the variance that they saved as constants, in their third
# derivative and in the derivative of their forward mode. The next functions are right at any order.


def unfused_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    output = _standardised(input, range(-len(normalized_shape), 0), eps)
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


def unfused_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    wide, axes = widened(input), list(range(-len(normalized_shape), 0))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    output = (wide * (wide.square().mean(axes, keepdim=True) + eps).rsqrt()).to(input.dtype)
    return output if weight is None else output * weight


def unfused_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = _standardised(input.reshape(len(input), num_groups, -1), [2], eps)
    return _by_channel(groups.view(input.shape), weight, bias)


def unfused_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        assert running_mean is not None
        assert running_var is not None
        centred = _by_channel(input, None, -running_mean)
        return _by_channel(_by_channel(centred, (running_var + eps).rsqrt(), None), weight, bias)
    if running_mean is not None:  # The fused kernel still updates the running statistics.
        F.batch_norm(input.detach(), running_mean, running_var, None, None, True, momentum, eps)
    return _by_channel(_standardised(input, [0, *range(2, input.ndim)], eps), weight, bias)


def unfused_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return unfused_batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None:
        F.instance_norm(input.detach(), running_mean, running_var, momentum=momentum, eps=eps)
    return _by_channel(_standardised(input, range(2, input.ndim), eps), weight, bias)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """PyTorch's own plain formula, which `sdpa_kernel` could choose only for the whole process."""
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    with torch.autocast(device, enabled=False):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """The built-in second derivative overflows where the arguments are far apart."""
    return torch.stack(torch.broadcast_tensors(input, other)).logsumexp(0)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The built-in backward takes the logarithm of its cotangent, so it has no derivative at zero.

    This is a parallel prefix scan (Hillis and Steele 1986).
    """
    if input.ndim == 0:
        return input.clone()
    # Sums of nothing but -inf would give NaN derivatives.
    is_empty = input.detach().logcumsumexp(dim) == -torch.inf
    scan, size, step = input.clamp(min=torch.finfo(input.dtype).min), input.shape[dim], 1
    while step < size:
        sums = logaddexp(scan.narrow(dim, step, size - step), scan.narrow(dim, 0, size - step))
        scan, step = torch.cat([scan.narrow(dim, 0, step), sums], dim), 2 * step
    return scan.masked_fill(is_empty, -torch.inf)


def group_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On a channels-last input that needs no gradient, the CPU's backward crashes the process."""
    input = input.contiguous()
    if 1 in input.shape[1:]:  # Such an axis may keep a stride that says channels-last.
        input = input.flatten().view(input.shape)
    return F.group_norm(input, *args, **kwargs)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


class _AtCoincidence(torch.autograd.Function):
    """The distance of equal points, from their (…, D) difference. Its gradient counts as zero."""

    @staticmethod
    def forward(ctx: Any, difference: Tensor, coincide: Tensor) -> Tensor:
        ctx.save_for_backward(difference, coincide)
        return difference.new_zeros(coincide.shape)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _WithoutDerivative.apply(*ctx.saved_tensors), None


class _WithoutDerivative(torch.autograd.Function):
    """That gradient. Its derivative is NaN along any direction that moves equal points apart."""

    @staticmethod
    def forward(ctx: Any, difference: Tensor, coincide: Tensor) -> Tensor:
        ctx.save_for_backward(coincide)
        return torch.zeros_like(difference)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor, None]:
        moves_apart = ctx.saved_tensors[0][..., None] & (tangent != 0)
        return torch.zeros_like(tangent).masked_fill(moves_apart, torch.nan), None


def _distance(difference: Tensor, p: float) -> Tensor:
    # The norm is taken elsewhere for equal points, as its derivatives are NaN at zero.
    coincide = (difference == 0).all(-1)
    norms = torch.linalg.vector_norm(torch.where(coincide[..., None], 1, difference), p, -1)
    return torch.where(coincide, _AtCoincidence.apply(difference, coincide), norms)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return _distance(x1[..., :, None, :] - x2[..., None, :, :], p)


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _distance(input[first] - input[second], p)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    reduction: str = "mean",
    **legacy: Any,
) -> Tensor:
    if any(value is not None for value in legacy.values()):
        return F.multi_margin_loss(input, target, p, margin, weight, **legacy)
    column = target.reshape(*input.shape[:-1], 1)
    excess = (margin - input.gather(-1, column) + input).relu().scatter(-1, column, 0)
    terms = excess.pow(p).mean(-1)
    return _reduce(terms if weight is None else terms * weight[target], reduction)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The forward recursion of Graves et al. (2006), in log space."""
    batched = log_probs.ndim == 3
    log_probs = log_probs if batched else log_probs[:, None]
    device = log_probs.device
    frames = torch.as_tensor(input_lengths, device=device).reshape(-1, 1)
    lengths = torch.as_tensor(target_lengths, device=device).reshape(-1, 1).long()
    present = torch.arange(int(lengths.max()), device=device) < lengths
    targets = targets.to(device).long()
    labels = torch.full((len(lengths), 2 * present.shape[1] + 1), blank, device=device)
    labels[:, 1::2][present] = (
        targets[:, : present.shape[1]][present] if targets.ndim == 2 else targets[: present.sum()]
    )
    may_skip = labels != labels.roll(2, 1)

    def shifted(paths: Tensor, by: int) -> Tensor:
        return F.pad(paths, (by, 0), value=_IMPOSSIBLE)[:, :-by]

    paths = log_probs.new_full(labels.shape, _IMPOSSIBLE)
    paths[:, 0] = 0
    for frame, scores in enumerate(log_probs):
        skips = shifted(paths, 2).masked_fill(~may_skip, _IMPOSSIBLE)
        advanced = torch.stack([paths, shifted(paths, 1), skips]).logsumexp(0)
        paths = torch.where(frame < frames, advanced + scores.gather(1, labels), paths)
    ends = torch.cat([paths.gather(1, 2 * lengths), shifted(paths, 1).gather(1, 2 * lengths)], 1)
    terms = -ends.logsumexp(1)
    terms = terms.masked_fill(terms > -_IMPOSSIBLE / 2, 0 if zero_infinity else torch.inf)
    if reduction == "mean":
        terms = terms / lengths[:, 0].clamp(min=1)
    return _reduce(terms if batched else terms[0], reduction)


def _reduce(terms: Tensor, reduction: str) -> Tensor:
    return {"none": terms, "mean": terms.mean(), "sum": terms.sum()}[reduction]
