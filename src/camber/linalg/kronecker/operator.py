"""A block-diagonal matrix of Kronecker products: curvature that can be inverted."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from array_api_compat import device

from camber.base.errors import CamberError, InvalidArgument, require_count
from camber.base.float32 import at_full_precision
from camber.linalg.algebra import Restricted
from camber.linalg.arrays import convert, itemsize
from camber.linalg.derivatives import Scalar, constant
from camber.linalg.kronecker.block import KroneckerBlock, MatrixMap, Run, moving_averages
from camber.linalg.kronecker.factor import Factor
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator


class KroneckerOperator(Operator):
    """Blocks B ⊗ A along the diagonal, as `KFAC`, `KFLR`, `KFRA` and `EKFAC` return them.

    `c * K` and `K.block(names)` are Kronecker operators again. Factors are decomposed when that
    is first needed, and once only, so a second damping costs little. Results are differentiable
    in `c`, `damping` and `decay` where those are tensors.

    Args:
        layout: The parameters.
        blocks: They must cover each entry once. A factor that several blocks have in common is
            decomposed only once.

    Attributes:
        parts: The blocks. A parameter has one, or several if it packs several weights.
    """

    def __init__(self, layout: Layout, blocks: Iterable[KroneckerBlock]) -> None:
        self.layout, self.parts = layout, tuple(blocks)
        _require_tiling(layout, [run for part in self.parts for run in part.runs])
        known: dict[Any, Factor] = {}
        for part in self.parts:
            part.output = known.setdefault(part.output.identity, part.output)
            part.input = part.input and known.setdefault(part.input.identity, part.input)
        like = self.parts[0].output.held
        if any(side.held.dtype != like.dtype for side in known.values()):
            raise InvalidArgument("All Kronecker factors must have the same dtype.")
        shape = (layout.size, layout.size)
        super().__init__(
            shape, like.dtype, device(like), self.parts[0].xp, symmetric=True, rows=layout
        )

    @cached_property
    def blocks(self) -> dict[str, Operator]:
        """The diagonal block of each parameter, by name: operators with `.kind` and `.factors`.

        With `bias="joint"` these lack the terms between a weight and its bias.
        `K.block([weight, bias])` has them, and its factors are the joint ones.
        """
        return {
            n: self.block(n) for n, span in self.layout.slices.items() if span.stop > span.start
        }

    @property
    def kind(self) -> str:
        """`"kronecker"`, `"eigenvalue-corrected"`, `"dense"`, `"diagonal"`, or else `"mixed"`."""
        kinds = {part.kind for part in self.parts}
        return kinds.pop() if len(kinds) == 1 else "mixed"

    @property
    def factors(self) -> tuple[Array, Array]:
        """(B, A) of a single block, the output side first.

        A diagonal factor is a vector, and several groups add a leading axis. A dense or a
        diagonal block is all in B, and its A is the 1 × 1 identity.
        """
        if len(self.parts) > 1:
            raise CamberError(
                f"This operator has {len(self.parts)} blocks. Take the factors of one of its "
                ".blocks, or of its .parts where one parameter has several."
            )
        return self.parts[0].factors

    @at_full_precision
    def inverse(self, damping: Scalar = 0.0, *, factored: bool = False) -> Operator:
        """(K + damping · I)⁻¹, as an operator.

        Args:
            damping: At least 0. A matrix that stays singular is refused.
            factored: Damp the factors instead, (B + √δ/π · I) ⊗ (A + π√δ · I), as Martens and
                Grosse (2015) do. That approximation is cheaper to build and to apply. Blocks
                that are no product of two factors are still damped exactly.
        """
        damping = self._damping(damping)
        return KroneckerInverse(self, [part.inverse(damping, factored) for part in self.parts])

    @at_full_precision
    def logdet(self, damping: Scalar = 0.0) -> Array:
        """log det (K + damping · I). The damped matrix must be positive definite."""
        xp, damping = self.xp, self._damping(damping)
        return sum(xp.sum(xp.log(part.positive_spectrum(damping))) for part in self.parts)

    def _damping(self, damping: Any) -> Scalar:
        damping = self._scalar("damping", damping)
        if constant(damping) < 0:
            raise InvalidArgument(f"damping must be at least 0, not {constant(damping)}.")
        return damping

    def trace(self) -> Array:
        """The exact trace."""
        return sum(part.trace() for part in self.parts)

    @at_full_precision
    def diagonal(self) -> dict[str, Array]:
        """The exact diagonal, as a dict from parameter name to tensor."""
        return self.layout.unflatten(self._assemble(part.diagonal() for part in self.parts))

    @at_full_precision
    def sample(
        self, damping: Scalar = 0.0, *, count: int | None = None, seed: int | None = None
    ) -> dict[str, Array]:
        """Draws from N(0, (K + damping · I)⁻¹), as a dict from parameter name to tensor.

        Args:
            damping: The prior precision of a Laplace approximation.
            count: Make that many draws, along a new first axis. Default: one, without the axis.
            seed: Default: a new draw at each call. No global generator is used or advanced.
        """
        damping = self._damping(damping)
        require_count("count", count, optional=True)
        lead, generator = (() if count is None else (count,)), np.random.default_rng(seed)
        precision: Any = np.float64 if itemsize(self.dtype) == 8 else np.float32

        def draw(part: KroneckerBlock) -> Array:
            noise = generator.standard_normal((*lead, *part.shape), dtype=precision)
            noise = convert(noise, self.xp, self.dtype, self.device)
            return part.from_eigenbasis(noise / self.xp.sqrt(part.positive_spectrum(damping)))

        flat = self._assemble(map(draw, self.parts))
        return {
            name: self.xp.reshape(flat[..., self.layout.slices[name]], (*lead, *shape))
            for name, shape in self.layout.shapes.items()
        }

    @at_full_precision
    def moving_average(self, other: "KroneckerOperator", decay: Scalar) -> "KroneckerOperator":
        """A new operator with factors `decay` · these + (1 − `decay`) · the other's.

        An eigenvalue-corrected block takes the eigenvectors of `other`, and its eigenvalues are
        the average of the two blocks' diagonals in that basis.
        """
        decay = self._scalar("decay", decay)
        if not 0 <= constant(decay) <= 1:
            raise InvalidArgument(f"decay must lie between 0 and 1, not {constant(decay)}.")
        if not isinstance(other, KroneckerOperator) or self._structure() != other._structure():
            raise InvalidArgument(
                "A moving average needs two Kronecker operators with the same blocks. Collect "
                "both for the same parameters, with the same options."
            )
        partner = {part.run: part for part in other.parts}
        updates = [(part, partner[part.run], decay) for part in self.parts]
        return KroneckerOperator(self.layout, moving_averages(updates))

    def _structure(self) -> tuple[Layout, set[tuple]]:
        return self.layout, {part.form for part in self.parts}

    def __mul__(self, factor: Any) -> "KroneckerOperator":
        scale = self._scalar("The factor of an operator", factor)
        scaled = cache(partial(Factor.scaled, scale=scale))
        parts = [
            part.replace(output=scaled(part.output))
            if part.eigenvalues is None
            else part.with_eigenvalues(scale * part.eigenvalues)
            for part in self.parts
        ]
        return KroneckerOperator(self.layout, parts)

    def _matmat(self, V: Array) -> Array:
        return self._map([part.apply for part in self.parts], V)

    def _map(self, maps: Sequence[MatrixMap], V: Array) -> Array:
        """Apply `maps[i]` to the entries of the (P, k) vectors that belong to block i."""
        rows = V.T
        return self._assemble(
            function(part.to_matrices(*(rows[:, self._span(run)] for run in part.runs)))
            for part, function in zip(self.parts, maps, strict=True)
        ).T

    def _span(self, run: Run) -> slice:
        offset = self.layout.slices[run.name].start
        return slice(offset + run.start, offset + run.stop)

    def _assemble(self, matrices: Iterable[Array]) -> Array:
        """Each block's (…, G, O, I) as one (…, P) array."""
        pieces = [
            (self._span(run).start, piece)
            for part, matrix in zip(self.parts, matrices, strict=True)
            for run, piece in zip(part.runs, part.from_matrices(matrix), strict=True)
        ]
        return self.xp.concat([piece for _, piece in sorted(pieces, key=lambda p: p[0])], axis=-1)

    def _block(self, rows: Layout, columns: Layout) -> Operator:
        if rows != columns or rows.size == 0:
            return super()._block(rows, columns)
        parts = []
        for part in self.parts:
            chosen = [run for run in part.runs if run.name in rows.shapes]
            if not chosen:
                continue
            kept = part if len(chosen) == len(part.runs) else part.without_partner(chosen[0])
            if kept is None:
                return CorrectedPart.to_names(self, rows, columns)
            parts.append(kept)
        return KroneckerOperator(rows, parts)

    def __repr__(self) -> str:
        labels = [" + ".join(map(self._label, part.runs)) for part in self.parts]
        width = max(map(len, labels))
        lines = sorted(
            (self._span(part.run).start, f"  {label:<{width}}  {part!r}")
            for label, part in zip(labels, self.parts, strict=True)
        )
        return "\n".join([super().__repr__(), *(line for _, line in lines)])

    def _label(self, run: Run) -> str:
        is_whole = run.length == math.prod(self.layout.shapes[run.name])
        return run.name if is_whole else f"{run.name}[{run.start}:{run.stop}]"


