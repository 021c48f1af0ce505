"""One block B ⊗ A of a Kronecker-factored matrix, and where it lies among the parameters."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from array_api_compat import array_namespace

from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import at_full_precision
from camber.linalg.derivatives import Scalar, constant
from camber.linalg.kronecker.factor import Factor, multiply
from camber.linalg.kronecker.root import Root
from camber.linalg.layout import Array

MatrixMap = Callable[[Array], Array]  # from (…, G, O, I) to the same shape


@dataclass(frozen=True)
class Run:
    """The entries `start:stop` of a parameter, counted in row-major order."""

    name: str
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Arrangement:
    """How the entries of a weight that is not stored as (G, O, I) are brought into that shape.

    They are reshaped to `shape`, and their axes are permuted by `order`.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]

    def apply(self, flat: Array) -> Array:
        """(…, run length) as (…, *permuted shape)."""
        return self._permuted(flat, flat.shape[:-1], self.shape, self.order)

    def undo(self, matrices: Array) -> Array:
        """(…, G, O, I) as (…, *shape)."""
        back = tuple(self.order.index(axis) for axis in range(len(self.order)))
        shape = tuple(self.shape[axis] for axis in self.order)
        return self._permuted(matrices, matrices.shape[:-3], shape, back)

    @staticmethod
    def _permuted(array: Array, lead: tuple, shape: tuple, order: tuple) -> Array:
        xp = array_namespace(array)
        axes = (*range(len(lead)), *(len(lead) + axis for axis in order))
        return xp.permute_dims(xp.reshape(array, (*lead, *shape)), axes)


