"""For each understood operation, which axes it treats entry by entry.

A rule is asked about one axis of one operand. It names the axis of the result whose index i depends
on that operand's index i alone, or gives `None`. The caller checks that the two have one size, so
a rule need not exclude an axis that the operation resizes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from camber.autograd.dispatch import BATCH_NORM_KERNELS, Call


class Query(NamedTuple):
    """Asks where axis `dim` of `operand`, the argument at `position` of `call`, is in `result`.

    Attributes:
        varying: The operands of the call that depend on the samples.
    """

    call: Call
    position: int
    operand: Tensor
    dim: int
    result: Tensor
    varying: list[Tensor]

    def is_arange(self, index: Tensor) -> bool:
        """An index made from the samples may be 0, 1, 2, … by chance, so it never counts."""
        return not any(index is tensor for tensor in self.varying) and is_counting(index)


AxisRule = Callable[[Query], int | None]


def _pointwise(q: Query) -> int | None:
    return q.dim + q.result.ndim - q.operand.ndim


def _along(q: Query) -> int | None:
    """An operation along the axes that it is given, or along all. It may drop them."""
    given = q.call["dims"] if q.call["dim"] is None else q.call["dim"]
    given = [given] if isinstance(given, int) else given or range(q.operand.ndim)
    axes = {axis % q.operand.ndim for axis in given}
    if q.dim in axes:
        return None
    return q.dim - sum(axis < q.dim for axis in axes) if q.result.ndim < q.operand.ndim else q.dim


def _before_last(count: int, q: Query) -> int | None:
    """An operation on the last `count` axes of its first operand."""
    return q.dim if q.position == 0 and q.dim < q.operand.ndim - count else None


def _first_axis(positions: tuple[int, ...], q: Query) -> int | None:
    return 0 if q.position in positions and q.dim == 0 else None


def _layer_norm(q: Query) -> int | None:
    return _before_last(len(q.call["normalized_shape"]), q)


def _batch_norm(q: Query) -> int | None:
    """Rows keep their place. In training mode they affect each other, which the trace notes."""
    return q.dim if q.position == 0 and q.result.ndim == q.operand.ndim else None


def _pad(q: Query) -> int | None:
    from_end = q.operand.ndim - 1 - q.dim
    return None if any(q.call.args[1][2 * from_end : 2 * from_end + 2]) else q.dim


def _stack(q: Query) -> int | None:
    return q.dim + (q.call["dim"] % q.result.ndim <= q.dim)


def _product(equation: str, q: Query) -> int | None:
    """A product in the notation of `einsum`. An operand without letters is broadcast and added."""
    operands, _, output = equation.partition("->")
    if not (letters := operands.split(",")[q.position]):
        return _pointwise(q)
    return output.index(letters[q.dim]) if letters[q.dim] in output else None


def _distances(q: Query) -> int | None:
    """(…, P, D) and (…, R, D) give (…, P, R)."""
    from_end = q.operand.ndim - q.dim
    if from_end == 1:
        return None
    return q.result.ndim - (1 if (q.position, from_end) == (1, 2) else from_end)


def _bilinear(q: Query) -> int | None:
    return 0 if q.dim == 0 and 0 not in (*q.call.args[3 + q.position], *q.call["sumdim"]) else None


def _attention(q: Query) -> int | None:
    axes = q.call.args[0].ndim
    aligned = q.dim + axes - q.operand.ndim  # A mask may have fewer axes.
    return aligned if aligned < axes - 2 else None


def _embedding(q: Query) -> int | None:
    return q.dim if q.position == 1 else None


def _index_select(q: Query) -> int | None:
    if q.position != 0:
        return q.call["dim"] % q.result.ndim
    return q.dim if q.is_arange(q.call["index"]) else _along(q)


def _index_write(q: Query) -> int | None:
    return None if q.operand is q.call["index"] else _along(q)


def _scatter(q: Query) -> int | None:
    """A shorter index would write to the first samples only."""
    return _along(q) if q.call["index"].shape[q.dim :][:1] == (q.operand.shape[q.dim],) else None


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def is_counting(index: Tensor) -> bool:
    """Whether an index holds 0, 1, 2 and so on."""
    if index.dtype not in (torch.int32, torch.int64):
        return False
    counting = torch.arange(index.numel(), dtype=index.dtype, device=index.device)
    return torch.equal(index.flatten(), counting)


def _indexed_layout(q: Query) -> tuple[list[int | None], int]:
    """For each axis of `tensor[indices]`, the axis of the tensor that it runs along.

    An index counts as running along its axis if it is `arange`, as in `x[arange(N), last]`.

    Returns:
        That list, and the end of the axes that the indices broadcast to.
    """
    tensor, indexed = q.call.args[0], dict[int, Tensor]()
    axis = 0
    for index in q.call["indices"]:
        count = index.ndim if index is not None and _is_mask(index) else 1
        indexed |= {} if index is None else dict.fromkeys(range(axis, axis + count), index)
        axis += count
    width = max((1 if _is_mask(index) else index.ndim for index in indexed.values()), default=0)
    broadcast: list[int | None] = [None] * width
    for axis, index in indexed.items():
        size = tensor.shape[axis]
        if index.numel() == size and size in index.shape and q.is_arange(index):
            broadcast[width - index.ndim + index.shape.index(size)] = axis
    others: list[int | None] = [axis for axis in range(tensor.ndim) if axis not in indexed]
    is_adjacent = indexed and max(indexed) - min(indexed) == len(indexed) - 1
    start = min(indexed) if is_adjacent else 0
    return [*others[:start], *broadcast, *others[start:]], start + width


def _index(q: Query) -> int | None:
    layout, end = _indexed_layout(q)
    if q.position == 0:
        return layout.index(q.dim) if q.dim in layout else None
    return None if _is_mask(q.operand) else end - q.operand.ndim + q.dim


def _index_put(q: Query) -> int | None:
    first, *others = q.call["indices"]
    if first is not None and _is_mask(first) and not others and q.call["values"].numel() == 1:
        return q.dim  # This is `masked_fill`.
    layout, end = _indexed_layout(q)
    if q.position == 0:
        return q.dim if q.dim in layout else None
    if q.position == 1:
        return None if _is_mask(q.operand) else layout[end - q.operand.ndim + q.dim]
    return layout[q.dim - q.operand.ndim] if q.operand.ndim - q.dim <= len(layout) else None


def _rules(rule: AxisRule, names: str) -> dict[str, AxisRule]:
    return dict.fromkeys(names.split(), rule)


def _windows(axes: int) -> dict[str, AxisRule]:
    names = f"""
        avg_pool{axes}d _adaptive_avg_pool{axes}d adaptive_max_pool{axes}d
        max_pool{axes}d_with_indices upsample_nearest{axes}d _upsample_nearest_exact{axes}d
    """
    return _rules(partial(_before_last, axes), names)


REDUCTIONS = frozenset(
    """
    _log_softmax _safe_softmax _softmax all amax amin aminmax any argmax argmin count_nonzero
    cummax cummin cumprod cumsum linalg_vector_norm logcumsumexp logsumexp max mean median min
    nansum prod std std_mean sum var var_mean
    """.split()
)
"""Along the samples, these certainly couple them."""

INDEXING = frozenset(
    """
    embedding gather index index_add index_copy index_fill index_put index_select scatter
    scatter_add scatter_reduce sort topk
    """.split()
)
"""Along the samples, these move rows in a way that the data may decide."""

SHAPE_ONLY = frozenset(
    """
    empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like
    rand_like randint_like randn_like zeros_like is_same_size
    """.split()
)
"""These read the shape of their operand, and none of its values."""

UNINITIALISED = frozenset(
    {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
)

_RULES: dict[str, AxisRule] = {
    **dict.fromkeys(REDUCTIONS, _along),
    **dict.fromkeys(BATCH_NORM_KERNELS, _batch_norm),
    **_windows(1),
    **_windows(2),
    **_windows(3),
    # The losses are pointwise under reduction="none". Otherwise the sizes do not match.
    **_rules(
        _pointwise,
        """
        _prelu_kernel _to_copy bernoulli binary_cross_entropy binary_cross_entropy_with_logits
        complex copy elu_backward exponential fill floor_divide hardswish hardtanh
        hardtanh_backward huber_loss leaky_relu leaky_relu_backward log_sigmoid_forward masked_fill
        mse_loss native_dropout normal polar repeat rrelu_with_noise slice_backward smooth_l1_loss
        softplus_backward uniform zero
        """,
    ),
    **_rules(
        _along,
        """
        _fft_c2c _fft_c2r _fft_r2c _log_softmax_backward_data _softmax_backward_data flip gather
        glu kthvalue roll sort topk
        """,
    ),
    **_rules(
        _pad,
        """
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d
        """,
    ),
    **_rules(partial(_before_last, 2), "tril triu linalg_cholesky_ex linalg_inv_ex col2im"),
    **_rules(partial(_before_last, 3), "im2col pixel_shuffle pixel_unshuffle"),
    **_rules(
        partial(_first_axis, (0,)),
        """
        convolution native_group_norm upsample_bicubic2d upsample_bilinear2d upsample_linear1d
        upsample_trilinear3d
        """,
    ),
    **_rules(
        partial(_first_axis, (0, 1)),
        "grid_sampler_2d grid_sampler_3d nll_loss_forward nll_loss2d_forward",
    ),
    **_rules(partial(_first_axis, (0, 1, 2)), "_thnn_fused_gru_cell _thnn_fused_lstm_cell"),
    **_rules(_layer_norm, "native_layer_norm _fused_rms_norm"),
    **_rules(_distances, "_cdist_forward _euclidean_dist"),
    **_rules(_scatter, "scatter scatter_add scatter_reduce"),
    **_rules(_index_write, "index_add index_copy index_fill"),
    **_rules(
        _attention,
        """
        _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
        """,
    ),
    **_rules(_stack, "stack select_backward"),
    "mm": partial(_product, "ij,jk->ik"),
    "addmm": partial(_product, ",ij,jk->ik"),
    "bmm": partial(_product, "bij,bjk->bik"),
    "baddbmm": partial(_product, ",bij,bjk->bik"),
    "mv": partial(_product, "ij,j->i"),
    "addmv": partial(_product, ",ij,j->i"),
    "_trilinear": _bilinear,
    "cat": _pointwise,
    "embedding": _embedding,
    "index_select": _index_select,
    "index": _index,
    "index_put": _index_put,
}


def rule_for(call: Call) -> AxisRule | None:
    """`None` for an operation that camber does not understand."""
    return _pointwise if call.operation.is_pointwise else _RULES.get(call.operation.name)
