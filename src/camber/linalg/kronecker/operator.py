"""A block-diagonal matrix of Kronecker products: curvature that can be inverted."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError, InvalidArgument, require_count
from camber.base.float32 import at_full_precision
from camber.linalg.algebra import Restricted
from camber.linalg.arrays import convert, device, itemsize
from camber.linalg.derivatives import Scalar, constant, require_library
from camber.linalg.kronecker.block import KroneckerBlock, MatrixMap, Run, moving_averages
from camber.linalg.kronecker.damping import Damping, by_block, by_name, identity_blocks
from camber.linalg.kronecker.factor import Factor
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator


class _ByBlocks(Operator):
    """An operator that acts on each block of a Kronecker operator alone."""

    def _action(self) -> tuple["KroneckerOperator", Sequence[MatrixMap]]:
        """The operator that has the blocks, and what is done to each."""
        raise NotImplementedError

    def _matmat(self, V: Array) -> Array:
        K, maps = self._action()
        return K._map(maps, V)

    @at_full_precision
    def __matmul__(self, other: Any) -> Any:
        K, maps = self._action()
        name, shape = next(iter(K.layout.shapes.items()))
        if isinstance(other, Mapping) and getattr(other.get(name), "ndim", 0) > len(shape):
            return K._map_stacks(maps, other, tuple(other[name].shape[: -len(shape) or None]))
        return super().__matmul__(other)


class KroneckerOperator(_ByBlocks):
    """Blocks B ⊗ A along the diagonal, as `KFAC`, `KFLR`, `KFRA` and `EKFAC` return them.

    `c * K` and `K.block(names)` are Kronecker operators again. Factors are decomposed when that
    is first needed, and once only, so a second damping costs little. Results are differentiable
    in `c`, `damping` and `decay` where those are tensors.

    `damping` is a number, a tensor that holds one, a dict with one for each parameter, or a list
    with one for each of `parts`. Products also take a dict of stacks (N, …), such as
    `SampleGradients` gives, and answer in that form.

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
    def inverse(self, damping: Damping = 0.0, *, factored: bool = False) -> "KroneckerInverse":
        """(K + damping · I)⁻¹, as an operator.

        Args:
            damping: At least 0. A matrix that stays singular is refused.
            factored: Damp the factors instead, (B + √δ/π · I) ⊗ (A + π√δ · I), as Martens and
                Grosse (2015) do. That approximation is cheaper to build and to apply. Blocks
                that are no product of two factors are still damped exactly.
        """
        dampings = self.dampings(damping)
        maps = [part.inverse(own, factored) for part, own in zip(self.parts, dampings, strict=True)]
        return KroneckerInverse(self, maps, {"damping": dampings, "factored": factored})

    @at_full_precision
    def logdet(self, damping: Damping = 0.0) -> Array:
        """log det (K + damping · I). The damped matrix must be positive definite."""
        spectra = map(KroneckerBlock.positive_spectrum, self.parts, self.dampings(damping))
        return sum(self.xp.sum(self.xp.log(values)) for values in spectra)

    def dampings(self, damping: Damping) -> list[Scalar]:
        """The damping of each of `parts`."""
        return by_block(self, self.parts, damping)

    def damped(self, damping: Damping) -> Operator:
        """K + damping · I."""
        if isinstance(damping, Mapping | list | tuple):
            return self + damping_matrix(self, damping, self)
        return super().damped(damping)

    def trace(self) -> Array:
        """The exact trace."""
        return sum(part.trace() for part in self.parts)

    @at_full_precision
    def diagonal(self) -> dict[str, Array]:
        """The exact diagonal, as a dict from parameter name to tensor."""
        return self.layout.unflatten(self._assemble(part.diagonal() for part in self.parts))

    @at_full_precision
    def sample(
        self, damping: Damping = 0.0, *, count: int | None = None, seed: int | None = None
    ) -> dict[str, Array]:
        """Draws from N(0, (K + damping · I)⁻¹), as a dict from parameter name to tensor.

        Args:
            damping: The prior precision of a Laplace approximation.
            count: Make that many draws, along a new first axis. Default: one, without the axis.
            seed: Default: a new draw at each call. No global generator is used or advanced.
        """
        dampings = self.dampings(damping)
        require_count("count", count, optional=True)
        lead, generator = (() if count is None else (count,)), np.random.default_rng(seed)
        precision: Any = np.float64 if itemsize(self.dtype) == 8 else np.float32

        def draw(part: KroneckerBlock, damping: Scalar) -> Array:
            noise = generator.standard_normal((*lead, *part.shape), dtype=precision)
            noise = convert(noise, self.xp, self.dtype, self.device)
            return part.from_eigenbasis(noise / self.xp.sqrt(part.positive_spectrum(damping)))

        flat = self._assemble(map(draw, self.parts, dampings))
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

    def like(self, array: Array) -> "KroneckerOperator":
        """The operator in the library, the type and on the device of an array, as after `load`."""
        kind = array_namespace(array), array.dtype, device(array)
        if kind == (self.xp, self.dtype, self.device):
            return self

        def moved(values: Array) -> Array:
            return convert(values, *kind)

        is_refitted = any(part.eigenvalues is not None for part in self.parts)
        side = cache(partial(Factor.converted, convert=moved, with_bases=is_refitted))
        parts = (
            part.replace(
                output=side(part.output),
                input=part.input and side(part.input),
                eigenvalues=None if part.eigenvalues is None else moved(part.eigenvalues),
            )
            for part in self.parts
        )
        return KroneckerOperator(self.layout, parts)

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

    def _action(self) -> tuple["KroneckerOperator", Sequence[MatrixMap]]:
        return self, [part.apply for part in self.parts]

    def _map_stacks(
        self, maps: Sequence[MatrixMap], stacks: Mapping[str, Array], lead: tuple[int, ...]
    ) -> dict[str, Array]:
        """Apply `maps[i]` to block i of (*lead, …) arrays by name. No flat vector is formed."""
        xp, shapes = self.xp, self.layout.shapes
        expected = Layout({name: (*lead, *shape) for name, shape in shapes.items()})
        expected.require_shapes(stacks)
        rows, pieces = {}, dict[Run, Array]()
        for name, shape in shapes.items():
            require_library(name, stacks[name], xp)
            own = convert(stacks[name], xp, self.dtype, self.device)
            rows[name] = xp.reshape(own, (*lead, math.prod(shape)))
        for part, function in zip(self.parts, maps, strict=True):
            matrices = part.to_matrices(*(rows[r.name][..., r.start : r.stop] for r in part.runs))
            pieces |= dict(zip(part.runs, part.from_matrices(function(matrices)), strict=True))
        ordered: dict[str, list[Array]] = {}
        for run in sorted(pieces, key=lambda run: run.start):
            ordered.setdefault(run.name, []).append(pieces.pop(run))
        for name, own in ordered.items():
            rows[name] = own[0] if len(own) == 1 else xp.concat(own, axis=-1)
        return {name: xp.reshape(rows[name], shape) for name, shape in expected.shapes.items()}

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


