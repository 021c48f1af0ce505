"""A dense matrix as an operator."""

import math
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from camber.base.errors import CamberError, InvalidArgument
from camber.linalg.arrays import convert, detached, device, epsilon, working_dtype
from camber.linalg.derivatives import constant
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator

_COMPARED_ROWS = 512
_SUMMING_ERROR = 16  # in units of eps: each entry of a computed matrix is a sum of many terms


class Dense(Operator):
    """A matrix of PyTorch, JAX or NumPy. Half precision and integers are widened.

    Args:
        matrix: The (rows, columns) array.
        symmetric: Default: whether it equals its transpose, up to rounding.
        rows: The names of the rows.
        columns: The names of the columns.
    """

    def __init__(
        self,
        matrix: Array,
        *,
        symmetric: bool | None = None,
        rows: Layout | None = None,
        columns: Layout | None = None,
    ) -> None:
        if matrix.ndim != 2:
            raise InvalidArgument(f"A matrix has two axes, not shape {tuple(matrix.shape)}.")
        matrix = np.asarray(matrix) if isinstance(matrix, np.matrix) else matrix
        xp, place = array_namespace(matrix), device(matrix)
        given = matrix.dtype if "float" in str(matrix.dtype) else xp.empty(0, device=place).dtype
        self.matrix = convert(matrix, xp, working_dtype(xp, given), place)
        if symmetric is None:
            symmetric = _is_symmetric(xp, constant(self.matrix), epsilon(xp, given))
        super().__init__(
            matrix.shape,
            self.matrix.dtype,
            place,
            xp,
            symmetric=symmetric,
            rows=rows,
            columns=columns,
        )

    def _matmat(self, V: Array) -> Array:
        return self.matrix @ V

    def _rmatmat(self, U: Array) -> Array:
        return self.matrix.T @ U

    def _with_graph(self) -> Operator:
        return self

    def to_dense(self) -> Array:
        return self.matrix * 1  # a copy that keeps the gradient


def _is_symmetric(xp: Any, matrix: Array, rounding: float) -> bool:
    """Whether a matrix equals its transpose, up to the rounding of its entries.

    Each entry is judged against its own row and column, so that a large entry elsewhere cannot
    hide an asymmetry. Only differences that are rounding errors of the largest entry always pass.
    """
    size = matrix.shape[0]
    if size != matrix.shape[1] or size == 0:
        return size == matrix.shape[1]
    spans = [slice(start, start + _COMPARED_ROWS) for start in range(0, size, _COMPARED_ROWS)]
    row_sizes = xp.concat([xp.max(xp.abs(matrix[span]), axis=1) for span in spans])
    largest = float(xp.max(row_sizes))
    if not math.isfinite(largest):
        raise CamberError("The matrix holds NaN or infinity. Look at how it was computed.")
    relative = min(math.sqrt(rounding), 2**-7) / 2 + rounding
    absolute, roots = min(_SUMMING_ERROR * rounding, relative) * largest, xp.sqrt(row_sizes)
    for span in spans:
        gaps = xp.abs(matrix[span] - matrix[:, span].T)
        if xp.any((gaps > absolute) & (gaps > relative * roots[span, None] * roots)):
            return False
    return True


def to_operator(A: Any, *, differentiable: bool = False) -> Operator:
    """An operator as it is, or a dense matrix as one, which is detached unless `differentiable`."""
    if isinstance(A, Operator):
        return A
    if not is_array_api_obj(A):
        raise InvalidArgument(
            f"Expected an operator or a dense matrix, not a {type(A).__name__}. An objective "
            "becomes one by camber.Hessian or camber.GGN, and a function by camber.as_operator."
        )
    return Dense(A if differentiable else detached(A))
