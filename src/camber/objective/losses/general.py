"""Any other loss, through its own derivatives in the output."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.objective import batches
from camber.objective.custom_functions import check_custom_functions
from camber.objective.losses.base import BlockLoss, Factors, folded_owner, stacks
from camber.objective.nodes import depends_on, gradients, walk
from camber.objective.precision import agree, noise_like, rounding, uniform, widened

Evaluate = Callable[[Any, Any], tuple[Tensor, float | None]]
"""(output, target) -> the loss, and what a known mean inside it divides by."""


def _floating(tree: Any) -> list[Tensor]:
    return [tensor for tensor in batches.tensors(tree) if tensor.is_floating_point()]


def as_one_tensor(outputs: Any, samples: int) -> Tensor:
    """Several outputs side by side as (N, C), or as one row if they are not all by sample."""
    parts = _floating(outputs)
    if not parts:
        raise CamberError(
            f"The output, a {type(outputs).__name__}, holds no floating-point tensor. Have "
            "`forward` return (output, target) with a tensor, or tensors, as the output."
        )
    if len(parts) == 1 and parts[0].ndim > 0:
        return parts[0]
    by_sample = all(part.ndim > 0 and len(part) % samples == 0 for part in parts)
    return torch.cat([part.reshape(samples if by_sample else 1, -1) for part in parts], 1)


class GeneralLoss(BlockLoss):
    """A scalar function of the output. `weigh` must be called before it is used.

    Args:
        evaluate: The function.
        outputs: Its first argument: a tensor, or any nesting of tensors.
        value: Its result, with the model's graph.
        hint: What a known mean inside it divided by.
    """

    def __init__(
        self,
        evaluate: Evaluate,
        outputs: Any,
        target: Any,
        samples: int,
        value: Tensor,
        hint: float | None,
        parameters: list[Tensor],
    ) -> None:
        self.evaluate, self.outputs, self.target = evaluate, outputs, target
        self.samples, self.value, self.hint = samples, value, hint
        self.output = as_one_tensor(outputs, samples)
        self.owner = folded_owner(self.output, samples)
        self.leaf = self.output.detach().requires_grad_()
        self._local = self._value_at(self.leaf)
        self.bypass = depends_on(self._local, parameters)
        self.link: Callable[[Tensor], Tensor] | None = None
        self.sample_total: Callable[[int], Tensor] | None = None

    def weigh(self, reduction: str, weight: float) -> None:
        self.reduction, self.weight, self.terms = reduction, weight, weight
        self._factor = weight if reduction == "mean" else 1
        # A mean over nothing is NaN, and stands for a sum of nothing.
        self.total = widened(self.value) * self._factor if weight else self.leaf.new_zeros(())

    @property
    def end(self) -> Tensor:
        return self.value

    def rebuild(self, output: Tensor) -> Any:
        """The user's nesting of outputs, cut from a tensor like `output`."""
        parts = _floating(self.outputs)
        pieces = [output]
        if parts[0] is not self.output:
            pieces = list(output.split([part.numel() // len(output) for part in parts], 1))
        # Copies, since a loss may write to its input.
        fresh = iter(
            p.reshape(t.shape).to(t.dtype, copy=True) for p, t in zip(pieces, parts, strict=True)
        )
        return batches.map_leaves(lambda x: next(fresh) if _floating([x]) else x, self.outputs)

    def _value_at(self, output: Tensor) -> Tensor:
        return self.evaluate(self.rebuild(output), self.target)[0]

    def _slope(self, value: Tensor, leaf: Tensor, *, create_graph: bool = False) -> Tensor:
        if not self.weight:
            return torch.zeros_like(leaf)
        return gradients([value * self._factor], [leaf], create_graph=create_graph)[0]

    def gradient(self) -> Tensor:
        return self._slope(self._local, self.leaf)

    @cached_property
    def _differentiable_gradient(self) -> Tensor:
        check_custom_functions(walk(self._local), lambda: self._value_at(self.leaf), [self.leaf])
        value = self._local if self.link is None else self._value_at(self.link(self.leaf))
        return self._slope(value, self.leaf, create_graph=True)

    def without_link(self) -> "GeneralLoss":
        """The same loss, with its own Hessian in the output."""
        plain = copy.copy(self)
        plain.link = None
        vars(plain).pop("_differentiable_gradient", None)
        return plain

    def hessian_times(self, tangent: Tensor) -> Tensor:
        return widened(gradients([self._differentiable_gradient], [self.leaf], [tangent])[0])

    def sample_totals(self) -> Tensor:
        if self.sample_total is None:
            raise CamberError(
                "This loss is no weighted sum of losses of single samples, so it has no "
                "SampleLosses. If it is a masked mean, pass `weight`, the count that it divides by."
            )
        return torch.stack([widened(self.sample_total(n).detach()) for n in range(self.samples)])

    def sum_by_term(self, entries: Tensor) -> Tensor:
        raise CamberError(
            'The terms of this loss are not known, so per="term" has no meaning for it. Use '
            'per="sample", or a loss from torch.nn.'
        )

    @cached_property
    def coupling(self) -> str | None:  # type: ignore[override]
        """Moves the outputs of some samples, and looks at the gradient for the others."""
        if self.samples == 1 or self.owner is None:
            return None
        generator, before = torch.Generator().manual_seed(0), self.gradient()
        rows = self.leaf.detach().unflatten(0, (self.samples, -1))
        share = uniform((self.samples,), rows, generator)
        # Mixtures of outputs stay in the loss's domain (probabilities, variances).
        mixed = torch.lerp(rows.roll(1, 0), rows.mean(0), share.view(-1, *[1] * (rows.ndim - 1)))
        odd = torch.randperm(self.samples, generator=generator, device="cpu") % 2 == 1
        for moved in (odd, ~odd):
            mask = self.spread(moved)
            leaf = torch.where(mask, mixed.flatten(0, 1), self.leaf.detach()).requires_grad_()
            after = self._slope(self._value_at(leaf), leaf)
            if not agree(before * ~mask, after * ~mask, rounding(leaf.dtype)):
                return "the loss compares or normalises across them"
        return None

    @cached_property
    def _axis(self) -> int | None:
        """The axis that the Hessian's blocks lie along: 0 for no axis, `None` for whole samples."""
        self.owners()
        generator = torch.Generator().manual_seed(0)
        probe = noise_like(self.leaf, generator)
        product = self.hessian_times(probe)
        for axis in () if self.coupling else range(self.leaf.ndim):
            sizes = [1 if i == axis > 0 else size for i, size in enumerate(self.leaf.shape)]
            scales = 1 + uniform(sizes, probe, generator)
            if agree(product * scales, self.hessian_times(probe * scales), rounding(probe.dtype)):
                return axis
        return None

    def _as_blocks(self, tensor: Tensor) -> Tensor:
        if self._axis is None:
            return tensor.reshape(self.samples, 1, -1)
        moved = tensor[..., None] if self._axis == 0 else tensor.movedim(self._axis, -1)
        return moved.reshape(len(tensor), -1, moved.shape[-1])

    def as_output(self, blocks: Tensor) -> Tensor:
        if not self._axis:
            return blocks.reshape(self.leaf.shape)
        return blocks.reshape(self.leaf.movedim(self._axis, -1).shape).movedim(-1, self._axis)

    def block_owners(self) -> Tensor:
        whole = self._axis is None
        return torch.arange(self.samples, device=self.leaf.device) if whole else self.owners()

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        """The (R, T, C) eigenvalues and (R, T, C, C) eigenvectors of the blocks."""
        like = self._as_blocks(self.leaf.detach())
        width = like.shape[-1]
        require_fit(
            f"The Hessian of this loss in the output, in blocks of {width:,} × {width:,},",
            3 * like.numel() * width * widened(like[:0]).element_size(),
            "Use a smaller micro_batch, or a loss from torch.nn, whose Hessian has a closed form.",
            device=like.device,
        )
        blocks = widened(like.new_zeros(*like.shape, width))
        # Where samples affect each other, each one's block needs products of its own.
        groups = [slice(n, n + 1) for n in range(len(like))] if self.coupling else [slice(None)]
        for rows in groups:
            for column in range(width):
                unit = torch.zeros_like(like)
                unit[rows, :, column] = 1
                blocks[rows, ..., column] = self._as_blocks(
                    self.hessian_times(self.as_output(unit))
                )[rows]
        if not bool(blocks.isfinite().all()):
            raise CamberError("The second derivative of the loss in the output is not finite.")
        values, vectors = torch.linalg.eigh(blocks)
        noise = 8 * torch.finfo(self.leaf.dtype).eps * values.abs().amax()
        return values.masked_fill((values < 0) & (values >= -noise), 0), vectors

    def rank(self) -> int:
        return self._spectrum[0].shape[-1]

    def curved(self) -> Tensor:
        return (self._spectrum[0] != 0).any(-1)

    def factors(self) -> Factors:
        values, vectors = (x.movedim(-1, 0) for x in self._spectrum)
        return ((values[some], vectors[some]) for some in stacks(len(values), values.numel()))