class KroneckerInverse(_ByBlocks):
    """The inverse of a damped Kronecker operator, given the inverse of each of its blocks.

    Args:
        options: The arguments with which `operand.inverse` gives it again, so that it can be saved.
    """

    options: dict[str, Any] | None = None

    def __init__(
        self,
        operand: KroneckerOperator,
        maps: Sequence[MatrixMap],
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            operand.shape,
            operand.dtype,
            operand.device,
            operand.xp,
            symmetric=True,
            rows=operand.layout,
        )
        self._operand, self._maps, self.options = operand, maps, options

    def _action(self) -> tuple[KroneckerOperator, Sequence[MatrixMap]]:
        return self._operand, self._maps

    def fields(self) -> dict[str, Any]:
        """What a file holds of it."""
        if self.options is None:
            raise InvalidArgument("Only an inverse that K.inverse returned can be saved.")
        damping = [float(constant(own)) for own in self.options["damping"]]
        return {"operand": self._operand, **self.options, "damping": damping}

    @staticmethod
    def from_fields(operand: KroneckerOperator, **options: Any) -> "KroneckerInverse":
        return operand.inverse(**options)


def damping_matrix(A: Operator, damping: Any, blocks: Any = None) -> KroneckerOperator:
    """The diagonal matrix that damps `A`, from a dict by name or a list for the `blocks`' parts."""
    if isinstance(damping, Mapping):
        named = by_name(A, damping)
        assert A.column_layout is not None
        sizes = {name: math.prod(shape) for name, shape in A.column_layout.shapes.items()}
        values = [(Run(name, 0, sizes[name]), value) for name, value in named.items()]
        return KroneckerOperator(A.column_layout, identity_blocks(A, values))
    if not isinstance(blocks, KroneckerOperator):
        raise InvalidArgument("A list of dampings needs the blocks of a Kronecker operator.")
    pairs = zip(blocks.parts, blocks.dampings(damping), strict=True)
    values = [(run, value) for part, value in pairs for run in part.runs]
    return KroneckerOperator(blocks.layout, identity_blocks(A, values))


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
