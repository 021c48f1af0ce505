"""A dense matrix as an operator."""

import math
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj

from camber.base.errors import CamberError, InvalidArgument
from camber.linalg.arrays import convert, detached, epsilon, working_dtype
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator

_COMPARED_ROWS = 512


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
        matrix = np.asarray(matrix) if isinstance(matrix, np.matrix) else detached(matrix)
        xp, place = array_namespace(matrix), device(matrix)
        given = matrix.dtype if "float" in str(matrix.dtype) else xp.empty(0, device=place).dtype
        self.matrix = convert(matrix, xp, working_dtype(xp, given), place)
        if symmetric is None:
            rounding = epsilon(xp, given)
            symmetric = _is_symmetric(
                xp, self.matrix, min(math.sqrt(rounding), 2**-7) / 2 + rounding
            )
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

    def to_dense(self) -> Array:
        return self.xp.asarray(self.matrix, device=self.device, copy=True)


def _is_symmetric(xp: Any, matrix: Array, tolerance: float) -> bool:
    size = matrix.shape[0]
    if size != matrix.shape[1]:
        return False
    largest = gap = 0.0
    for start in range(0, size, _COMPARED_ROWS):
        span = slice(start, start + _COMPARED_ROWS)
        entry = float(xp.max(xp.abs(matrix[span])))
        if not math.isfinite(entry):
            raise CamberError("The matrix holds NaN or infinity. Look at how it was computed.")
        largest = max(largest, entry)
        gap = max(gap, float(xp.max(xp.abs(matrix[span] - matrix[:, span].T))))
    return gap <= tolerance * largest


def to_operator(A: Any) -> Operator:
    """An operator as it is, or a dense matrix as one."""
    if isinstance(A, Operator):
        return A
    if not is_array_api_obj(A):
        raise InvalidArgument(
            f"Expected an operator or a dense matrix, not a {type(A).__name__}. An objective "
            "becomes one by camber.Hessian or camber.GGN, and a function by camber.as_operator."
        )
    return Dense(A)
