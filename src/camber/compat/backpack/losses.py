"""The user's computed loss, in the form that the engine takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from camber.autograd.graph import depends_on
from camber.autograd.hooks import before_hooks
from camber.autograd.tensors import agree, rounding
from camber.base.errors import CamberError
from camber.compat.backpack.recording import Visit
from camber.objective import batches
from camber.objective.losses.base import BatchLoss, BlockLoss, Factors, SignedCotangent
from camber.objective.losses.elementwise import SquaredError
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.losses.recognition import Recorder
from camber.objective.losses.softmax import CrossEntropy
from camber.runtime.isolation.runner import Attempt, Runner, spare_from_hooks


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor as it is, or the entries of several in a row."""
    return tensors[0] if len(tensors) == 1 else torch.cat([t.flatten() for t in tensors])


def _joined_owners(outputs: Sequence[Tensor], owners: Sequence[Tensor]) -> Tensor:
    if len(outputs) == 1:
        return owners[0]
    pairs = zip(outputs, owners, strict=True)
    return torch.cat([owner.repeat_interleave(output[0].numel()) for output, owner in pairs])


class IncomingGradient(GivenLoss):
    """Any loss, of which only the gradient at some outputs is known.

    Args:
        owners: For each output, the sample of each of its rows.
    """

    def __init__(
        self, outputs: list[Tensor], cotangents: list[Tensor], owners: list[Tensor], samples: int
    ) -> None:
        self.output, self._cotangent = joined(outputs), joined(cotangents)
        self.owner, self.samples = _joined_owners(outputs, owners), samples

    def gradient(self) -> Tensor:
        return self._cotangent


@dataclass
class Term:
    """The call of an extended loss, whose `total` enters the root with a factor.

    Attributes:
        has_constant_weights: Whether the output is all that requires grad in its scaled Hessian.
    """

    loss: BlockLoss
    factor: float
    has_constant_weights: bool


def term_of(visit: Visit, cotangent: Tensor, samples: int, leaves: list[Tensor]) -> Term:
    """Evaluates a recorded loss again, now term by term.

    Args:
        cotangent: The root's derivative in the loss's value.
    """
    assert visit.arguments is not None
    (args, kwargs), label = visit.arguments, type(visit.module).__name__
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
    if not args or any(depends_on(t, leaves) for t in batches.tensors([args[1:], kwargs])):
        raise CamberError(
            f"The parameters reach {label} other than through its first argument, so there is no "
            "output at which to split the GGN. Detach the target."
        )
    is_constant, cotangent = not cotangent.requires_grad, cotangent.detach()
    runner, recorders = Runner([visit.module], dict(visit.module.named_parameters()), None), []

    def run_loss(outputs: Any) -> Tensor:
        def attempt_loss(attempt: Attempt) -> Tensor:
            recorders.append(Recorder())
            attempt.overrides |= recorders[-1].overrides()
            spare_from_hooks(attempt, batches.tensors(outputs))
            return visit.module.forward(outputs, *args[1:], **kwargs)

        return runner.run(attempt_loss, None, 2).result

    value = run_loss(args[0])
    recorded = visit.results[0].detach()
    tolerance = max(rounding(t.dtype) for t in batches.tensors(args[0]) if t.is_floating_point())
    if recorded.isfinite().all() and not agree(recorded, value, max(tolerance, 1e-4)):
        raise CamberError(
            f"{label} gives another value now than in the forward pass. Do not change it or its "
            "arguments before backward(), and draw no random numbers in it."
        )
    known = recorders[-1].source_of(value)
    if known is not None:
        loss = known[0]
        loss.samples = samples
        is_constant &= isinstance(loss, SquaredError) or not any(t.requires_grad for t in known[1])
        divisor = (loss.reduction == "mean" and loss.weight) or 1
        return Term(loss, float(cotangent) / divisor, is_constant)

    def evaluate(outputs: Any, target: None) -> tuple[Tensor, None]:
        return (run_loss(outputs) * cotangent).sum(), None

    general = GeneralLoss(
        evaluate, (args[0], None), samples, (value * cotangent).sum(), None, leaves
    )
    general.weigh("sum", 1)
    if general.coupling:
        raise CamberError(
            f"{label} compares or normalises across the samples, so its curvature cannot be split "
            "by sample. Use the products of camber.GGN or camber.Hessian."
        )
    return Term(general, 1, False)


