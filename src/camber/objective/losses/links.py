"""A last log-softmax or sigmoid of the model, which counts as part of the loss in the GGN.

The GGN is still split at the model's output. A link is handled by a change of the loss Hessian
there that, between two of the link's Jacobians, gives the Hessian in the logits.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.graph import REARRANGEMENTS, Node, coarsest_dtype, kind, walk
from camber.autograd.tensors import rounding, widened

_LOGARITHMS = frozenset({"Log", "LogSigmoid", "LogSoftmax", "Logsumexp"})


def last_nodes(output: Tensor) -> Iterator[Node]:
    """From the output back to the last node that computes something."""
    node: Node = output.grad_fn
    while node is not None:
        yield node
        node = node.next_functions[0][0] if kind(node) in REARRANGEMENTS | {"Index"} else None


def follows_sigmoid(output: Tensor) -> bool:
    return any(kind(node) == "Sigmoid" for node in last_nodes(output))


def log_probabilities(output: Tensor, axis: int) -> Tensor:
    """Where the entries along `axis` are a log-softmax, however that was written.

    They must be normalised, and come from a logarithm: a linear layer may start out normalised.
    """
    dtypes = [output.dtype, coarsest_dtype(last_nodes(output))]
    is_normalised = widened(output.detach()).logsumexp(axis).abs() <= max(
        1e-6, *map(rounding, dtypes)
    )
    return is_normalised & any(kind(node) in _LOGARITHMS for node in walk(output))


def ratio(numerator: Tensor | int, denominator: Tensor) -> Tensor:
    """Zero where a probability has underflowed. The loss is clamped, and so flat, there."""
    is_flat = denominator <= torch.finfo(denominator.dtype).tiny * 2**10
    return torch.where(is_flat, 0, numerator / denominator)


def find_link(output: Tensor, called: Collection[Any]) -> Callable[[Tensor], Tensor] | None:
    """For a loss that has `called` these functions: a map with the link's second derivative.

    At the output it is the identity, to first order within the link's range.
    """
    if F.nll_loss in called:
        for axis in range(1, output.ndim):
            if bool(log_probabilities(output, axis).all()):
                return lambda y: y.log_softmax(axis)
    if F.binary_cross_entropy in called and follows_sigmoid(output):
        p = output.detach()
        return lambda y: y + ratio(0.5 - p, p * (1 - p)) * (y - p).square()
    return None
