"""Second derivatives on a graph that the user built, where no kernel can be swapped beforehand."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from camber.base.errors import CamberError
from camber.objective import kernels
from camber.objective.custom_functions import check_existing_functions, refuse_hidden_graphs
from camber.objective.isolation import recording_gradients
from camber.objective.nodes import Node, gradients, kind, walk


def _weight_norm_backward(node: Node, wrong: tuple[Any, ...], cotangents: tuple[Any, ...]) -> Any:
    """The same gradients, from the formula whose own derivative is right."""
    if cotangents[0] is None or not any(g is not None and g.requires_grad for g in wrong):
        return None
    inputs = [node._saved_v, node._saved_g]
    inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    weight = kernels.weight_norm(inputs[0], inputs[1], node._saved_dim)
    right = gradients([weight], inputs, cotangents[:1], create_graph=True)
    return tuple(None if old is None else new for old, new in zip(wrong, right, strict=True))


def _attention_backward(node: Node, fused: tuple[Any, ...], cotangents: tuple[Any, ...]) -> Any:
    """The same gradients, from the unfused kernel, which has a second derivative."""
    if cotangents[0] is None or not any(g is not None and g.requires_grad for g in fused):
        return None
    inputs = [node._saved_query, node._saved_key, node._saved_value]
    inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    query, key, value = inputs
    options = {"is_causal": node._saved_is_causal, "scale": node._saved_scale, "enable_gqa": True}
    with sdpa_kernel(SDPBackend.MATH):
        output = F.scaled_dot_product_attention(query, key, value, node._saved_attn_mask, **options)
    right = gradients([output], inputs, cotangents[:1], create_graph=True)
    return tuple(None if old is None else new for old, new in zip(fused, right, strict=True))


_REPAIRS = {
    "WeightNormInterface": _weight_norm_backward,
    "ScaledDotProductFlashAttentionForCpu": _attention_backward,
}


@contextmanager
def second_order_safe(*roots: Tensor) -> Iterator[None]:
    """Within this, the graph behind `roots` gives right second derivatives, or a refusal."""
    graph = walk(*roots)
    refuse_hidden_graphs(graph)
    with ExitStack() as stack:
        stack.enter_context(recording_gradients())
        try:
            check_existing_functions(graph, roots[0])
            for node, inputs in graph.items():
                if kind(node) in _REPAIRS:
                    stack.callback(node.register_hook(partial(_REPAIRS[kind(node)], node)).remove)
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
