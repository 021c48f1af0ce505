"""Second derivatives: the graph of a gradient, and the repairs and checks that keep it right."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from camber.autograd.custom_functions import autocast_for_backward, check_existing_functions
from camber.autograd.dispatch import tensors_in
from camber.autograd.graph import Graph, Node, kind, saved, walk
from camber.autograd.hooks import OwnHook, secure
from camber.autograd.replacements import decompositions
from camber.autograd.tensors import inner_product, noise_like
from camber.autograd.vjp import gradients, vjp
from camber.base.errors import CamberError
from camber.base.float32 import full_float32

Tensors = dict[str, Tensor]

_IS_REPAIRED = "camber.is_repaired"


def recording_gradients() -> AbstractContextManager[Any]:
    """Undoes a surrounding `no_grad` or `inference_mode`."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)  # This also enables gradients.


class SecondDerivative(Protocol):
    def derivative(self, vector: Tensors, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """The derivative of ⟨gradient, vector⟩ in each of `inputs`."""


class GradientGraph:
    """The graph of a vjp in the parameters. Its derivative gives Hessian or Jacobian products."""

    def __init__(self, root: Tensor, cotangent: Tensor, parameters: Tensors) -> None:
        found = vjp([root], list(parameters.values()), [cotangent], create_graph=True)
        self._devices = {name: parameter.device for name, parameter in parameters.items()}
        self._edges = {  # Edges hold the graph without the gradient's values.
            name: get_gradient_edge(gradient)
            for name, gradient in zip(parameters, found, strict=True)
            if gradient is not None and gradient.requires_grad
        }

    def derivative(self, vector: Tensors, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        parts = [aligned(part.to(self._devices[name])) for name, part in vector.items()]
        return vjp([self._edges.get(name) for name in vector], inputs, parts)


def aligned(part: Tensor) -> Tensor:
    """A model may read pairs as complex numbers, which must start at an even place in memory."""
    return part.clone() if part.shape[-1:] == (2,) and part.storage_offset() % 2 else part


def check_symmetry(
    graph: SecondDerivative, parameters: Tensors, suspects: Iterable[str], eps: float
) -> None:
    """Checks ⟨v, Hu⟩ = ⟨u, Hv⟩ at v = Hu, which exposes most wrong second derivatives.

    Args:
        suspects: What the error names as possible causes.
        eps: The precision that the graph was computed in.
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
        raise CamberError(
            "Autograd's Hessian of this model is not symmetric, so some backward is not the "
            "derivative of its forward, or a hook changes gradients. The operations in question "
            f"are: {', '.join(sorted(suspects))}."
        )


def _weight_norm(node: Node, v: Tensor, g: Tensor) -> Tensor:
    return decompositions.weight_norm(v, g, saved(node, "dim"))


def _attention(
    node: Node, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
) -> Tensor:
    if saved(node, "dropout_p"):
        raise CamberError(
            "Fused attention with dropout has no second derivative. Use model.eval(), or compute "
            "the loss under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    if bias is None:
        bias = saved(node, "attn_mask", saved(node, "attn_bias", None))
    options = {"is_causal": saved(node, "is_causal"), "scale": saved(node, "scale")}
    return decompositions.attention(query, key, value, bias, enable_gqa=True, **options)


def _standardised(node: Node, input: Tensor, deviation: str) -> Tensor:
    # The node does not save eps, but the reciprocal deviation that it saved includes it.
    axes = list(range(-len(saved(node, "normalized_shape")), 0))
    centred = input - input.mean(axes, keepdim=True)
    variance = centred.square().mean(axes, keepdim=True)
    return centred * (variance - variance.detach() + saved(node, deviation) ** -2).rsqrt()


def _layer_norm(node: Node, input: Tensor, weight: None, bias: Tensor) -> Tensor:
    return (_standardised(node, input, "result2") + bias).to(input.dtype)


def _norm_gradients(
    norm: Callable[..., Tensor], shape: Any, cotangent: Tensor, input: Tensor, weight: Tensor | None
) -> list[Tensor]:
    """What the backward of `norm(input, weight, bias)` gives. The last two have this `shape`."""
    weight = input.new_ones(shape) if weight is None else weight
    operands = [
        x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        for x in (input, weight, torch.zeros_like(weight))
    ]
    return gradients([norm(*operands)], operands, [cotangent], create_graph=True)


def _layer_norm_backward(
    node: Node, cotangent: Tensor, input: Tensor, mean: Any, rstd: Any, weight: Any, bias: Any
) -> list[Tensor]:
    def norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return _standardised(node, x, "rstd") * scale + shift

    return _norm_gradients(norm, saved(node, "normalized_shape"), cotangent, input, weight)


def _batch_norm_backward(
    node: Node, cotangent: Tensor, input: Tensor, weight: Any, *statistics: Any
) -> list[Tensor]:
    def norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        eps = saved(node, "eps" if kind(node) == "NativeBatchNormBackward" else "epsilon")
        return decompositions.unfused_batch_norm(x, None, None, scale, shift, True, eps=eps)

    return _norm_gradients(norm, input.shape[1], cotangent, input, weight)


def _logcumsumexp(node: Node, input: Tensor) -> Tensor:
    return decompositions.logcumsumexp(input, saved(node, "dim"))


_ATTENTION = (_attention, "query key value attn_bias")
_GPU_BATCH_NORM_BACKWARD = (
    lambda node, input, cotangent, *rest: _batch_norm_backward(node, cotangent, input, *rest),
    "input grad_output weight save_mean save_var reserveSpace",
)
_REPAIRS: dict[str, tuple[Callable[..., Any], str]] = {
    "WeightNormInterface": (_weight_norm, "v g"),
    "Logcumsumexp": (_logcumsumexp, "self"),
    "NativeLayerNorm": (_layer_norm, "input weight bias"),
    "ScaledDotProductFlashAttentionForCpu": _ATTENTION,
    "ScaledDotProductFlashAttention": _ATTENTION,
    "ScaledDotProductEfficientAttention": _ATTENTION,
    "ScaledDotProductCudnnAttention": _ATTENTION,
    # A loss with a gradient penalty holds these. Their second derivative is the norm's third.
    "NativeLayerNormBackward": (_layer_norm_backward, "grad_out input mean rstd weight bias"),
    "NativeBatchNormBackward": (
        _batch_norm_backward,
        "grad_out input weight save_mean save_invstd",
    ),
    "CudnnBatchNormBackward": _GPU_BATCH_NORM_BACKWARD,
    "MiopenBatchNormBackward": _GPU_BATCH_NORM_BACKWARD,
}
"""A plain formula for a fused node, and the names of the node's inputs, in their order."""


def needs_repair(node: Node) -> bool:
    if kind(node) == "NativeLayerNorm":  # Its second derivative is wrong only with a bias alone.
        return node.next_functions[2][0] is not None and saved(node, "weight") is None
    # With its running statistics, a batch norm is right as it is.
    return kind(node) in _REPAIRS and saved(node, "train", True)


def _plain_backward(fused: tuple[Any, ...], cotangents: tuple[Any, ...]) -> Any:
    """A hook that replaces a node's gradients by those of its plain formula."""
    node = torch._C._current_autograd_node()
    if not torch.is_grad_enabled() or all(old is None for old in fused):
        return None
    formula, names = _REPAIRS[kind(node)]
    operands = [saved(node, name, None) for name in names.split()[: len(fused)]]
    operands = [x if x is None or not x.requires_grad else x.view_as(x) for x in operands]
    wanted = [x for x, old in zip(operands, fused, strict=True) if old is not None]
    results = zip(tensors_in(formula(node, *operands)), cotangents, strict=False)
    reached = [None if cotangent is None else result for result, cotangent in results]
    right = iter(gradients(reached, wanted, cotangents[: len(reached)], create_graph=True))
    return tuple(None if old is None else next(right) for old in fused)


def repair(graph: Graph) -> Callable[[], None]:
    """Mends the fused nodes that no override has replaced, as in TorchScript or the user's graph.

    Returns:
        A function that undoes it.
    """
    undo = ExitStack()
    for node in filter(needs_repair, graph):
        if _IS_REPAIRED not in node.metadata:
            node.metadata[_IS_REPAIRED] = True
            undo.callback(node.metadata.pop, _IS_REPAIRED)
            undo.callback(node.register_hook(OwnHook(_plain_backward)).remove)
    return undo.close


@contextmanager
def second_order_safe(*roots: Tensor, variables: Iterable[Tensor] = ()) -> Iterator[None]:
    """Within this, a graph that the user built gives right second derivatives, or a refusal.

    Args:
        variables: The tensors in which it is differentiated twice. Jacobian products need none.
    """
    graph = walk(*roots)
    secure(graph)
    with ExitStack() as stack:
        stack.enter_context(full_float32())
        stack.enter_context(autocast_for_backward(graph))
        stack.enter_context(recording_gradients())
        try:
            check_existing_functions(graph, list(variables))
            stack.callback(repair(graph))
            yield
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                raise CamberError(
                    "A tensor of the loss's graph was written to since, as by an optimizer's step. "
                    "Compute the loss again."
                ) from error
            if "backward through the graph a second time" not in str(error):
                raise
            raise CamberError(
                "The loss's graph is freed. Use backward(retain_graph=True), or call this first."
            ) from error
