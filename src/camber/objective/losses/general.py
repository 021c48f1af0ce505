"""Any other loss, through its own derivatives in the output."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from camber.autograd.custom_functions import check_custom_functions
from camber.autograd.graph import depends_on, walk
from camber.autograd.hooks import hooked_nodes
from camber.autograd.tensors import identical, rounding, uniform, widened
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.objective import batches
from camber.objective.losses.base import BlockLoss, Factors, SignedCotangent, folded_owner
from camber.objective.losses.propagation import Propagation
from camber.objective.losses.reads import DetachedReads
from camber.tracing.codes import coupled_axes, separating_subsets

Evaluate = Callable[[Any, Any], tuple[Tensor, float | None]]
"""(output, target) -> the loss, and what a known mean inside it divides by."""


def floating_tensors(tree: Any) -> list[Tensor]:
    parts = [tensor for tensor in batches.tensors(tree) if tensor.is_floating_point()]
    if not parts:
        raise CamberError(
            f"The output, a {type(tree).__name__}, holds no floating-point tensor. Have "
            "`forward` return (output, target) with a tensor, or tensors, as the output."
        )
    return parts


def as_one_tensor(parts: Sequence[Tensor], samples: int) -> Tensor:
    """Several outputs side by side as (N, C), or as one row if they are not all by sample."""
    if len(parts) == 1 and parts[0].ndim > 0:
        return parts[0]
    by_sample = all(part.ndim > 0 and len(part) % samples == 0 for part in parts)
    return torch.cat([part.reshape(samples if by_sample else 1, -1) for part in parts], 1)


class GeneralLoss(BlockLoss):
    """A scalar function of the output. `weigh` must be called before it is used.

    A target that depends on the parameters counts as a part of the output.

    Args:
        evaluate: The function.
        arguments: Its output and its target, each a tensor or any nesting of tensors.
        value: Its result, with the model's graph.
        hint: What a known mean inside it divided by.

    Attributes:
        leaf: The output without the model's graph.
        link: See `links.find_link`.
        sample_total: Gives one sample's share of the total, if the loss adds up over samples.
    """

    def __init__(
        self,
        evaluate: Evaluate,
        arguments: tuple[Any, Any],
        samples: int,
        value: Tensor,
        hint: float | None,
        parameters: list[Tensor],
    ) -> None:
        self.evaluate, self._arguments, self._parameters = evaluate, arguments, parameters
        self.samples, self.value, self.hint = samples, value, hint
        targets = (x for x in batches.tensors(arguments[1]) if depends_on(x, parameters))
        self._parts = list({id(x): x for x in (*floating_tensors(arguments[0]), *targets)}.values())
        self.output = as_one_tensor(self._parts, samples)
        self.owner = folded_owner(self.output, samples)
        self.leaf = self.output.detach().requires_grad_()
        self._local = self._value_at(self.leaf)
        self.bypass = depends_on(self._local, parameters)
        self.link: Callable[[Tensor], Tensor] | None = None
        self.sample_total: Callable[[int], Tensor] | None = None

    def weigh(self, reduction: str, weight: float) -> None:
        super().weigh(reduction, weight)
        self._factor = weight if reduction == "mean" else 1
        # A mean over nothing is NaN, and stands for a sum of nothing.
        self.total = widened(self.value) * self._factor if weight else self.leaf.new_zeros(())

    @property
    def end(self) -> Tensor:
        return self.value

    def arguments_at(self, output: Tensor, *, wide: bool = False) -> tuple[Any, Any]:
        """The loss's arguments, cut from a tensor like `output`, and in float64 if `wide`."""
        pieces = [output]
        if self._parts[0] is not self.output:
            pieces = list(output.split([part.numel() // len(output) for part in self._parts], 1))
        fresh = {  # They are copies, since a loss may write to its input.
            id(part): piece.reshape(part.shape).to(torch.float64 if wide else part.dtype, copy=True)
            for piece, part in zip(pieces, self._parts, strict=True)
        }

        def replace(leaf: Any) -> Any:
            is_widened = wide and isinstance(leaf, Tensor) and leaf.is_floating_point()
            return fresh[id(leaf)] if id(leaf) in fresh else leaf.double() if is_widened else leaf

        return batches.map_leaves(replace, self._arguments)

    def _value_at(self, output: Tensor) -> Tensor:
        return self.evaluate(*self.arguments_at(output))[0]

    @torch.enable_grad()  # Reducers call it under `no_grad`, where the product would be a constant.
    def _gradients(
        self, value: Tensor, leaves: list[Tensor], *, create_graph: bool = False
    ) -> list[Tensor]:
        if not self.weight:
            return [torch.zeros_like(leaf) for leaf in leaves]
        return gradients([value * self._factor], leaves, create_graph=create_graph)

    def gradient(self) -> Tensor:
        return self._gradients(self._local, [self.leaf])[0]

    def _linked_value(self) -> Tensor:
        return self._value_at(self.leaf if self.link is None else self.link(self.leaf))

    @cached_property
    def _differentiable_gradient(self) -> list[Tensor]:
        check_custom_functions(walk(self._local), lambda: self._value_at(self.leaf), [self.leaf])
        value = self._local if self.link is None else self._linked_value()
        return self._gradients(value, [self.leaf], create_graph=True)

    def without_link(self) -> "GeneralLoss":
        """The same loss, with its own Hessian in the output."""
        plain = copy.copy(self)
        plain.link = None
        vars(plain).pop("_differentiable_gradient", None)
        vars(plain).pop("_propagation", None)
        return plain

    def hessian_times(self, tangent: Tensor) -> Tensor:
        return widened(gradients(self._differentiable_gradient, [self.leaf], [tangent])[0])

    def joint_hessian(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        if not self.bypass:
            return super().joint_hessian()
        check_custom_functions(
            walk(self._local), lambda: self._value_at(self.leaf), self._parameters
        )
        with DetachedReads(self._parameters) as reads:
            value = self._linked_value()
        if depends_on(value, self._parameters):  # A custom function has taken one of them.
            self.require_no_bypass()
        tensors, leaves = zip((self.output, self.leaf), *reads.used_by(value), strict=True)
        first = self._gradients(value, list(leaves), create_graph=True)

        def product(tangent: Tensor) -> Tensor:
            parts = tangent.split([leaf.numel() for leaf in leaves])
            tangents = [part.view_as(leaf) for part, leaf in zip(parts, leaves, strict=True)]
            return torch.cat([x.flatten() for x in gradients(first, leaves, tangents)])

        return torch.cat([tensor.flatten() for tensor in tensors]), product

    def sample_totals(self) -> Tensor:
        if self.sample_total is not None:
            totals = torch.stack([self.sample_total(n).detach() for n in range(self.samples)])
            # The parts that were checked may have had equal weights by chance.
            gap = (totals.sum() - self.total.detach()).abs()
            if gap <= rounding(self.leaf.dtype) * totals.abs().sum():
                return totals
        raise CamberError(
            "This loss is no weighted sum of losses of single samples, so it has no SampleLosses. "
            "If it is a masked mean, pass `weight`, the count that it divides by."
        )

    def sum_by_term(self, entries: Tensor) -> Tensor:
        raise CamberError(
            'The terms of this loss are not known, so per="term" has no meaning for it. Use '
            'per="sample", or a loss from torch.nn.'
        )

    @cached_property
    def coupling(self) -> str | None:  # type: ignore[override]
        """Changes the outputs of some samples. The gradients of the others must keep their bits."""
        if self.samples == 1 or self.owner is None:
            return None
        rows = self.leaf.detach().reshape(self.samples, -1)
        # Another sample's output is in the loss's domain, as probabilities and variances must be.
        others = rows.roll(1, 0)
        nudged = torch.lerp(
            rows, uniform(rows.shape, rows, torch.Generator().manual_seed(0)), 1 / 16
        )
        is_equal = (others == rows).all(1, keepdim=True) & rows.isfinite()
        changed = torch.where(is_equal, nudged, others).view(self.leaf.shape)
        before = self.gradient()
        for subset in separating_subsets(self.samples):
            is_kept = self.spread(subset)
            leaf = torch.where(is_kept, self.leaf.detach(), changed).requires_grad_()
            (after,) = self._gradients(self._value_at(leaf), [leaf])
            if not identical(torch.where(is_kept, after, before), before):
                return "the loss compares or normalises across them"
        return None

    @cached_property
    def _axis(self) -> int | None:
        """The axis that the Hessian's blocks lie along: 0 for no axis, `None` for whole samples."""
        self.require_no_bypass()
        self.owners()
        if self.coupling:
            return None
        dense = list(coupled_axes(self.hessian_times, self.leaf))
        return None if 0 in dense or len(dense) > 1 else max(dense, default=0)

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

    def _blocks(self) -> Tensor:
        """The (R, T, C, C) blocks of the Hessian."""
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
                product = self.hessian_times(self.as_output(unit))
                blocks[rows, ..., column] = self._as_blocks(product)[rows]
        if not bool(blocks.isfinite().all()):
            raise CamberError("The second derivative of the loss in the output is not finite.")
        return blocks

    @cached_property
    def _factorisation(self) -> tuple[Tensor, Tensor]:
        """(R, T, C) scales and (R, T, C, C) vectors, from the blocks' eigendecomposition.

        Its rounding is relative to the largest entry. So entries that the Hessian does not connect,
        such as two heads, are first brought to one scale.
        """
        blocks = self._blocks()
        if blocks.shape[-1] == 1:
            scales = blocks[..., 0]
            return self._without_noise(scales, scales.abs().amax(0)), torch.ones_like(blocks)
        largest = blocks.abs().flatten(0, 1).amax(0)
        connected = torch.where(largest > 0, largest.amax(1), 0).amax(1)
        root = torch.where(connected > 0, connected, 1).sqrt()
        values, vectors = torch.linalg.eigh(blocks.div_(root).div_(root[:, None]))
        return self._without_noise(values, values.abs().amax()), vectors.mul_(root[:, None])

    def _without_noise(self, values: Tensor, largest: Tensor) -> Tensor:
        """Rounding must not make a convex loss look as if it had negative curvature."""
        computed, decomposed = (torch.finfo(x.dtype).eps for x in (self.leaf, values))
        noise = max(8 * computed, 256 * decomposed) * largest
        return values.masked_fill((values < 0) & (values >= -noise), 0)

    @cached_property
    def _propagation(self) -> Propagation | None:
        self.require_no_bypass()
        self.owners()
        if not self.weight or any(hooked_nodes(walk(self._local))):
            return None
        value = self._local if self.link is None else self._linked_value()
        return Propagation.of(value * self._factor, self.leaf)

    def sampled_sqrt_hessian(
        self, count: int, generator: torch.Generator
    ) -> Iterator[SignedCotangent]:
        if (propagation := self._propagation) is None:
            return super().sampled_sqrt_hessian(count, generator)
        return ((1, propagation.draw(generator) / count**0.5) for _ in range(count))

    def rank(self) -> int:
        return self._factorisation[0].shape[-1]

    def curved(self) -> Tensor:
        return (self._factorisation[0] != 0).any(-1)

    def factors(self) -> Factors:
        scales, vectors = self._factorisation
        return zip(scales.unbind(-1), vectors.unbind(-1), strict=True)
