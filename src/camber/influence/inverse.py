"""(C + δ)⁻¹ for each kind of curvature C."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from array_api_compat import array_namespace, is_array_api_obj

from camber.base.errors import CamberError, InvalidArgument
from camber.base.quantities import EKFAC, DiagGGN, DiagHessian, KroneckerQuantity, Quantity
from camber.influence.source import Source
from camber.linalg.algorithms.solvers import solve
from camber.linalg.arrays import convert, device, epsilon, itemsize
from camber.linalg.derivatives import constant
from camber.linalg.kronecker import KroneckerInverse, KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.linalg.kronecker.operator import damping_matrix
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator

Stacks = dict[str, Array]  # (Q, …) by parameter name

_RELATIVE_DAMPING = 0.1
_ASSUMED_SAMPLES = 10_000  # for a stream of unknown length
_CHUNK_BYTES = 2**26
_SOLVER_VECTORS = 32  # for each query, with room for the graphs of the products


class Inverse:
    """The inverse of a block-diagonal curvature, which needs no data.

    Args:
        least: For a preconditioner, the least damping of each block.

    Attributes:
        blocks: C. A diagonal is held as diagonal blocks.
        damping: δ for each of `blocks.parts`.
    """

    def __init__(
        self, blocks: KroneckerOperator, damping: Any, least: Sequence[float] = ()
    ) -> None:
        self.blocks = blocks
        given = relative_damping(blocks) if damping is None else blocks.dampings(damping)
        self.damping = [float(constant(own)) for own in given]
        self._operator = blocks.inverse(list(map(max, self.damping, least or self.damping)))

    @property
    def is_diagonal(self) -> bool:
        return self.blocks.kind == "diagonal"

    def width(self, memory: int) -> int:
        """How many vectors to take at once."""
        size = self.blocks.shape[0] * itemsize(self.blocks.dtype)
        return max(min(_CHUNK_BYTES, memory // 16) // size, 1)

    def __call__(self, stacks: Stacks) -> Stacks:
        return self._operator @ stacks


class Solver(Inverse):
    """The inverse of a matrix-free operator, by MINRES on all vectors together.

    Its `blocks` are the preconditioner, and say where each damping applies.
    """

    def __init__(
        self,
        matrix: Operator,
        blocks: KroneckerOperator,
        damping: Any,
        tol: float | None,
        samples: int,
    ) -> None:
        # N samples hold a block's trace in about N directions, and the blocks spread it over all
        # P. Their eigenvalues below trace / N say little, and to invert those slows a solve down.
        factor = blocks.shape[0] / samples / _RELATIVE_DAMPING
        super().__init__(blocks, damping, [factor * own for own in relative_damping(blocks)])
        self._matrix, self._tol = matrix, tol

    def width(self, memory: int) -> int:
        size = self.blocks.shape[0] * itemsize(self.blocks.dtype)
        return max(min(memory, 2**32) // (_SOLVER_VECTORS * size), 1)

    def __call__(self, stacks: Stacks) -> Stacks:
        A, layout, xp = self._matrix, self.blocks.layout, self.blocks.xp
        count = next(iter(stacks.values())).shape[0]
        sizes = {name: math.prod(shape) for name, shape in layout.shapes.items()}
        b = xp.concat([xp.reshape(stacks[n], (count, size)) for n, size in sizes.items()], axis=1).T
        damping = self.damping[0]
        if len(set(self.damping)) > 1:
            A, damping = A + damping_matrix(A, self.damping, self.blocks), 0.0
        x = solve(A, b, damping=damping, preconditioner=self._operator, tol=self._tol).x.T
        return {
            n: xp.reshape(x[:, layout.slices[n]], (count, *s)) for n, s in layout.shapes.items()
        }


def relative_damping(K: KroneckerOperator) -> list[float]:
    """A tenth of each block's mean eigenvalue.

    The true curvature and gradients of some parameters vanish, as those of an attention's key bias
    do. Their rounding errors must not be divided by each other, so the damping has a floor. A
    block that the data has not reached at all takes the mean of the others.
    """
    xp = K.xp
    means = xp.stack([xp.mean(xp.abs(part.spectrum())) for part in K.parts]).tolist()
    sizes = [math.prod(part.shape) for part in K.parts]
    overall = sum(mean * size for mean, size in zip(means, sizes, strict=True)) / sum(sizes)
    if not overall > 0:
        raise CamberError("The curvature is zero, so no damping follows from it. Pass `damping`.")
    floor = epsilon(xp, K.dtype) * overall
    return [max(_RELATIVE_DAMPING * (mean or overall), floor) for mean in means]


def resolve(curvature: Any, source: Source) -> Any:
    """The curvature itself: a quantity is collected, and anything else is returned as it is."""
    if isinstance(curvature, type) and issubclass(curvature, Quantity):
        raise InvalidArgument(f"Pass an instance, {curvature.__name__}(), and not the class.")
    if not isinstance(curvature, Quantity):
        return curvature
    is_diagonal = isinstance(curvature, DiagGGN | DiagHessian) and not curvature.per_sample
    if not (is_diagonal or isinstance(curvature, KroneckerQuantity)):
        raise InvalidArgument(
            f"{curvature!r} is no curvature. Use EKFAC(), another Kronecker quantity, or DiagGGN()."
        )
    return source.collect(curvature)


def inverse_of(
    curvature: Any, damping: Any, source: Source, preconditioner: Any, tol: float | None
) -> Inverse:
    """The inverse of a resolved curvature, in the type and on the device of the source."""
    if curvature is None:
        xp, like = array_namespace(source.like), source.like
        zeros = {
            name: xp.broadcast_to(xp.zeros((), dtype=like.dtype, device=device(like)), shape)
            for name, shape in source.layout.shapes.items()
        }
        return Inverse(_as_blocks(zeros, source), 1.0)
    if isinstance(curvature, KroneckerInverse):
        raise InvalidArgument("curvature is an inverse. Pass the matrix itself, and its damping.")
    if not isinstance(curvature, Operator) or isinstance(curvature, KroneckerOperator):
        return Inverse(_as_blocks(curvature, source), damping)
    _require_layout(curvature.column_layout, source.layout)
    blocks = _default(source) if preconditioner is None else resolve(preconditioner, source)
    samples = source.expected_samples() or _ASSUMED_SAMPLES
    return Solver(curvature, _as_blocks(blocks, source), damping, tol, samples)


def _default(source: Source) -> KroneckerOperator:
    try:
        return source.collect(EKFAC())
    except CamberError:
        # A loss that is not convex, or has no output, has a Hessian but no sampled GGN. A
        # preconditioner changes no solution, and any other refusal comes again from this call.
        return source.collect(EKFAC(empirical=True))


def _as_blocks(curvature: Any, source: Source) -> KroneckerOperator:
    layout, like = source.layout, source.like
    if isinstance(curvature, KroneckerOperator):
        _require_layout(curvature.layout, layout)
        return curvature.like(like)
    if not (isinstance(curvature, Mapping) and all(map(is_array_api_obj, curvature.values()))):
        raise InvalidArgument(
            "curvature must be a quantity such as EKFAC(), its result, an operator such as "
            f"GGN(train), or None, not a {type(curvature).__name__}."
        )
    layout.require_shapes(curvature)
    xp, blocks = array_namespace(like), []
    for name, shape in layout.shapes.items():
        if size := math.prod(shape):
            values = convert(constant(curvature[name]), xp, like.dtype, device(like))
            blocks.append(KroneckerBlock(Run(name, 0, size), xp.reshape(values, (1, size)), None))
    return KroneckerOperator(layout, blocks)


def _require_layout(given: Layout | None, wanted: Layout) -> None:
    if given != wanted:
        names = set(() if given is None else given.shapes) ^ set(wanted.shapes)
        detail = f", such as {min(names)}" if names else ""
        raise InvalidArgument(
            f"The curvature is for other parameters than the training objective{detail}. Give "
            "both the same `params`."
        )
