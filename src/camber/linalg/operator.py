"""A matrix that is known by its products."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, Self

import numpy as np
from array_api_compat import is_array_api_obj, is_jax_namespace

from camber.base.errors import CamberError, InvalidArgument, require_count
from camber.base.float32 import at_full_precision
from camber.base.memory import require_fit
from camber.base.progress import progress_bar
from camber.linalg.arrays import (
    as_scalar,
    convert,
    device as device_of,
    epsilon,
    itemsize,
    to_numpy,
)
from camber.linalg.derivatives import Scalar, constant, is_tracked, require_library, scalar
from camber.linalg.layout import Array, Layout
from camber.linalg.space import Space

_CHUNK_BYTES = 2**26
_CHUNK_COLUMNS = 256


def _algebra() -> Any:
    from camber.linalg import algebra  # imported late: its classes derive from `Operator`

    return algebra


class Operator:
    """A matrix that is known by its products.

    `A @ v` takes a (P,) vector, a (P, k) matrix or a dict from parameter name to tensor, and
    answers in the same form. `A + B`, `A - B`, `c * A`, `A / c`, `A @ B` and `A.T` are operators
    again, and compute nothing until they are applied. Products are differentiable in the vector
    and in scalars such as `c`.

    Attributes:
        shape: The numbers of rows and columns.
        dtype: The type of its products.
        device: Where its products are.
        symmetric: Whether it is known to equal its transpose.
    """

    __array_ufunc__ = None  # so that NumPy leaves `scalar * A` to this class

    _progress: bool | None = None
    _memory: int | None = None

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: Any,
        device: Any,
        xp: Any,
        *,
        symmetric: bool,
        rows: Layout | None = None,
        columns: Layout | None = None,
    ) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        self.dtype = dtype
        self.device = device
        self.xp = xp
        self.symmetric = symmetric
        self.row_layout = (rows or columns) if symmetric else rows
        self.column_layout = (columns or rows) if symmetric else columns

    @property
    def product_eps(self) -> float:
        """The relative rounding error of a product. Default tolerances follow from it.

        It is the machine epsilon of `dtype`, unless the products are computed in a coarser type,
        as for a model in half precision. An operator may learn that only from its first product.
        """
        return epsilon(self.xp, self.dtype)

    @property
    def space(self) -> Space:
        """Where the entries of the vectors that it takes are."""
        return self.column_layout.space if self.column_layout else Space(self.shape[1])

    def _matmat(self, V: Array) -> Array:
        """The product with a (columns, k) array of this operator's dtype and device.

        It must be differentiable in `V`.
        """
        raise NotImplementedError

    def _rmatmat(self, U: Array) -> Array:
        """The transpose's product with a (rows, k) array. Needed where there is no symmetry."""
        if self.symmetric:
            return self._matmat(U)
        raise CamberError(f"{self!r} has no transpose. Build it with `rmatvec`.")

    def _block(self, rows: Layout, columns: Layout) -> "Operator":
        """The submatrix for some parameters as rows and some as columns."""
        return _algebra().Restricted.to_names(self, rows, columns)

    def _dense(self) -> Array | None:
        """The matrix, if there is a faster way to it than a product for each column."""
        return None

    def _dense_times_transposed(self, other: "Operator") -> Array | None:
        """The same for this operator times the transpose of another."""
        return None

    def _with_graph(self) -> "Operator":
        """The same matrix, with products that are differentiable in the model's parameters."""
        raise CamberError(
            f"{self._describe()} is not differentiable in the parameters. create_graph=True takes "
            "the Hessian, the exact GGN, and their sums, blocks and products."
        )

    def _minibatches(self) -> Iterator["Operator"]:
        """One operator for each batch of the data, scaled to estimate this whole operator."""
        raise CamberError(
            f"{self!r} is not a sum over batches, so it has no mini-batch mode. "
            "Use minibatch=False."
        )

    @at_full_precision
    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Operator):
            return _algebra().Product(self, other)
        if isinstance(other, Mapping):
            result = self @ self._flatten(other)
            return self.row_layout.unflatten(result) if self.row_layout else result
        V = self._columns(other)
        if V.shape[1] == 0:
            return self.xp.zeros((self.shape[0], 0), dtype=self.dtype, device=self.device)
        result = self._matmat(V)
        result = result[:, 0] if other.ndim == 1 else result
        is_published = self.space.accept(other) is not other
        return self.row_layout.space.publish(result) if self.row_layout and is_published else result

    def __rmatmul__(self, other: Any) -> Any:
        if not is_array_api_obj(other):
            return NotImplemented
        return (self.T @ other.T).T if other.ndim == 2 else self.T @ other

    def _flatten(self, tensors: Mapping[str, Array]) -> Array:
        if self.column_layout is None:
            raise InvalidArgument(
                f"The columns of {self!r} have no names. Pass a flat vector in place of the dict."
            )
        return self.column_layout.flatten(tensors)

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """A (P,) vector, such as an eigenvector, as a dict from parameter name to tensor."""
        if self.column_layout is None:
            raise InvalidArgument(f"The columns of {self!r} have no names.")
        vector = self.space.accept(vector)
        if getattr(vector, "shape", None) != (self.shape[1],):
            raise InvalidArgument(
                f"unflatten takes one array of shape ({self.shape[1]},), such as .vectors[:, 0]."
            )
        return self.column_layout.unflatten(vector)

    def _columns(self, vectors: Any, dtype: Any = None) -> Array:
        """A (P,) or (P, k) argument, checked, as a (P, k) array of this operator's kind."""
        size, vectors = self.shape[1], self.space.accept(vectors)
        if not is_array_api_obj(vectors):
            raise InvalidArgument(
                f"An operator takes an array of shape ({size},) or ({size}, k), or a dict from "
                f"name to tensor, not a {type(vectors).__name__}."
            )
        if vectors.ndim not in (1, 2) or vectors.shape[0] != size:
            raise InvalidArgument(
                f"{self!r} takes shape ({size},) or ({size}, k), not {tuple(vectors.shape)}."
            )
        require_library("The vector", vectors, self.xp)
        V = convert(vectors, self.xp, self.dtype if dtype is None else dtype, self.device)
        return V[:, None] if V.ndim == 1 else V

    def _scalar(self, name: str, value: Any) -> Scalar:
        """A checked scalar argument: a float, or a 0-d array if it needs a gradient."""
        return scalar(name, value, self.xp, self.dtype, self.device)

    def __add__(self, other: Any) -> "Operator":
        if not isinstance(other, Operator):
            raise InvalidArgument(
                f"An operator is added to another operator, not to a {type(other).__name__}. "
                "For A + c·I, use A.damped(c)."
            )
        return _algebra().Sum(self, other)

    def __radd__(self, other: Any) -> "Operator":
        is_start_of_sum = not is_tracked(other) and as_scalar(other) == 0
        return self if is_start_of_sum else self + other

    def __sub__(self, other: Any) -> "Operator":
        return self + -other

    def __neg__(self) -> "Operator":
        return self * -1

    def __mul__(self, factor: Any) -> "Operator":
        return _algebra().Shifted(self, self._scalar("The factor of an operator", factor), 0.0)

    def __rmul__(self, factor: Any) -> "Operator":
        return self * factor

    def __truediv__(self, divisor: Any) -> "Operator":
        divisor = self._scalar("The divisor of an operator", divisor)
        if constant(divisor) == 0:
            raise InvalidArgument("An operator cannot be divided by zero.")
        return self * (1 / divisor)

    @property
    def T(self) -> "Operator":
        """The transpose."""
        return self if self.symmetric else _algebra().Transposed(self)

    def damped(self, damping: Scalar) -> "Operator":
        """A + damping · I."""
        if self.shape[0] != self.shape[1]:
            raise InvalidArgument(f"Only a square operator can be damped, not {self!r}.")
        return _algebra().Shifted(self, 1.0, self._scalar("damping", damping))

    def block(self, rows: Any, columns: Any = None) -> "Operator":
        """The part for some parameters. Off the diagonal of a Hessian it is the mixed derivative.

        Args:
            rows: Names, glob patterns, modules or tensors. They keep the operator's order.
                Where only the columns are parameters, as in a Jacobian, this chooses columns.
            columns: The same for the columns. Default: those of `rows`.
        """
        row_layout, column_layout = self.row_layout, self.column_layout
        if row_layout and column_layout:
            chosen = row_layout.select(rows)
            return self._block(chosen, column_layout.select(rows if columns is None else columns))
        if columns is None and (row_layout or column_layout):
            return _algebra().Restricted.to_names(
                self,
                row_layout.select(rows) if row_layout else None,
                column_layout.select(rows) if column_layout else None,
            )
        raise InvalidArgument(
            f"The rows or columns of {self!r} have no names, so they cannot be chosen by name."
        )

    def block_diagonal(self, split: int = 1) -> "Operator":
        """One block per parameter and zeros elsewhere, with the blocks by name in `.blocks`.

        Args:
            split: Divide each parameter, along its first axis, into at most this many blocks, as
                `torch.chunk` does.
        """
        require_count("split", split)
        self._require_whole("block_diagonal")
        if self.column_layout is None or self.row_layout != self.column_layout:
            raise InvalidArgument(
                f"A block diagonal needs the same parameters as rows and columns; {self!r} has not."
            )
        from camber.linalg.block_diagonal import diagonal_blocks

        return diagonal_blocks(self, self.column_layout, split)

    @at_full_precision
    def to_dense(self) -> Array:
        """The matrix itself. It is refused at once if it cannot fit."""
        self._require_whole("A dense matrix")
        xp, (rows, columns), entry = self.xp, self.shape, itemsize(self.dtype)
        immutable = is_jax_namespace(xp)
        require_fit(
            f"A dense {rows:,} × {columns:,} matrix",
            rows * columns * entry * (2 if immutable else 1),
            "Use products (A @ v), an algorithm such as eigh, or a part of it (A.block).",
            device=self.device,
            budget=self._memory,
        )
        if (dense := self._dense()) is not None:
            return dense
        if rows < columns:
            return self.T.to_dense().T
        width = max(1, min(_CHUNK_COLUMNS, _CHUNK_BYTES // max(rows * entry, 1)))
        with progress_bar(self._progress, "to_dense", columns, "column") as bar:
            chunks = self._column_chunks(width, bar)
            if immutable:
                return xp.concat([chunk for _, chunk in chunks], axis=1)
            dense = xp.empty(self.shape, dtype=self.dtype, device=self.device)
            for start, chunk in chunks:
                dense[:, start : start + width] = chunk
        return dense

    def _require_whole(self, what: str) -> None:
        if any(x and x.space.is_sharded for x in (self.row_layout, self.column_layout)):
            raise CamberError(f"{what} needs whole vectors, and the model is sharded.")

    def _column_chunks(self, width: int, bar: Any) -> Iterator[tuple[int, Array]]:
        """The columns of the matrix, `width` at a time, each chunk with its first index."""
        xp = self.xp
        positions = xp.arange(self.shape[1], device=self.device)
        for start in range(0, self.shape[1], width):
            units = xp.astype(positions[start : start + width, None] == positions, self.dtype)
            yield start, self._matmat(units.T)
            bar.update(units.shape[0])

    def to_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator` that takes and returns NumPy arrays."""
        from scipy.sparse.linalg import LinearOperator

        self._require_whole("SciPy")

        def forward(V: np.ndarray) -> np.ndarray:
            return np.require(to_numpy(self @ np.asarray(V)), requirements="W")

        def backward(U: np.ndarray) -> np.ndarray:
            return np.require(to_numpy(self.T @ np.asarray(U)), requirements="W")

        dtype = np.float64 if itemsize(self.dtype) == 8 else np.float32
        return LinearOperator(
            self.shape, forward, rmatvec=backward, matmat=forward, rmatmat=backward, dtype=dtype
        )

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        # Modules and JAX devices cannot be pickled. An empty array stands for the device, so it
        # also follows the other arrays when `torch.load(map_location=...)` moves them.
        on_device = self.xp.empty(0, device=self.device)
        return {**vars(self), "xp": self.xp.__name__, "device": on_device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, xp=import_module(state["xp"]), device=device_of(state["device"]))

    def _describe(self) -> str:
        """What this operator is, as a formula."""
        return type(self).__name__

    def __repr__(self) -> str:
        dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
        return f"<{self._describe()}: {self.shape[0]:,} × {self.shape[1]:,}, {dtype}>"
