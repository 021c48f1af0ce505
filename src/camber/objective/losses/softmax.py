"""Cross-entropy and the negative log-likelihood.

A term is −Σ_c q_c log p_c with p = softmax(z), and its Hessian is (Σ q)(diag p − ppᵀ). No formula
here subtracts from 1, so all stay accurate, and positive semi-definite, at confident predictions.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.replacements.chunks import by_rows
from camber.autograd.replacements.overrides import is_transformed
from camber.autograd.tensors import summing_dtype, uniform, widened
from camber.objective.losses.base import (
    Factors,
    KnownLoss,
    SignedCotangent,
    draw_counts,
    signed_roots,
)
from camber.objective.losses.links import log_probabilities

_CPU_CHUNK, _CHUNK = 2**21, 2**25  # The most logits that are worked on at once.


class GradientOf(torch.autograd.Function):
    """The loss gradient as a function of the logits, with the closed-form Hessian as derivative."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: Any) -> Tensor:
        ctx.loss = loss
        return loss.gradient().to(logits.dtype)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor, None]:
        return ctx.loss.hessian_times(tangent), None


class CrossEntropy(KnownLoss):
    """`F.cross_entropy`, with the classes on axis 1."""

    def __init__(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> None:
        wide = widened(input.new_empty(0))
        self.class_weights = None if weight is None else weight.to(wide)
        self.smoothing, self.soft = label_smoothing, target.is_floating_point()
        step = max((_CPU_CHUNK if input.is_cpu else _CHUNK) // input.shape[1:].numel(), 1)
        self._rows = [slice(start, start + step) for start in range(0, len(input), step)]
        terms_of = partial(self._values, self.class_weights, label_smoothing, ignore_index)
        if len(self._rows) > 4 and not (
            is_transformed() or (weight is not None and weight.requires_grad)
        ):
            values = by_rows(terms_of, self._rows, input, target)  # This saves no log-softmax.
        else:
            values, self._rows = terms_of(input, target), [slice(None)]
        if self.soft:
            self.target = self._as_blocks(target.detach().to(wide))
            super().__init__(input, values, values.numel(), values.numel())
            return
        target = target.reshape(len(input), -1).long()
        self.counted = target != ignore_index
        self.target = target * self.counted
        self.target_weights = self.counted.to(wide.dtype)
        terms = count = float(self.counted.sum())
        if self.class_weights is not None:
            self.target_weights *= self.class_weights.detach()[self.target]
            count = float(self.target_weights.sum())
        self._has_ignored = terms < self.counted.numel()
        super().__init__(input, values, count, terms)

    @staticmethod
    def accepts(input: Tensor, target: Tensor) -> bool:
        return input.ndim > 1 and input.numel() > 0

    @staticmethod
    def _values(
        weight: Any, smoothing: float, ignored: int, input: Tensor, target: Tensor
    ) -> Tensor:
        options: Any = {"ignore_index": ignored, "label_smoothing": smoothing}
        return F.cross_entropy(widened(input), target, weight, reduction="none", **options)

    def chunks(self) -> Iterator[tuple[slice, "CrossEntropy"]]:
        """A few rows at a time, each with a loss that serves for its derivatives in the output."""
        if len(self._rows) == 1:
            yield slice(None), self
            return
        by_row = ["output", "target", "scale", *([] if self.soft else ["counted"])]
        for rows in self._rows:
            part = object.__new__(type(self))
            vars(part).update({name: getattr(self, name).detach()[rows] for name in by_row})
            part.class_weights, part.smoothing = self.class_weights, self.smoothing
            part.soft, part._has_ignored, part._rows = self.soft, not self.soft, [slice(None)]
            yield rows, part

    def _from_chunks(self, compute: Callable[[slice, "CrossEntropy"], Tensor]) -> Tensor:
        """A tensor like the output, beside which nothing as large is made."""
        if len(self._rows) == 1:
            return compute(slice(None), self)
        whole = self.output.new_empty(self.output.shape, dtype=summing_dtype([self.output.dtype]))
        for rows, part in self.chunks():
            whole[rows] = compute(rows, part)
        return whole

    @staticmethod
    def _as_blocks(tensor: Tensor) -> Tensor:
        return tensor.reshape(*tensor.shape[:2], -1).mT

    def as_output(self, blocks: Tensor) -> Tensor:
        return blocks.mT.reshape(self.output.shape)

    @cached_property
    def probabilities(self) -> Tensor:
        """(R, T, C)."""
        return self._softmax()

    def _softmax(self) -> Tensor:
        found = widened(self._as_blocks(self.output.detach())).softmax(-1)
        if not self.soft and self._has_ignored:
            found.masked_fill_(~self.counted[..., None], 1 / found.shape[-1])  # Those may be NaN.
        return found

    @cached_property
    def _likeliest(self) -> Tensor:
        return self.probabilities.max(-1, keepdim=True).indices

    @cached_property
    def _spread_mass(self) -> Tensor | None:
        """The part of q that is not on a hard target, broadcastable to (R, T, C)."""
        classes = self.output.shape[1]
        if self.soft:
            mass = (1 - self.smoothing) * self.target + self.smoothing / classes
        elif self.smoothing:
            each = self.counted.to(summing_dtype([self.output.dtype])) * (self.smoothing / classes)
            mass = each[..., None].expand(-1, -1, classes)
        else:
            return None
        return mass if self.class_weights is None else mass * self.class_weights.detach()

    @cached_property
    def scale(self) -> Tensor:
        """(R, T) Σ q."""
        if self._spread_mass is None:
            return self.target_weights
        on_target = 0 if self.soft else (1 - self.smoothing) * self.target_weights
        return self._spread_mass.sum(-1) + on_target

    @staticmethod
    def _balanced(blocks: Tensor, at: Tensor) -> Tensor:
        """Sets the entries `at` so that blocks sum to zero, which avoids computing p − 1."""
        return blocks.scatter_(-1, at, -blocks.scatter_(-1, at, 0).sum(-1, keepdim=True))

    def gradient(self) -> Tensor:
        return self._from_chunks(lambda rows, part: part._gradient())

    def _gradient(self) -> Tensor:
        blocks = self._softmax().mul_(self.scale[..., None])  # In place, as it can be huge.
        if self._spread_mass is not None:
            blocks -= self._spread_mass
        at = self._likeliest if self.soft else self.target[..., None]
        return self.as_output(self._balanced(blocks, at))

    def start(self, *, differentiable: bool = False) -> tuple[Tensor, Tensor]:
        if differentiable:
            return self.output, GradientOf.apply(self.output, self)
        return super().start()

    def hessian_times(self, tangent: Tensor) -> Tensor:
        return self._from_chunks(lambda rows, part: part._hessian_times(tangent[rows]))

    def _hessian_times(self, tangent: Tensor) -> Tensor:
        blocks, p = self._as_blocks(tangent), self.probabilities
        weighted = (blocks - blocks.gather(-1, self._likeliest)).to(p.dtype).mul_(p)
        weighted.addcmul_(p, weighted.sum(-1, keepdim=True), value=-1)
        return self.as_output(weighted.mul_(self.scale[..., None]))

    def rank(self) -> int:
        return self.output.shape[1] - 1

    def curved(self) -> Tensor:
        return self.scale != 0

    def factors(self) -> Factors:
        """The LDLᵀ factors of diag p − ppᵀ (Tanabe and Sagae 1992)."""
        p = self.probabilities
        classes = torch.arange(p.shape[-1], device=p.device)
        tails = p.flip(-1).cumsum(-1).flip(-1).clamp_(min=torch.finfo(p.dtype).tiny)
        scales = (self.scale[..., None] * p).div_(tails)[..., :-1].mul_(tails[..., 1:])
        for j in range(self.rank()):
            yield (
                scales[..., j],
                torch.where(classes > j, p / -tails[..., j + 1, None], classes == j),
            )

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        """The gradients at labels drawn from p."""

        def columns(level: Tensor, root: Tensor, rows: slice, part: CrossEntropy) -> Tensor:
            """k columns, one behind the other along axis 0, for (R, T, k) levels."""
            threshold = (level[rows] * part._cumulative[..., -1:]).contiguous()
            labels = torch.searchsorted(part._cumulative, threshold, right=True)
            blocks = root[rows, :, None].expand(level.shape[2], -1, -1, -1) * part.probabilities
            blocks = self._balanced(blocks, labels.clamp_(max=self.rank()).movedim(2, 0)[..., None])
            return blocks.mT.reshape(-1, *part.output.shape[1:])

        # Only class weights and soft targets can be negative, and a look would wait for the device.
        is_plain = self.class_weights is None and not self.soft
        share = self.scale / count
        roots = [(1, share.sqrt())] if is_plain else list(signed_roots(share))
        for together in draw_counts(count, self.output) if len(self._rows) == 1 else [1] * count:
            level = uniform((together, *self.scale.shape), self.scale, generator).movedim(0, 2)
            for sign, root in roots:
                drawn = self._from_chunks(partial(columns, level, root)).split(len(self.output))
                yield from ((sign, column) for column in drawn)

    @cached_property
    def _cumulative(self) -> Tensor:
        return self.probabilities.cumsum(-1).contiguous()

    def sum_by_term(self, entries: Tensor) -> Tensor:
        return entries.sum(1, keepdim=True)


class NegativeLogLikelihood(CrossEntropy):
    """`F.nll_loss`, which is linear in its input.

    If that input is a log-softmax y, the link counts as part of the loss. As softmax(y) = p, and
    the link's Jacobian leaves diag p − ppᵀ unchanged, the GGN is that of the cross-entropy at y.
    """

    @staticmethod
    def _values(
        weight: Any, smoothing: float, ignored: int, input: Tensor, target: Tensor
    ) -> Tensor:
        return F.nll_loss(widened(input), target, weight, ignore_index=ignored, reduction="none")

    @cached_property
    def scale(self) -> Tensor:
        normalised = log_probabilities(self.output, 1).reshape(self.counted.shape)
        follows_link = bool(normalised[self.counted].all())
        return self.target_weights * follows_link

    gradient = KnownLoss.gradient
    start = KnownLoss.start
