"""Plain formulas for the operations with a derivative that PyTorch lacks or gets wrong.

Each has the signature of the function that it stands in for, which `convolution` takes first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_IMPOSSIBLE = -1e30  # a log-probability of -inf would give NaN derivatives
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
    result = torch.as_strided_scatter(input.detach(), src.detach(), *place)  # laid out as `input`
    return result.copy_(torch.where(sources < 0, input, written.to(input.dtype)))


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
    """Takes the stride out of a 1 × 1 kernel on a few channels.

    With it, and channels-last, oneDNN's weight gradient is wrong or hangs (its issue 6035).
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
    """A dense, true gradient, and no renormalising of the user's table in place."""
    rows = F.embedding(input, weight, padding_idx)
    if max_norm is None:
        return rows
    norms = rows.detach().norm(p=norm_type, dim=-1, keepdim=True)
    return rows + rows.detach() * torch.where(norms > max_norm, max_norm / (norms + 1e-7) - 1, 0)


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
    if input.ndim == 1:  # pad the bags to one length
        if offsets is None:
            raise ValueError("offsets must be given with a one-dimensional input")
        if not include_last_offset:
            offsets = F.pad(offsets, (0, 1), value=len(input))
        lengths = offsets.diff()[:, None]
        steps = torch.arange(max(int(lengths.max()), 1), device=input.device)
        used = steps < lengths
        places = torch.where(used, offsets[:-1, None] + steps, len(input))
        input = F.pad(input, (0, 1))[places]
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


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """With a bias and no weight, the fused kernel's second derivative is wrong."""
    if weight is None and bias is not None:
        return F.layer_norm(input, list(normalized_shape), eps=eps) + bias
    return F.layer_norm(input, list(normalized_shape), weight, bias, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The built-in one folds the samples into the channels, where no rule can tell them apart."""
    output = F.instance_norm(input, running_mean, running_var, **options)
    shape = (-1,) + (1,) * (input.ndim - 2)
    output = output if weight is None else output * weight.view(shape)
    return output if bias is None else output + bias.view(shape)


def unfused_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """The fused kernel's third derivative is wrong."""
    axes = list(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdim=True)
    output = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


def group_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On a channels-last input that needs no gradient, the CPU's backward crashes the process."""
    input = input.contiguous()
    if 1 in input.shape[1:]:  # such an axis may keep a stride that says channels-last
        input = input.flatten().view(input.shape)
    return F.group_norm(input, *args, **kwargs)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def _distance(difference: Tensor, p: float) -> Tensor:
    # Equal points are moved apart first, as the norm's derivatives are NaN at zero.
    apart = (difference != 0).any(-1)
    return torch.linalg.vector_norm(torch.where(apart[..., None], difference, 1), p, -1) * apart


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
