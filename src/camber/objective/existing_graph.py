"""Second derivatives on a graph that the user built, where no kernel can be swapped beforehand."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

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
    weight = kernels.weight_norm(*inputs, node._saved_dim)  # type: ignore[call-arg, arg-type]
    right = gradients([weight], inputs, cotangents[:1], create_graph=True)
    return tuple(None if old is None else new for old, new in zip(wrong, right, strict=True))


@contextmanager
def second_order_safe(root: Tensor) -> Iterator[None]:
    """Within this, the graph behind `root` gives right second derivatives, or a refusal."""
    graph = walk(root)
    refuse_hidden_graphs(graph)
    with ExitStack() as stack:
        stack.enter_context(recording_gradients())
        try:
            check_existing_functions(graph, root)
            for node, inputs in graph.items():
                if kind(node) == "WeightNormInterface":
                    stack.callback(node.register_hook(partial(_weight_norm_backward, node)).remove)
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
                "The loss's graph has been freed. Call backward(retain_graph=True), or call this first."
            ) from error