class KroneckerBlock:
    """For each of G groups the matrix B ⊗ A, which maps an O × I matrix W to B W A.

    Args:
        run: The entries of the weight.
        output_factor: B, of shape (G, O, O), or its diagonal (G, O), or a low-rank `Root`.
        input_factor: A likewise, for I. With `None` the block is B.
        arrangement: How the weight's entries become (G, O, I). Default: a plain reshape.
        bias: Entries that form the last of the I columns.
    """

    def __init__(
        self,
        run: Run,
        output_factor: Array | Root,
        input_factor: Array | Root | None,
        *,
        arrangement: Arrangement | None = None,
        bias: Run | None = None,
    ) -> None:
        self.run, self.arrangement, self.bias = run, arrangement, bias
        self.output = Factor(output_factor)
        self.input = None if input_factor is None else Factor(input_factor)
        self.eigenvalues: Array | None = None  # (G, O, I), if refitted as in EKFAC
        groups, rows, columns = self.shape
        if (
            run.length != groups * rows * (columns - (bias is not None))
            or (bias is not None and bias.length != groups * rows)
            or (self.input is not None and self.input.groups != groups)
            or (arrangement is not None and math.prod(arrangement.shape) != run.length)
        ):
            shapes = " and ".join(str(tuple(side.held.shape)) for side in self.sides)
            raise InvalidArgument(f"Factors of shape {shapes} do not fit the entries {self.runs}.")

    @property
    def xp(self) -> Any:
        return self.output.xp

    @property
    def shape(self) -> tuple[int, int, int]:
        """(G, O, I)."""
        return self.output.groups, self.output.width, self.input.width if self.input else 1

    @property
    def runs(self) -> tuple[Run, ...]:
        return (self.run,) if self.bias is None else (self.run, self.bias)

    @property
    def sides(self) -> tuple[Factor, ...]:
        return (self.output,) if self.input is None else (self.output, self.input)

    @property
    def form(self) -> tuple[Any, ...]:
        """What two blocks must have in common to be averaged."""
        return (
            self.runs,
            self.arrangement,
            self.kind,
            self.shape,
            *(s.is_diagonal for s in self.sides),
        )

    @property
    def kind(self) -> str:
        """`"kronecker"`, `"eigenvalue-corrected"`, `"dense"` or `"diagonal"`."""
        if self.input is None:
            return "diagonal" if self.output.is_diagonal else "dense"
        return "kronecker" if self.eigenvalues is None else "eigenvalue-corrected"

    @property
    def factors(self) -> tuple[Array, Array]:
        """(B, A). A diagonal factor is a vector, and several groups add a leading axis."""
        if self.eigenvalues is not None:
            raise CamberError(
                f"The block of {self.run.name} has refitted eigenvalues, so it is no product of "
                "two factors. Its entry in .parts has .eigenbases() and .eigenvalues."
            )
        output = self.output.array
        second = self.input.array if self.input else self.xp.ones_like(self._column()[:, :1, :])
        return (output[0, ...], second[0, ...]) if self.output.groups == 1 else (output, second)

    def _column(self) -> Array:
        return self.output.diagonal[..., None]

    def __repr__(self) -> str:
        sizes = " ⊗ ".join(
            f"diag({side.width})" if side.is_diagonal else f"{side.width}×{side.width}"
            for side in self.sides
        )
        groups = f" in each of {self.shape[0]} groups" if self.shape[0] > 1 else ""
        return f"{self.kind} {sizes}{groups}"

    def to_matrices(self, weight: Array, bias: Array | None = None) -> Array:
        """The run (…, run length) and the bias (…, G·O) as (…, G, O, I)."""
        xp, (groups, rows, columns) = self.xp, self.shape
        lead = (*weight.shape[:-1], groups, rows)
        if self.arrangement is not None:
            weight = self.arrangement.apply(weight)
        if self.bias is None:
            return xp.reshape(weight, (*lead, columns))
        parts = [xp.reshape(weight, (*lead, columns - 1)), xp.reshape(bias, (*lead, 1))]
        return xp.concat(parts, axis=-1)

    def from_matrices(self, matrices: Array) -> list[Array]:
        """(…, G, O, I) as one array (…, run length) for each of `runs`."""
        parts = [matrices] if self.bias is None else [matrices[..., :-1], matrices[..., -1]]
        if self.arrangement is not None:
            parts[0] = self.arrangement.undo(parts[0])
        lead = matrices.shape[:-3]
        return [
            self.xp.reshape(part, (*lead, run.length))
            for part, run in zip(parts, self.runs, strict=True)
        ]

    @at_full_precision
    def eigenbases(self) -> tuple[Array | None, Array | None]:
        """The eigenvectors of B (G, O, O) and of A (G, I, I); `None` for a diagonal side."""
        return self.output.eigen[1], self.input.eigen[1] if self.input else None

    def with_eigenvalues(self, values: Array) -> "KroneckerBlock":
        """The block with the same eigenvectors and these (G, O, I) eigenvalues."""
        if tuple(values.shape) != self.shape:
            raise InvalidArgument(
                f"The eigenvalues need shape {self.shape}, not {tuple(values.shape)}."
            )
        return self.replace(eigenvalues=values)

    def replace(self, **changes: Any) -> "KroneckerBlock":
        block = copy.copy(self)
        vars(block).update(changes)
        return block

    def spectrum(self) -> Array:
        """The (G, O, I) eigenvalues. They are as large as the weight, so they are not kept."""
        if self.eigenvalues is not None:
            return self.eigenvalues
        return self._outer([side.eigen[0] for side in self.sides])

    @staticmethod
    def _outer(sides: list[Array]) -> Array:
        column = sides[0][:, :, None]
        return column if len(sides) == 1 else column * sides[1][:, None, :]

    def to_eigenbasis(self, matrices: Array) -> Array:
        left, right = (None if basis is None else basis.mT for basis in self.eigenbases())
        return _sandwich(left, matrices, right)

    def from_eigenbasis(self, matrices: Array) -> Array:
        left, right = self.eigenbases()
        return _sandwich(left, matrices, right)

    def apply(self, matrices: Array) -> Array:
        """The product with (…, G, O, I)."""
        if self.eigenvalues is not None:
            return self.from_eigenbasis(self.to_eigenbasis(matrices) * self.eigenvalues)
        left, right = self.output.steps(), self.input.steps() if self.input else (None, None)
        core = _sandwich(left[0], matrices, right[0])
        return multiply(right[1], multiply(left[1], core, -2), -1)

    def diagonal(self) -> Array:
        """(G, O, I)."""
        if self.eigenvalues is None:
            return self._outer([side.diagonal for side in self.sides])
        left, right = (None if basis is None else basis * basis for basis in self.eigenbases())
        return _sandwich(left, self.eigenvalues, right)

    def trace(self) -> Array:
        if self.eigenvalues is not None:
            return self.xp.sum(self.eigenvalues)
        traces = [self.xp.sum(side.diagonal, axis=-1, keepdims=True) for side in self.sides]
        return self.xp.sum(self._outer(traces))

    def eigenvalues_in_bases_of(self, other: "KroneckerBlock") -> Array:
        """The (G, O, I) diagonal of this block in the eigenbases of another."""
        left, right = (
            None if new is None or old is None else (new.mT @ old) ** 2
            for new, old in zip(other.eigenbases(), self.eigenbases(), strict=True)
        )
        return _sandwich(left, self.spectrum(), right)

    def is_singular(self, damping: Scalar) -> bool:
        """Whether the damped block has an eigenvalue that rounding cannot tell from zero."""
        xp, damping = self.xp, constant(damping)
        if self.eigenvalues is None:
            if damping == 0:
                return any(side.is_singular() for side in self.sides)
            if all(xp.all(side.eigen[0] >= 0) for side in self.sides):
                return False
        values, noise = self.spectrum(), max(side.noise for side in self.sides)
        size = xp.max(xp.abs(values), axis=(-2, -1), keepdims=True) if damping == 0 else damping
        return bool(xp.any(xp.abs(values + damping) <= noise * size))

    def inverse(self, damping: Scalar, factored: bool) -> MatrixMap:
        """A function that multiplies by the damped block's inverse. It can be pickled."""
        if factored and self.eigenvalues is None:
            return self._factored_inverse(damping)
        if self.is_singular(damping):
            raise self._singular(damping)
        return partial(self._solve, damping)

    def _solve(self, damping: Scalar, matrices: Array) -> Array:
        return self.from_eigenbasis(self.to_eigenbasis(matrices) / (self.spectrum() + damping))

    def _factored_inverse(self, damping: Scalar) -> MatrixMap:
        xp = self.xp
        means = [xp.mean(xp.abs(side.diagonal), axis=-1, keepdims=True) for side in self.sides]
        ones = xp.ones_like(means[0])
        if self.input is None:
            shifts = [damping * ones]
        else:
            # π of Martens and Grosse (2015), section 6.3. A zero factor gives no ratio.
            roots = [xp.sqrt(xp.where((means[0] > 0) & (means[1] > 0), m, ones)) for m in means]
            balance = roots[1] / roots[0]
            shifts = [damping**0.5 / balance, damping**0.5 * balance]
        inverses = [side.shifted_inverse(s) for side, s in zip(self.sides, shifts, strict=True)]
        if any(inverse is None for inverse in inverses):
            raise self._singular(damping)
        left, right = [*inverses, None][:2]
        return partial(_sandwich, left, right=right)

    def _singular(self, damping: Scalar) -> CamberError:
        return CamberError(
            f"With damping={constant(damping)} the block of {self.run.name} is singular, within "
            "the precision of its factors. Use a larger damping."
        )

    def positive_spectrum(self, damping: Scalar) -> Array:
        """The damped (G, O, I) eigenvalues. It raises unless they are all positive."""
        if self.is_singular(damping):
            raise self._singular(damping)
        values = self.spectrum() + damping
        if not self.xp.all(values > 0):
            least = float(self.xp.min(constant(self.spectrum())))
            raise CamberError(
                f"With damping={constant(damping)} the block of {self.run.name} is not positive "
                f"definite. Use a damping above {-least:.3g}."
            )
        return values

    def without_partner(self, run: Run) -> "KroneckerBlock | None":
        """Of a block that holds a weight and its bias, the submatrix for one of the two.

        Returns `None` for refitted eigenvalues, as that submatrix is then no Kronecker product.
        """
        assert self.input is not None
        if self.eigenvalues is not None:
            return None
        if run == self.run:
            return self.replace(input=self.input.part(slice(None, -1)), bias=None)
        corner = self.input.part(slice(-1, None))
        return self.replace(run=run, input=corner, arrangement=None, bias=None)