class KroneckerInverse(Operator):
    """The inverse of a damped Kronecker operator, given the inverse of each of its blocks."""

    def __init__(self, operand: KroneckerOperator, maps: Sequence[MatrixMap]) -> None:
        super().__init__(
            operand.shape,
            operand.dtype,
            operand.device,
            operand.xp,
            symmetric=True,
            rows=operand.layout,
        )
        self._operand, self._maps = operand, maps

    def _matmat(self, V: Array) -> Array:
        return self._operand._map(self._maps, V)


class CorrectedPart(Restricted):
    """The submatrix for the weight or the bias alone, of an EKFAC block that holds both."""

    kind = "eigenvalue-corrected"

    @property
    def factors(self) -> tuple[Array, Array]:
        raise CamberError(
            "This block has refitted eigenvalues, so it is no product of two factors. The "
            "entries in the whole operator's .parts have .eigenbases() and .eigenvalues."
        )


def _require_tiling(layout: Layout, runs: list[Run]) -> None:
    if not runs:
        raise InvalidArgument("A Kronecker operator needs at least one block.")
    covered = dict.fromkeys(layout.shapes, 0)
    for run in sorted(runs, key=lambda run: (run.start, run.stop)):
        if covered.get(run.name) != run.start:
            raise InvalidArgument(f"{run} is in no parameter, leaves a gap, or overlaps another.")
        covered[run.name] = run.stop
    for name, shape in layout.shapes.items():
        if covered[name] != math.prod(shape):
            raise InvalidArgument(
                f"The blocks cover {covered[name]} entries of {name}, of shape {shape}."
            )
