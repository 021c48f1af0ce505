"""What every algorithm starts from: checked products, seeded probes and safe norms."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from camber.base.errors import CamberError, InvalidArgument
from camber.base.memory import claiming, require_fit
from camber.base.progress import progress_bar
from camber.linalg.arrays import (
    convert,
    detached,
    finite_scalar,
    itemsize,
    to_numpy,
    working_dtype,
)
from camber.linalg.dense import to_operator
from camber.linalg.derivatives import is_tracked, refusing_gradient, require_not_traced
from camber.linalg.layout import Array
from camber.linalg.operator import Operator
from camber.linalg.space import Space

# Sizes follow from a fixed budget, not from the free memory, so that every run and every rank
# takes the same steps.
_DEFAULT_BUDGET = 2**32
_CHUNK_BYTES = 2**27
_CHUNK_VECTORS = 32
_DEFAULT_TOLERANCES = ((1e-12, 1e-8), (1e-6, 1e-4), (2**-7, 2e-2))  # by the largest product_eps
_SIGNS_OF_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1
_PRIVATE_STREAM = 0x63616D62  # keeps probes apart from what a user draws with the same seed


class Products:
    """A square operator as an algorithm sees it: in float32 at least, counted and checked.

    Vectors are rows here, (k, P), so that each is contiguous. As a context manager it shows
    a progress bar.

    Attributes:
        count: The products so far.
        tracked: Whether a product has required grad. The operator then depends on tensors that
            do, and the result of the algorithm must be connected to them.
    """

    def __init__(
        self,
        A: Any,
        label: str,
        *,
        seed: int = 0,
        symmetric: bool = True,
        create_graph: bool = False,
    ) -> None:
        A = to_operator(A, differentiable=True)
        self.operator: Operator = A
        if A.shape[0] != A.shape[1] or A.space.size == 0:
            raise InvalidArgument(
                f"{label} needs a square matrix that is not empty, not {A!r}. "
                "For a rectangular one, use A.T @ A."
            )
        if symmetric and not A.symmetric:
            raise InvalidArgument(
                f"{label} needs a symmetric matrix, and {A!r} is not known to be one. "
                "Use (A + A.T) / 2 or A.T @ A."
            )
        if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
            raise InvalidArgument(f"seed must be an integer that is not negative, not {seed!r}.")
        self.xp: Any = A.xp
        self.device: Any = A.device
        self.space: Space = A.space
        self.size: int = self.space.size
        self.dtype: Any = working_dtype(A.xp, A.dtype)
        if create_graph:
            A._require_whole("create_graph")
        self.tracked: bool = create_graph
        self._differentiable: Operator = A._with_graph() if create_graph else A
        self.vector_bytes: int = self.space.longest * itemsize(self.dtype)
        self.width: int = max(1, min(_CHUNK_VECTORS, _CHUNK_BYTES // self.vector_bytes))
        self.label: str = label
        self.seed: int = int(seed)
        self.count: int = 0
        self.expected: int | None = None
        self.held_vectors: int = 0
        self._bar: Any = progress_bar(False, label, None, "product")

    @property
    def rounding(self) -> float:
        """The relative rounding error of a product. It may rise with the first product."""
        return self.operator.product_eps

    @property
    def default_tolerance(self) -> float:
        rounding = self.rounding
        coarsest = min(2.5 * rounding, 0.5)
        return next((tol for limit, tol in _DEFAULT_TOLERANCES if rounding <= limit), coarsest)

    def __enter__(self) -> "Products":
        self._bar = progress_bar(self.operator._progress, self.label, self.expected, "product")
        self._bar.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.__exit__(*exception)

    def __call__(self, rows: Array) -> Array:
        """The product with a (P,) vector, or with each row of a (k, P) array, detached."""
        product = self.uncounted(self.operator, rows)
        self.add(1 if rows.ndim == 1 else rows.shape[0])
        return product

    def add(self, count: int) -> None:
        self.count += count
        self._bar.update(count)

    def uncounted(self, operator: Operator, rows: Array) -> Array:
        with claiming(self.held_vectors * self.vector_bytes):
            product = operator @ rows if rows.ndim == 1 else (operator @ rows.T).T
        require_not_traced(self.label, product)
        self.tracked = self.tracked or is_tracked(product)
        product = self.array(detached(product))
        if not math.isfinite(float(self.space.total(self.xp.sum(product)))):
            raise CamberError(
                f"A product with {self.operator!r} holds NaN or infinity. Look for them in the "
                "model and the data, or use a wider dtype if it overflows."
            )
        return product

    def with_graph(self, rows: Array) -> Array:
        """The product with each row of a (k, P) array, with its autograd graph."""
        self.add(rows.shape[0])
        return self.array((self._differentiable @ rows.T).T)

    def not_differentiable(self, value: Array, advice: str) -> Array:
        """A result whose backward pass raises, if the operator depends on tracked tensors.

        A detached result would silently add nothing to the gradient of a larger loss.
        """
        if not self.tracked:
            return value
        message = f"This result of {self.label} is not differentiable in the matrix. {advice}"
        return refusing_gradient(value, self.operator @ self.normal(0), message)

    def array(self, values: Any) -> Array:
        """Numbers or an array of any library, in the working type and on the device."""
        values = values if hasattr(values, "dtype") else np.asarray(values)
        return convert(values, self.xp, self.dtype, self.device)

    def _generator(self, index: int) -> np.random.Generator:
        return np.random.default_rng([_PRIVATE_STREAM, self.seed, index])

    def normal(self, index: int) -> Array:
        """A (P,) Gaussian vector, which depends on the seed and the index alone."""
        draw: Any = partial(self._generator(index).standard_normal, dtype=np.float32)
        return self.array(self.space.own(draw))

    def signs(self, indices: range) -> Array:
        """A row of random signs for each index, which depends on the seed and that index alone."""
        draws = [self._generator(index).bytes((self.size + 7) // 8) for index in indices]
        if self.space.is_sharded:
            bits = np.stack([self.space.own(_bit_reader(draw)) for draw in draws])
            return 2 * self.array(bits) - 1
        # Packed bits are sent to the device and unpacked there: sending floats would stall a GPU.
        xp, packed = self.xp, np.frombuffer(b"".join(draws), dtype=np.uint8)
        rows = xp.astype(convert(packed, xp, xp.uint8, self.device), xp.int32)
        signs = xp.take(self.array(_SIGNS_OF_BYTES), rows, axis=0)
        return xp.reshape(signs, (len(draws), -1))[:, : self.size]

    @property
    def affordable(self) -> int:
        """How many vectors the budget holds."""
        return (self.operator._memory or _DEFAULT_BUDGET) // self.vector_bytes

    def require_room(self, vectors: int, alternative: str) -> None:
        """Reserves memory for so many vectors, out of the operator's budget, or refuses."""
        self.held_vectors = vectors
        require_fit(
            f"{self.label}, with {vectors:,} vectors of {self.size:,} entries,",
            vectors * self.vector_bytes,
            alternative,
            device=self.device,
            budget=self.operator._memory,
        )


def _bit_reader(data: bytes) -> Callable[[int], np.ndarray]:
    """A function that gives the next so many bits."""
    packed, position = np.frombuffer(data, np.uint8), 0

    def read(count: int) -> np.ndarray:
        nonlocal position
        (start, skipped), position = divmod(position, 8), position + count
        return np.unpackbits(packed[start : position // 8 + 1])[skipped : skipped + count]

    return read


def checked_tolerance(tol: float | None) -> float | None:
    if tol is not None and not 0 <= (tol := finite_scalar("tol", tol)) < 1:
        raise InvalidArgument(f"tol is relative, so it must be in [0, 1), not {tol}.")
    return tol


def host(array: Array) -> np.ndarray:
    """A small array as NumPy float64, in which the algorithms do their scalar work."""
    return to_numpy(array).astype(np.float64)
