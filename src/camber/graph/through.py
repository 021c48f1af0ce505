"""Pulls the per-sample gradients of a shared tensor back through the node that made it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from camber.graph.routes import Through
from camber.graph.sample_gradient import SampleGradient
from camber.objective.batched import WRONG_UNDER_VMAP, checked_vmap, quiet_vmap
from camber.objective.experiments import remember
from camber.objective.nodes import kind, run_node


def pull_through(
    step: Through, shared: SampleGradient, facts: dict[Any, Any], samples: slice
) -> Tensor:
    """Runs the one node backward for each of these samples.

    Args:
        facts: Keeps which nodes `torch.vmap` has batched rightly, as checking takes half as long.
    """
    cotangents, expected = shared.explicit(samples), step.node._input_metadata[0]
    is_right = ("vmap", type(step.node), step.position, step.place.size, cotangents.shape)

    def backward(cotangent: Tensor) -> dict[int, Tensor]:
        result = run_node(step.node, cotangent.to(expected.device, expected.dtype))[step.position]
        return {0: (result.to_dense() if result.is_sparse else result).sum_to_size(step.place.size)}

    with torch.no_grad():
        found = None
        with suppress(RuntimeError):  # it cannot be batched; a true failure recurs in the loop
            if kind(step.node) not in WRONG_UNDER_VMAP:
                found = (quiet_vmap if is_right in facts else checked_vmap)(backward, cotangents)
        if found and is_right not in facts and bool(found[0].any()):  # zeros show nothing
            remember(facts, is_right, lambda: True)
        pulled = found[0] if found else torch.stack([backward(c)[0] for c in cotangents])
    return pulled.to(cotangents, memory_format=torch.contiguous_format, copy=True)
