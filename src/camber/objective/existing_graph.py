"""Second derivatives on a graph that the user built, where no kernel can be swapped beforehand."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from camber.base.errors import CamberError
from camber.base.float32 import full_float32
from camber.objective import kernels
from camber.objective.custom_functions import (
    autocast_for_backward,
    check_existing_functions,
    secure_gradients,
)
from camber.objective.isolation import recording_gradients
from camber.objective.nodes import Node, gradients, kind, walk


def _weight_norm(node: Node, v: Tensor, g: Tensor) -> Tensor:
    return kernels.weight_norm(v, g, node._saved_dim)


def _attention(
    node: Node, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
) -> Tensor:
    if node._saved_dropout_p:
        raise CamberError(
            "Fused attention with dropout has no second derivative. Use model.eval(), or compute "
            "the loss under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    if bias is None:
        bias = getattr(node, "_saved_attn_mask", getattr(node, "_saved_attn_bias", None))
    options = {"is_causal": node._saved_is_causal, "scale": node._saved_scale, "enable_gqa": True}
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, bias, **options)


_ATTENTION = (_attention, ("query", "key", "value", "attn_bias"))
_REPAIRS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "WeightNormInterface": (_weight_norm, ("v", "g")),
    "ScaledDotProductFlashAttentionForCpu": _ATTENTION,
    "ScaledDotProductFlashAttention": _ATTENTION,
    "ScaledDotProductEfficientAttention": _ATTENTION,
    "ScaledDotProductCudnnAttention": _ATTENTION,
}
"""A plain formula for a fused node, and the names under which the node saves its inputs."""


def _plain_backward(node: Node, fused: tuple[Any, ...], cotangents: tuple[Any, ...]) -> Any:
    """The same gradients, from the formula whose own derivative is right."""
    if cotangents[0] is None or not any(g is not None and g.requires_grad for g in fused):
        return None
    formula, names = _REPAIRS[kind(node)]
    saved = (getattr(node, f"_saved_{name}") for name in names[: len(fused)])
    inputs = [
        x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        for x in saved
        if x is not None
    ]
    right = gradients([formula(node, *inputs)], inputs, cotangents[:1], create_graph=True)
    return tuple(None if old is None else new for old, new in zip_longest(fused, right))


@contextmanager
def second_order_safe(*roots: Tensor, variables: Iterable[Tensor] = ()) -> Iterator[None]:
    """Within this, the graph behind `roots` gives right second derivatives, or a refusal.

    Args:
        variables: The tensors in which it is differentiated twice. Jacobian products need none.
    """
    graph = walk(*roots)
    secure_gradients(graph)
    with ExitStack() as stack:
        stack.enter_context(full_float32())
        stack.enter_context(autocast_for_backward(graph))
        stack.enter_context(recording_gradients())
        try:
            check_existing_functions(graph, list(variables))
            for node, inputs in graph.items():
                if kind(node) in _REPAIRS:
                    stack.callback(node.register_hook(partial(_plain_backward, node)).remove)
                elif (
                    kind(node) == "NativeLayerNorm" and inputs[2][0] and node._saved_weight is None
                ):
                    raise CamberError(
                        "PyTorch's second derivative of layer_norm with a bias and no weight is "
                        "wrong. Add the bias separately, or use camber.Hessian, which does."
                    )
            yield
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            raise CamberError(
                "The loss's graph is freed. Use backward(retain_graph=True), or call this first."
            ) from error
