"""The user's computed loss, in the form that the engine takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camber.autograd.graph import depends_on
from camber.autograd.tensors import agree, rounding
from camber.base.errors import CamberError
from camber.compat.backpack.recording import Visit
from camber.objective import batches
from camber.objective.losses.base import BlockLoss, Factors, SignedCotangent
from camber.objective.losses.elementwise import SquaredError
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.losses.recognition import Recorder
from camber.objective.losses.softmax import CrossEntropy
from camber.objective.losses.weighted_sum import Term, WeightedSum, joined, joined_owners
from camber.runtime.isolation.runner import Attempt, Runner, spare_from_hooks


class IncomingGradient(GivenLoss):
    """Any loss, of which only the gradient at some outputs is known.

    Args:
        owners: For each output, the sample of each of its rows.
    """

    def __init__(
        self, outputs: list[Tensor], cotangents: list[Tensor], owners: list[Tensor], samples: int
    ) -> None:
        self.output, self._cotangent = joined(outputs), joined(cotangents)
        self.owner, self.samples = joined_owners(outputs, owners), samples

    def gradient(self) -> Tensor:
        return self._cotangent


@dataclass
class ExtendedTerm(Term):
    """The call of an extended loss, whose `total` enters the root with a factor.

    Attributes:
        has_constant_weights: Whether the output is all that requires grad in its scaled Hessian.
    """

    has_constant_weights: bool


def term_of(visit: Visit, cotangent: Tensor, samples: int, leaves: list[Tensor]) -> ExtendedTerm:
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
        loss = known.loss
        loss.samples = samples
        is_constant &= isinstance(loss, SquaredError) or not any(
            t.requires_grad for t in known.others
        )
        divisor = (loss.reduction == "mean" and loss.weight) or 1
        return ExtendedTerm(loss, float(cotangent) / divisor, is_constant)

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
    return ExtendedTerm(general, 1, False)


class ExtendedLosses(WeightedSum):
    """The calls of extended losses, with every factor inside: a sum over the samples."""

    parts: Sequence[ExtendedTerm]

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        """Each call has `count` columns of its own."""
        return self.columns(lambda loss: loss.sampled_sqrt_hessian(count, generator))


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
