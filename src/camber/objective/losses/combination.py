"""A model's own loss that is a linear combination of known losses, as with several heads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from camber.autograd.graph import (
    REARRANGEMENTS,
    coarsest_dtype,
    downstream,
    find_consumers,
    kind,
    walk,
)
from camber.autograd.hooks import has_node_hook, has_tensor_hook
from camber.autograd.tensors import widened
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.objective.losses.base import (
    Factors,
    KnownLoss,
    SignedCotangent,
    folded_owner,
    signed_roots,
)
from camber.objective.losses.elementwise import ElementwiseLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.losses.recognition import LossCall
from camber.objective.losses.weighted_sum import Term, WeightedSum

_ARITHMETIC = REARRANGEMENTS.union(
    "Add Cat Div Dot Index MaskedFill MaskedSelect Mean Mul Neg Rsub Stack Sub Sum Where".split()
)
_REST = "the loss has a term that no known loss gave, such as a router's auxiliary loss"


class LinearForm(NamedTuple):
    """A value as Σ slope · call, plus a `rest` if there is one.

    A call with `reduction="none"` has a slope for each of its terms.
    """

    calls: list[LossCall]
    slopes: list[Tensor]
    rest: Tensor | None

    @property
    def coefficients(self) -> tuple[float, ...] | None:
        """The slopes, if each call has just one."""
        return None if any(x.ndim for x in self.slopes) else tuple(map(float, self.slopes))

    def divisor(self) -> float:
        """If the first call's terms are averaged by hand, a fixed multiple of their number."""
        largest = float(self.slopes[0].abs().max())
        return 1 / largest if largest > 0 else 0  # A mean over nothing gives NaN.


def linear_form(value: Tensor, calls: Sequence[LossCall], *, has_hooks: bool) -> LinearForm | None:
    """Reads the graph between the calls and the scalar `value`. `None` if that is not linear."""
    graph = walk(value)
    calls = [call for call in calls if call.anchor.grad_fn in graph]
    anchors = {call.anchor.grad_fn for call in calls}
    tail = downstream(find_consumers(graph), anchors)
    if not calls or any(kind(node) not in _ARITHMETIC for node in tail):
        return None
    if has_hooks and any(has_node_hook(n) or has_tensor_hook(GradientEdge(n, 0)) for n in tail):
        return None
    slopes = gradients([value], [call.anchor for call in calls], create_graph=True)
    if any(slope.requires_grad for slope in slopes):  # A product of losses, or a learned weight.
        return None
    terms = torch.stack(
        [(c * call.anchor).sum().to(value) for c, call in zip(slopes, calls, strict=True)]
    )
    rest, inside = value - terms.sum(), tail | anchors | {None}
    # A rest without a graph changes the value alone, so it may be left out if it is only rounding.
    noise = 4 * len(tail) * torch.finfo(coarsest_dtype(tail)).eps * terms.detach().abs().sum()
    has_graph = any(source not in inside for node in tail for source, _ in graph[node])
    has_rest = has_graph or bool(rest.detach().abs() > noise)
    return LinearForm(calls, slopes, rest if has_rest else None)


class _Share(ElementwiseLoss):
    """A scalar as an output, of which each sample has an equal share. It adds no curvature."""

    def __init__(self, value: Tensor, samples: int) -> None:
        shares = (value / samples).expand(samples)
        super().__init__(shares, shares * 1)
        self.samples, self.owner = samples, folded_owner(shares, samples)

    def second_derivative(self, output: Tensor) -> Tensor:
        return output.new_zeros(())


