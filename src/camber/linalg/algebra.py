"""Operators that are made of other operators."""

import copy
from collections.abc import Iterator
from typing import Any

from camber.base.errors import InvalidArgument
from camber.linalg.arrays import convert
from camber.linalg.derivatives import Scalar, constant, is_exactly
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator


class Derived(Operator):
    """An operator built from others, whose array library, memory budget and rounding it takes."""

    def __init__(
        self,
        operands: list[Operator],
        shape: tuple[int, int],
        *,
        symmetric: bool,
        rows: Layout | None,
        columns: Layout | None,
    ) -> None:
        first = operands[0]
        if any(operand.xp is not first.xp for operand in operands):
            raise InvalidArgument("Operators of different array libraries cannot be combined.")
        dtype = first.dtype
        for operand in operands:
            dtype = dtype if operand.dtype == dtype else first.xp.result_type(dtype, operand.dtype)
        super().__init__(
            shape, dtype, first.device, first.xp, symmetric=symmetric, rows=rows, columns=columns
        )
        self._progress = next((A._progress for A in operands if A._progress is not None), None)
        self._memory = min((A._memory for A in operands if A._memory is not None), default=None)
        self._operands = operands

    @property
    def product_eps(self) -> float:
        return max(A.product_eps for A in self._operands)

    def _with_graph(self) -> Operator:
        operands = {id(A): A._with_graph() for A in self._operands}

        def replaced(value: Any) -> Any:
            is_list = isinstance(value, list)
            return list(map(replaced, value)) if is_list else operands.get(id(value), value)

        copied = copy.copy(self)
        vars(copied).update({name: replaced(value) for name, value in vars(self).items()})
        return copied

    def _own(self, array: Array) -> Array:
        """An operand's product, in this operator's dtype and on its device."""
        return convert(array, self.xp, self.dtype, self.device)


class Shifted(Derived):
    """factor · A + damping · I."""

    def __init__(self, operand: Operator, factor: Scalar, damping: Scalar) -> None:
        super().__init__(
            [operand],
            operand.shape,
            symmetric=operand.symmetric,
            rows=operand.row_layout,
            columns=operand.column_layout,
        )
        self.operand, self.factor, self.damping = operand, factor, damping
        self.is_damped = not is_exactly(damping, 0)

    def _shift(self, product: Array, V: Array) -> Array:
        if not is_exactly(self.factor, 1):
            product = self.factor * product
        return product + self.damping * V if self.is_damped else product

    def _matmat(self, V: Array) -> Array:
        return self._shift(self.operand._matmat(V), V)

    def _rmatmat(self, U: Array) -> Array:
        return self._shift(self.operand._rmatmat(U), U)

    def _dense(self) -> Array | None:
        if (dense := self.operand._dense()) is None:
            return None
        size = self.shape[0] * self.is_damped
        return self._shift(dense, self.xp.eye(size, dtype=self.dtype, device=self.device))

    def _block(self, rows: Layout, columns: Layout) -> Operator:
        square = rows == columns and self.row_layout == self.column_layout
        if self.is_damped and not square:
            return super()._block(rows, columns)
        return Shifted(self.operand._block(rows, columns), self.factor, self.damping)

    def _minibatches(self) -> Iterator[Operator]:
        return (Shifted(A, self.factor, self.damping) for A in self.operand._minibatches())

    def _describe(self) -> str:
        text = self.operand._describe()
        factor, damping = (float(constant(x)) for x in (self.factor, self.damping))
        text = text if factor == 1 else f"{factor:g} * {text}"
        return f"({text} + {damping:g} * I)" if damping else text


class Constant(Shifted):
    """A matrix that does not depend on the model's parameters."""

    def __init__(self, operand: Operator) -> None:
        super().__init__(operand, 1.0, 0.0)

    def _with_graph(self) -> Operator:
        return self


class Transposed(Derived):
    """Aᵀ."""

    def __init__(self, operand: Operator) -> None:
        super().__init__(
            [operand],
            (operand.shape[1], operand.shape[0]),
            symmetric=False,
            rows=operand.column_layout,
            columns=operand.row_layout,
        )
        self.operand = operand

    @property
    def T(self) -> Operator:
        return self.operand

    def _matmat(self, V: Array) -> Array:
        return self.operand._rmatmat(V)

    def _rmatmat(self, U: Array) -> Array:
        return self.operand._matmat(U)

    def _block(self, rows: Layout, columns: Layout) -> Operator:
        return self.operand._block(columns, rows).T

    def _describe(self) -> str:
        return f"{self.operand._describe()}.T"