class WeightedSum(BatchLoss):
    """The calls of extended losses, with every factor inside: a sum over the samples."""

    def __init__(self, parts: list[Term]) -> None:
        self.parts, self.samples = parts, parts[0].loss.samples
        outputs = [term.loss.output for term in parts]
        self.output = joined(outputs)
        self.owner = _joined_owners(outputs, [term.loss.owners() for term in parts])

    def gradient(self) -> Tensor:
        return joined([term.factor * term.loss.gradient() for term in self.parts])

    def start(self, *, differentiable: bool = False) -> tuple[Tensor, Tensor]:
        derivatives = []
        for term in self.parts:
            root, gradient = term.loss.start(differentiable=differentiable)
            if root is not term.loss.output:
                gradient = _loss_gradient(term.loss, root)
            derivatives.append(term.factor * gradient)
        return self.output, joined(derivatives)

    def sample_totals(self) -> Tensor:
        return torch.stack([t.factor * t.loss.sample_totals() for t in self.parts]).sum(0)

    def _split(self, tensor: Tensor) -> Iterator[tuple[Term, Tensor]]:
        pieces = tensor.flatten().split([term.loss.output.numel() for term in self.parts])
        for term, piece in zip(self.parts, pieces, strict=True):
            yield term, piece.view(term.loss.output.shape)

    def hessian_times(self, tangent: Tensor) -> Tensor:
        return joined([t.factor * t.loss.hessian_times(part) for t, part in self._split(tangent)])

    def sum_by_term(self, entries: Tensor) -> Tensor:
        return joined([t.loss.sum_by_term(x).expand_as(x) for t, x in self._split(entries)])

    def columns(
        self, of_loss: Callable[[BlockLoss], Iterator[SignedCotangent]]
    ) -> Iterator[SignedCotangent]:
        """Each loss's own columns in turn, scaled, with zeros at the other outputs."""
        for term in self.parts:
            for sign, column in of_loss(term.loss):
                scaled = column * abs(term.factor) ** 0.5
                parts = [
                    scaled if other is term else torch.zeros_like(other.loss.output)
                    for other in self.parts
                ]
                yield (sign if term.factor >= 0 else -sign), joined(parts)

    def sqrt_hessian(self) -> Iterator[SignedCotangent]:
        return self.columns(lambda loss: loss.sqrt_hessian())

    def column_count(self) -> int:
        return sum(term.loss.column_count() for term in self.parts)

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        return self.columns(lambda loss: loss.sampled_sqrt_hessian(count, generator))


def _loss_gradient(loss: BlockLoss, total: Tensor) -> Tensor:
    """∂total/∂output, with a graph."""
    if isinstance(loss, GeneralLoss):  # Its graph starts at separate outputs, not the joined one.
        total = loss.evaluate(*loss.arguments_at(loss.output))[0]
    gradient = before_hooks(total, [get_gradient_edge(loss.output)], create_graph=True)[0]
    return torch.zeros_like(loss.output) if gradient is None else gradient


def roots_by_output(loss: BlockLoss) -> Iterator[SignedCotangent]:
    """One column for each output: √p_c (e_c − p) for a softmax, where C − 1 would do."""
    if not isinstance(loss, CrossEntropy):
        return loss.sqrt_hessian()
    p = loss.probabilities

    def factors() -> Factors:
        for c in range(p.shape[-1]):
            vectors = -p
            vectors[..., c] = 0
            vectors[..., c] = -vectors.sum(-1)
            yield loss.scale * p[..., c], vectors

    return loss.columns(factors())


def count_by_output(loss: BlockLoss) -> int:
    """How many columns `roots_by_output` gives."""
    if not isinstance(loss, CrossEntropy):
        return loss.column_count()
    return loss.turn_count() * loss.output.shape[1]
