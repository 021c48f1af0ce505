"""Plain formulas, registered for the CPU, for kernels that only a GPU has.

Autograd's nodes for them, and the derivatives of their backwards, are PyTorch's own.
"""

from contextlib import contextmanager

import torch
from torch.library import _scoped_library

aten, KERNELS = torch.ops.aten, []


def kernel(function):
    KERNELS.append(function)
    return function


@contextmanager
def on_the_cpu():
    with _scoped_library("aten", "IMPL") as library:
        for function in KERNELS:
            library.impl(function.__name__, function, "CPU")
        yield


@kernel
def _thnn_fused_lstm_cell(from_input, from_state, cell, input_bias, state_bias):
    i, f, g, o = (from_input + from_state + input_bias + state_bias).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    return o * (f * cell + i * g).tanh(), f * cell + i * g, torch.cat([i, f, g, o], 1)


@kernel
def _thnn_fused_lstm_cell_backward_impl(d_state, d_cell, old, new, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    d_state, d_cell = (torch.zeros_like(old) if d is None else d for d in (d_state, d_cell))
    d = d_cell + d_state * o * (1 - new.tanh() ** 2)
    parts = d * g * i * (1 - i), d * old * f * (1 - f), d * i * (1 - g**2)
    d_gates = torch.cat([*parts, d_state * new.tanh() * o * (1 - o)], 1)
    return d_gates, d * f, d_gates.sum(0)


@kernel
def _thnn_fused_gru_cell(from_input, from_state, state, input_bias, state_bias):
    a, b = (from_input + input_bias).chunk(3, 1), (from_state + state_bias).chunk(3, 1)
    r, z = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    n = (a[2] + r * b[2]).tanh()
    return n + z * (state - n), torch.cat([r, z, n, state, b[2]], 1)


@kernel
def _thnn_fused_gru_cell_backward(d, saved, has_bias):
    r, z, n, state, gated = saved.chunk(5, 1)
    d_n = d * (1 - z) * (1 - n**2)
    shared = d_n * gated * r * (1 - r), d * (state - n) * z * (1 - z)
    d_input, d_state = torch.cat([*shared, d_n], 1), torch.cat([*shared, d_n * r], 1)
    return d_input, d_state, d * z, d_input.sum(0), d_state.sum(0)


@kernel
def cudnn_batch_norm(x, *settings):
    return *aten.native_batch_norm(x, *settings), x.new_empty(0, dtype=torch.uint8)


@kernel
def cudnn_batch_norm_backward(x, d, *rest):
    *statistics, eps, _ = rest
    return aten.native_batch_norm_backward(d, x, *statistics, True, eps, [True] * 3)


@kernel
def _fused_rms_norm(x, shape, weight, eps):
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * scale * weight, scale


@kernel
def _fused_rms_norm_backward(d, x, shape, scale, weight, wanted):
    unit, inner = x * scale, d * weight
    d_x = scale * (inner - unit * (inner * unit).mean(-1, keepdim=True))
    return d_x, (d * unit).sum_to_size(shape)


def _weights(query, key, bias, causal, scale):
    scores = scale * query @ key.mT + (0 if bias is None else bias)
    return (scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores).softmax(-1)


def _attention_backward(d, query, key, value, bias, causal, scale):
    weights, d_weights = _weights(query, key, bias, causal, scale), d @ value.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
    return scale * d_scores @ key, scale * d_scores.mT @ query, weights.mT @ d, d_scores


def _unused(count):
    return [torch.empty(0, device="cpu") for _ in range(count)]


@kernel
def _scaled_dot_product_efficient_attention(q, k, v, bias, lse, p=0.0, causal=False, *, scale):
    return _weights(q, k, bias, causal, scale) @ v, *_unused(3)


@kernel
def _scaled_dot_product_efficient_attention_backward(d, q, k, v, bias, *rest, scale):
    return _attention_backward(d, q, k, v, bias, rest[-1] is True, scale)


@kernel
def _scaled_dot_product_flash_attention(q, k, v, p=0.0, causal=False, *, scale):
    return _weights(q, k, None, causal, scale) @ v, *_unused(3), 0, 0, *_unused(3)


@kernel
def _scaled_dot_product_flash_attention_backward(d, q, k, v, *rest, scale):
    return _attention_backward(d, q, k, v, None, rest[-3], scale)[:3]


@kernel
def _scaled_dot_product_cudnn_attention(q, k, v, bias, lse, p=0.0, causal=False, *, scale):
    return _weights(q, k, bias, causal, scale) @ v, *_unused(3), 0, 0, *_unused(3)


@kernel
def _scaled_dot_product_cudnn_attention_backward(d, q, k, v, *rest, scale):
    return _attention_backward(d, q, k, v, rest[4], rest[-1], scale)[:3]