class _Weighted(KnownLoss):
    """A known loss whose terms are multiplied by constants, such as a mask."""

    def __init__(self, loss: KnownLoss, weights: Tensor) -> None:
        values = torch.where(weights == 0, 0, weights * loss.values)
        super().__init__(loss.output, values, 1, float(weights.count_nonzero()))
        self.samples, self.owner, self.reduction, self._loss = loss.samples, loss.owner, "sum", loss
        is_by_class = weights.ndim < loss.output.ndim
        self._weights = widened(weights[:, None] if is_by_class else weights)

    accepts = staticmethod(ElementwiseLoss.accepts)

    def gradient(self) -> Tensor:
        return self._weights * self._loss.gradient()

    def hessian_times(self, tangent: Tensor) -> Tensor:
        return self._weights * self._loss.hessian_times(tangent)

    def factors(self) -> Factors:
        return (
            (scale * self._weights.reshape(scale.shape), f) for scale, f in self._loss.factors()
        )

    def rank(self) -> int:
        return self._loss.rank()

    def curved(self) -> Tensor:
        return self._loss.curved() & (self._weights.reshape(len(self.output), -1) != 0)

    def as_output(self, blocks: Tensor) -> Tensor:
        return self._loss.as_output(blocks)

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        roots = list(signed_roots(self._weights))
        for sign, column in self._loss.sampled_sqrt_hessian(count, generator):
            yield from ((sign * own, column * root) for own, root in roots)

    def sum_by_term(self, entries: Tensor) -> Tensor:
        return self._loss.sum_by_term(entries)


class Combination(WeightedSum):
    """`weigh` must be called before it is used.

    The rest is in the loss, its gradient and its Hessian, and not in the GGN.

    Args:
        value: The model's loss, as a function that `Weighting` can check.
        splits_rest: Whether the rest is split over the samples. If not, it is a `bypass`.

    Attributes:
        losses: The calls of known losses, with their samples set.
    """

    def __init__(self, form: LinearForm, value: GivenLoss, *, splits_rest: bool) -> None:
        self.form, self.as_function = form, value
        pairs = list(zip(form.calls, form.slopes, strict=True))
        self.losses = [_Weighted(call.loss, x) if x.ndim else call.loss for call, x in pairs]
        self._coefficients = [1.0 if x.ndim else float(x) for x in form.slopes]
        parts = [Term(loss, 1) for loss in self.losses]
        is_split = form.rest is not None and splits_rest
        if form.rest is not None and is_split:
            parts.append(Term(_Share(form.rest, value.samples), 1))
        in_order = all(not call.picked and call.loss.owner is not None for call in form.calls)
        super().__init__(parts, in_order=in_order)
        self.bypass = form.rest is not None and not is_split
        if is_split:
            self.coupling = _REST
            marks = [
                torch.full_like(t.loss.output, t is parts[-1], dtype=torch.bool) for t in parts
            ]
            self.shared = self._join(marks)

    @property
    def counts(self) -> list[float]:
        """What each call divides by. That is 1 for a sum."""
        return [float(x.weight) if x.reduction == "mean" else 1.0 for x in self.losses]

    def weigh(self, reduction: str, weight: float, units: Sequence[float] | None = None) -> None:
        """Sets `total`.

        Args:
            units: The factor on each call's total, beside its coefficient. The rest is weighted
                as the first call is. By default the whole value is a mean over `weight`, or a sum.
        """
        super().weigh(reduction, weight)
        self.terms, counts = sum(loss.terms for loss in self.losses), self.counts
        scale = units[0] * counts[0] if units else weight if reduction == "mean" else 1
        units = units or [scale / (count or 1) for count in counts]
        factors = [c * unit for c, unit in zip(self._coefficients, units, strict=True)]
        for term, factor in zip(self.parts, [*factors, scale], strict=False):
            term.factor = factor
        totals = [term.factor * term.loss.total for term in self.parts]
        totals += [scale * self.form.rest] if self.bypass and self.form.rest is not None else []
        self.total, self.as_function = sum(totals[1:], totals[0]), None

    def require_no_bypass(self) -> None:
        if self.bypass:
            raise CamberError(
                "Per-sample results are not defined, as the samples may affect each other: "
                f'{_REST}. Pass coupled="approximate" to split the gradient by row.'
            )
