"""Results that autograd can differentiate, after `backward(create_graph=True)`.

The values always come from the engine, which builds no graph. Each extension then computes them a
second time with plain, differentiable operations, and that computation lends them its graph. A
result without such a formula raises when it is differentiated, and not before.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd import trusted
from camber.autograd.graph import coarsest_dtype
from camber.autograd.tensors import agree, widened
from camber.base.errors import CamberError
from camber.capture.capture import Capture, Gradients
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.losses import count_by_output
from camber.objective.losses.base import BlockLoss, SignedCotangent
from camber.objective.losses.elementwise import BinaryCrossEntropyWithLogits, SquaredError
from camber.objective.losses.softmax import CrossEntropy
from camber.runtime.micro_batch import MicroBatch


def with_graph_of(value: Tensor, formula: Tensor) -> Tensor:
    """`value`, with the derivative of `formula`."""
    return value + (formula - formula.detach()).to(value) if formula.requires_grad else value


def differentiable(value: Tensor, formula: Tensor, found: BackwardPass, savefield: str) -> Tensor:
    """`with_graph_of` for a result. It refuses a second derivative that would be wrong."""
    result = with_graph_of(value, formula)
    if result.requires_grad and (norms := trusted.fused_norms(found.after_parameters)):
        # The result is a first derivative of the model, so its second is the model's third.
        root, doubt = found.root, trusted.doubt_of_third(norms)
        message = f"`{savefield}` cannot be differentiated twice. {doubt}"
        result.register_hook(
            lambda g: g + _Refusal.apply(message, root).to(g) if torch.is_grad_enabled() else None
        )
    return result


def refusing(value: Tensor, found: BackwardPass, savefield: str, reason: str) -> Tensor:
    """`value`, which raises if it is differentiated in anything that the pass depends on."""
    message = f"`{savefield}` cannot be differentiated. {reason} Detach it to use its value."
    return value + _Refusal.apply(message, found.root, *found.variable_cotangents).to(value)


class _Refusal(torch.autograd.Function):
    """A zero that depends on some tensors."""

    @staticmethod
    def forward(ctx: Any, message: str, *tensors: Tensor) -> Tensor:
        ctx.message = message
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> NoReturn:
        raise CamberError(ctx.message)


def reproduces(formula: Tensor, value: Tensor, found: BackwardPass) -> bool:
    """Whether a formula that covers only the usual cases has given the engine's value."""
    return agree(value, formula, torch.finfo(coarsest_dtype(found.graph)).eps ** 0.5)


def require_third_derivative(found: BackwardPass) -> None:
    trusted.require_third_derivative(found.after_parameters)


def loss_gradients(found: BackwardPass) -> Gradients:
    """The per-sample gradients gₙ. A parameter that only a penalty reads is left out."""
    micro_batch = found.micro_batch(found.incoming_gradient(create_graph=True))
    return _capture(found, micro_batch, 1).with_graph(micro_batch.loss.gradient())


def ggn_roots(found: BackwardPass, draws: int | None) -> Iterator[tuple[int, Gradients]]:
    """For each column of the loss Hessian's square root, its sign and its per-sample vjps.

    Args:
        draws: The number of Monte-Carlo samples, which are those that the engine has drawn. They
            count as constants. `None` stands for the exact square root.
    """
    terms = found.loss.parts
    if not all(term.has_constant_weights for term in terms):
        raise CamberError("A factor, a weight or a soft target of the loss requires grad.")
    micro_batch = found.micro_batch(found.loss)
    capture = _capture(found, micro_batch, sum(draws or count_by_output(t.loss) for t in terms))
    generator = micro_batch.generator()
    for sign, column in found.loss.columns(lambda loss: _columns(loss, draws, generator)):
        yield sign, capture.with_graph(column)


def _capture(found: BackwardPass, micro_batch: MicroBatch, cotangents: int) -> Capture:
    capture = Capture(micro_batch, found.parameters, found.job.workspace)
    is_slow = any(map(capture.needs_own_passes, found.parameters))
    require_room(found, cotangents * (found.samples if is_slow else 1))
    return capture


def require_room(found: BackwardPass, passes: int) -> None:
    """Each backward pass with `create_graph` leaves a graph about as large as the model's."""
    entries = passes * found.graph_bytes // found.job.like.element_size()
    found.job.require_fit(f"The graph of {passes:,} backward passes", entries, "Use fewer samples.")


def _columns(
    loss: BlockLoss, draws: int | None, generator: torch.Generator
) -> Iterator[SignedCotangent]:
    """The columns of one loss, as functions of its output."""
    if isinstance(loss, CrossEntropy):
        return _softmax_columns(loss, draws, generator)
    columns = loss.sqrt_hessian() if draws is None else loss.sampled_sqrt_hessian(draws, generator)
    if isinstance(loss, SquaredError):
        return columns
    if isinstance(loss, BinaryCrossEntropyWithLogits):
        # A column is proportional to √(σ(z) σ(−z)). This ratio is one, and has that derivative.
        logits = widened(loss.output)
        log_root = (F.logsigmoid(logits) + F.logsigmoid(-logits)) / 2
        ratio = (log_root - log_root.detach()).exp()
        return ((sign, column * ratio) for sign, column in columns)
    raise CamberError(
        "camber differentiates the Hessians of CrossEntropyLoss, NLLLoss, MSELoss and "
        'BCEWithLogitsLoss, with the reduction "mean" or "sum", and of no other loss.'
    )


def _softmax_columns(
    loss: CrossEntropy, draws: int | None, generator: torch.Generator
) -> Iterator[SignedCotangent]:
    """√p_c (e_c − p) for each class c, or p − e_y for each drawn label y."""
    logits = widened(loss.output).reshape(*loss.output.shape[:2], -1).mT  # (R, T, C)
    log_p = logits.masked_fill(~loss.curved()[..., None], 0).log_softmax(-1)
    p = log_p.exp()
    if draws is None:
        units: Sequence[Tensor] = torch.eye(p.shape[-1], dtype=p.dtype, device=p.device).unbind()
        roots = ((log_p[..., c, None] / 2).exp() * (unit - p) for c, unit in enumerate(units))
        yield from loss.columns((loss.scale, root) for root in roots)
        return
    for sign, column in loss.sampled_sqrt_hessian(draws, generator):
        root = (sign * loss.scale / draws).clamp(min=0).sqrt()
        yield sign, with_graph_of(column, loss.as_output(root[..., None] * p))
