"""The graph of a gradient, and the check that differentiating it gives a symmetric matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from camber.base.errors import CamberError
from camber.objective.nodes import pull_back, walk
from camber.objective.pooling import channels_last_pooling
from camber.objective.precision import inner_product, noise_like

Tensors = dict[str, Tensor]


class GradientGraph:
    """The graph of a gradient, through which ⟨gradient, vector⟩ is differentiated."""

    def __init__(self, root: Tensor, cotangent: Tensor, parameters: Tensors) -> None:
        with channels_last_pooling(walk(root)):
            found = pull_back([root], list(parameters.values()), [cotangent], create_graph=True)
        self._devices = {name: parameter.device for name, parameter in parameters.items()}
        self.edges = {  # edges, so that the gradient's values are not held
            name: get_gradient_edge(gradient)
            for name, gradient in zip(parameters, found, strict=True)
            if gradient is not None and gradient.requires_grad
        }

    def derivative(self, vector: Tensors, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        parts = [part.to(self._devices[name]) for name, part in vector.items()]
        return pull_back([self.edges.get(name) for name in vector], inputs, parts)


def check_symmetry(
    graph: GradientGraph, parameters: Tensors, kinds: frozenset[str], eps: float
) -> None:
    """⟨v, Hu⟩ = ⟨u, Hv⟩ at v = Hu, which exposes most kernels with a wrong second derivative.

    Args:
        kinds: The nodes of the forward graph, for the message.
        eps: The precision that it was computed in.
    """

    def times(vector: Tensors) -> Tensors:
        parts = zip(
            vector.items(), graph.derivative(vector, list(parameters.values())), strict=True
        )
        return {name: torch.zeros_like(x) if part is None else part for (name, x), part in parts}

    def inner(first: Tensors, second: Tensors) -> float:
        return inner_product(first.values(), second.values())

    generator = torch.Generator().manual_seed(0)
    u = {name: noise_like(parameter, generator) for name, parameter in parameters.items()}
    v = times(u)
    largest = max((float(part.abs().max()) for part in v.values() if part.numel()), default=0)
    if not 0 < largest < float("inf"):
        return
    v = {name: part / largest for name, part in v.items()}
    expected, back = inner(v, v) * largest, times(v)
    tolerance = max(1e-4, 3 * eps**0.5) * (expected + inner(back, back) ** 0.5)
    if abs(inner(u, back) - expected) > tolerance:
        suspects = [name for name in kinds if "custom" in name] or kinds - {"AccumulateGrad"}
        raise CamberError(
            "Autograd's Hessian of this model is not symmetric, so some backward is not the "
            "derivative of its forward, or a hook changes gradients. The operations in question "
            f"are: {', '.join(sorted(suspects))}."
        )