def moving_averages(
    updates: Sequence[tuple[KroneckerBlock, KroneckerBlock, Scalar]],
) -> list[KroneckerBlock]:
    """For each (old, new, decay), the block with factors decay · old + (1 − decay) · new.

    A factor that several blocks share is averaged once, and stays shared. An eigenvalue-corrected
    block takes the new eigenvectors, and averages the two blocks' diagonals in that basis.
    """
    known: dict[Any, Factor] = {}

    def blend(old: Factor, new: Factor, decay: Scalar) -> Factor:
        key = old.identity, new.identity, decay if isinstance(decay, float) else id(decay)
        if key not in known:
            known[key] = Factor(decay * old.entries() + (1 - decay) * new.entries())
        return known[key]

    def average(old: KroneckerBlock, new: KroneckerBlock, decay: Scalar) -> KroneckerBlock:
        if new.eigenvalues is not None:
            projected = old.eigenvalues_in_bases_of(new)
            return new.with_eigenvalues(decay * projected + (1 - decay) * new.eigenvalues)
        inputs = old.input and new.input and blend(old.input, new.input, decay)
        return old.replace(output=blend(old.output, new.output, decay), input=inputs)

    return [average(*update) for update in updates]


def _sandwich(left: Array | None, matrices: Array, right: Array | None) -> Array:
    """left · matrices · rightᵀ, where `None` is the identity."""
    return multiply(left, multiply(right, matrices, -1), -2)