class Sum(Derived):
    """A + B."""

    def __init__(self, left: Operator, right: Operator) -> None:
        if left.shape != right.shape:
            raise InvalidArgument(f"{left!r} and {right!r} cannot be added: their shapes differ.")
        super().__init__(
            [left, right],
            left.shape,
            symmetric=(left.symmetric and right.symmetric) or left.T is right or right.T is left,
            rows=_common(left.row_layout, right.row_layout),
            columns=_common(left.column_layout, right.column_layout),
        )
        self.left, self.right = left, right

    def _matmat(self, V: Array) -> Array:
        return self._own(self.left @ V) + self._own(self.right @ V)

    def _rmatmat(self, U: Array) -> Array:
        return self._own(self.left.T @ U) + self._own(self.right.T @ U)

    def _block(self, rows: Layout, columns: Layout) -> Operator:
        if not all(A.row_layout and A.column_layout for A in (self.left, self.right)):
            return super()._block(rows, columns)
        block = Sum(self.left._block(rows, columns), self.right._block(rows, columns))
        block.symmetric = block.symmetric or (self.symmetric and rows == columns)
        return block

    def _describe(self) -> str:
        return f"({self.left._describe()} + {self.right._describe()})"


class Product(Derived):
    """A B. It is known to be symmetric if it reads the same when transposed, as Jᵀ H J does."""

    def __init__(self, left: Operator, right: Operator) -> None:
        if left.shape[1] != right.shape[0]:
            raise InvalidArgument(f"{left!r} and {right!r} cannot be multiplied: shapes differ.")
        _common(left.column_layout, right.row_layout)
        factors = _factors(left) + _factors(right)
        super().__init__(
            [left, right],
            (left.shape[0], right.shape[1]),
            symmetric=factors == _transposed(factors),
            rows=left.row_layout,
            columns=right.column_layout,
        )
        self.left, self.right = left, right

    def _matmat(self, V: Array) -> Array:
        return self._own(self.left @ (self.right @ V))

    def _rmatmat(self, U: Array) -> Array:
        return self._own(self.right.T @ (self.left.T @ U))

    def _dense(self) -> Array | None:
        return self.left._dense_times_transposed(self.right.T)

    def _describe(self) -> str:
        return f"{self.left._describe()} @ {self.right._describe()}"


class Restricted(Derived):
    """The submatrix for some slices of the rows and of the columns.

    A vector is padded with zeros, multiplied by the whole operator, and the rows are sliced out.
    """

    def __init__(
        self,
        operand: Operator,
        row_runs: list[slice],
        column_runs: list[slice],
        rows: Layout | None = None,
        columns: Layout | None = None,
    ) -> None:
        super().__init__(
            [operand],
            (_length(row_runs), _length(column_runs)),
            symmetric=operand.symmetric and row_runs == column_runs,
            rows=rows,
            columns=columns,
        )
        self.operand, self.row_runs, self.column_runs = operand, row_runs, column_runs

    @classmethod
    def to_names(cls, operand: Operator, rows: Layout | None, columns: Layout | None) -> Operator:
        """The submatrix for some parameters. `None` keeps all rows, or all columns."""

        def runs(chosen: Layout | None, whole: Layout | None, size: int) -> list[slice]:
            return (
                [whole.slices[n] for n in chosen.shapes] if chosen and whole else [slice(0, size)]
            )

        row_runs = runs(rows, operand.row_layout, operand.shape[0])
        column_runs = runs(columns, operand.column_layout, operand.shape[1])
        return cls(operand, row_runs, column_runs, rows, columns)

    def _matmat(self, V: Array) -> Array:
        product = self.operand._matmat(self._pad(V, self.column_runs, self.operand.shape[1]))
        return self.xp.concat([product[run] for run in self.row_runs])

    def _rmatmat(self, U: Array) -> Array:
        product = self.operand._rmatmat(self._pad(U, self.row_runs, self.operand.shape[0]))
        return self.xp.concat([product[run] for run in self.column_runs])

    def _pad(self, V: Array, runs: list[slice], size: int) -> Array:
        def zeros(count: int) -> Array:
            return self.xp.zeros((count, V.shape[1]), dtype=self.dtype, device=self.device)

        pieces, filled, used = [], 0, 0
        for run in runs:
            length = run.stop - run.start
            pieces += [zeros(run.start - filled), V[used : used + length]]
            filled, used = run.stop, used + length
        return self.xp.concat([*pieces, zeros(size - filled)])

    def _minibatches(self) -> Iterator[Operator]:
        for batch in self.operand._minibatches():
            yield Restricted(
                batch, self.row_runs, self.column_runs, self.row_layout, self.column_layout
            )

    def _describe(self) -> str:
        return f"{self.operand._describe()}.block(…)"


def _length(runs: list[slice]) -> int:
    return sum(run.stop - run.start for run in runs)


def _common(first: Layout | None, second: Layout | None) -> Layout | None:
    if first and second and first != second:
        raise InvalidArgument(
            "The two operators are over different parameters. Build both with the same `params`, "
            "or take the same block of each."
        )
    return first or second


def _factors(A: Operator) -> list[tuple[Any, bool]]:
    """The factors of a product, without its scalars, each with whether it is transposed."""
    if isinstance(A, Product):
        return _factors(A.left) + _factors(A.right)
    if isinstance(A, Transposed):
        return _transposed(_factors(A.operand))
    if isinstance(A, Shifted) and not A.is_damped:
        return _factors(A.operand)
    return [(A, False)]


def _transposed(factors: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
    return [(A, not (flipped or A.symmetric)) for A, flipped in reversed(factors)]
