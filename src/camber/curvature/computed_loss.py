"""Hessians of a loss that is already computed.

The graph is the user's, so no kernel can be swapped. One that is known to give a wrong second
derivative is repaired or refused.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import walk
from camber.autograd.modules import without_gradient_hooks
from camber.autograd.trusted import require_third_derivative
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError, InvalidArgument
from camber.base.memory import require_fit
from camber.curvature.guards import differentiating_twice
from camber.linalg.derivatives import differentiable_product


def _as_list(tensors: Tensor | Iterable[Tensor], name: str) -> list[Tensor]:
    found = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not found or not all(isinstance(tensor, Tensor) for tensor in found):
        raise InvalidArgument(
            f"{name} must be a tensor or some tensors, as model.parameters() are."
        )
    return found


def _variables(loss: Tensor, tensors: Any, name: str) -> list[Tensor]:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise InvalidArgument(
            "loss must be a scalar tensor with a graph. Compute it outside no_grad, and do not "
            "detach it."
        )
    found = _as_list(tensors, name)
    for index, tensor in enumerate(found):
        if not tensor.requires_grad:
            raise InvalidArgument(
                f"{name}[{index}] does not require grad. Set that before the loss is computed."
            )
    return found


@contextmanager
def _differentiating(loss: Tensor, tensors: list[Tensor]) -> Iterator[None]:
    """As with an objective, gradient hooks on parameters are not applied."""
    leaves = [tensor for tensor in tensors if tensor.is_leaf]
    with without_gradient_hooks(leaves), differentiating_twice([loss], tensors):
        yield


def hessian_vector_product(
    loss: Tensor,
    params: Tensor | Iterable[Tensor],
    vectors: Tensor | Iterable[Tensor],
    params2: Tensor | Iterable[Tensor] | None = None,
    *,
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """The Hessian times a vector. The loss's graph stays usable.

    Args:
        loss: A scalar with a graph.
        params: Tensors of that graph. An unused one gives zeros.
        vectors: One tensor shaped like each of `params`.
        params2: Differentiate ⟨∇loss, vectors⟩ in these instead: the mixed second derivative.
        create_graph: Make the result differentiable in all that the loss depends on. It is refused
            for operations whose third derivative PyTorch may get wrong, such as a fused layer norm.
            `camber.Hessian` replaces those.

    Returns:
        One tensor for each of `params`, or of `params2`.
        By default it is differentiable in `vectors` alone.
    """
    first, given = _variables(loss, params, "params"), _as_list(vectors, "vectors")
    second = first if params2 is None else _variables(loss, params2, "params2")
    if [vector.shape for vector in given] != [tensor.shape for tensor in first]:
        raise InvalidArgument(
            f"vectors must be shaped like params, {[tuple(t.shape) for t in first]}, not "
            f"{[tuple(v.shape) for v in given]}."
        )
    if create_graph:
        require_third_derivative(walk(loss))
        return tuple(_product(loss, first, second, given, create_graph=True))
    flat = torch.cat([vector.flatten().to(first[0].device) for vector in given])
    forth, back = partial(_multiply, loss, first, second), partial(_multiply, loss, second, first)
    return _shaped_like(second, differentiable_product(forth, back, flat))


def _product(
    loss: Tensor,
    first: list[Tensor],
    second: list[Tensor],
    vectors: Sequence[Tensor],
    *,
    create_graph: bool = False,
) -> list[Tensor]:
    with _differentiating(loss, second), without_gradient_hooks([x for x in first if x.is_leaf]):
        first_derivatives = gradients([loss], first, create_graph=True)
        parts = [vector.to(like) for vector, like in zip(vectors, first, strict=True)]
        return gradients(first_derivatives, second, parts, create_graph=create_graph)


def _multiply(loss: Tensor, first: list[Tensor], second: list[Tensor], flat: Tensor) -> Tensor:
    parts = _product(loss, first, second, _shaped_like(first, flat))
    return torch.cat([part.flatten().to(flat.device) for part in parts])


def _shaped_like(tensors: list[Tensor], flat: Tensor) -> tuple[Tensor, ...]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return tuple(part.view_as(like).to(like) for part, like in zip(parts, tensors, strict=True))


def hessians(loss: Tensor, params: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    """The diagonal blocks of the Hessian: for each tensor p, one of shape `p.shape + p.shape`."""
    tensors = _variables(loss, params, "params")
    _require_room(sum(tensor.numel() * tensor.nbytes for tensor in tensors), tensors)
    with _differentiating(loss, tensors):
        return tuple(_dense(loss, [tensor]).view(tensor.shape * 2) for tensor in tensors)


def exact_hessian(loss: Tensor, tensors: Tensor | Iterable[Tensor]) -> Tensor:
    """The dense Hessian over any tensors of the graph: parameters, inputs or activations.

    Returns:
        A (P, P) matrix, with the tensors flattened in the order given.
    """
    found = _variables(loss, tensors, "tensors")
    _require_room(sum(t.numel() for t in found) * sum(t.nbytes for t in found), found)
    with _differentiating(loss, found):
        return _dense(loss, found)


def _require_room(size: int, tensors: Sequence[Tensor]) -> None:
    require_fit(
        f"The dense Hessian in {sum(tensor.numel() for tensor in tensors):,} entries",
        size,
        "Use hessian_vector_product, or camber.Hessian with an algorithm such as eigh.",
        device=tensors[0].device,
    )


def _dense(loss: Tensor, tensors: list[Tensor]) -> Tensor:
    gradient = torch.cat([g.flatten() for g in gradients([loss], tensors, create_graph=True)])
    matrix = gradient.new_zeros(len(gradient), len(gradient))
    # The user's graph may have hooks that it does not show, so the rows come one at a time.
    for index, row in enumerate(matrix):
        unit = torch.zeros_like(row)
        unit[index] = 1
        torch.cat([g.flatten().to(row) for g in gradients([gradient], tensors, [unit])], out=row)
    if not bool(matrix.isfinite().all()):
        raise CamberError("The Hessian is not finite: the loss has no second derivative here.")
    return matrix
