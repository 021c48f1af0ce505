"""One of the two factors of a Kronecker product, for G groups at once."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from array_api_compat import array_namespace

from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import at_full_precision
from camber.linalg.arrays import device
from camber.linalg.derivatives import (
    Scalar,
    constant,
    first_order_only,
    is_tracked,
    refusing_gradient,
    require_not_traced,
    with_gradient_of,
)
from camber.linalg.kronecker.root import Eigen, Root
from camber.linalg.layout import Array

_SUMMING_ERROR = 512  # in units of eps: a factor is a sum over many rows, however narrow it is


def multiply(side: Array | None, matrices: Array, axis: int) -> Array:
    """Apply (G, n, n) matrices or (G, n) diagonals to an axis (-2 or -1) of (…, G, O, I)."""
    if side is None:
        return matrices
    if side.ndim == 2:
        return matrices * (side[:, :, None] if axis == -2 else side[:, None, :])
    if side.shape[0] == 1:
        side = side[0, ...]  # one large product instead of a batch of them
    return side @ matrices if axis == -2 else matrices @ side.mT


@contextmanager
def _for_cache() -> Iterator[None]:
    """Computes a cached value so that autograd can use it later, whichever mode is on now."""
    torch = sys.modules.get("torch")
    with ExitStack() as stack:
        if torch:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
        yield


class Factor:
    """Symmetric matrices (G, n, n) or their diagonals (G, n), decomposed at most once.

    Args:
        values: The entries, or a low-rank `Root`.
        multiple_of: (F, c) if this factor is c · F. It then reuses the decomposition of F.
    """

    def __init__(
        self, values: Array | Root, multiple_of: "tuple[Factor, Scalar] | None" = None
    ) -> None:
        self._root = None
        if isinstance(values, Root):
            self._root = values
        elif values.ndim == 2 or (values.ndim == 3 and values.shape[1] == values.shape[2]):
            self.array = values
        else:
            raise InvalidArgument(
                f"A Kronecker factor has shape (G, n, n) or (G, n), not {tuple(values.shape)}."
            )
        self.groups, self.width = self.held.shape[0], self.held.shape[-1]
        self.is_diagonal = self.held.ndim == 2
        self._multiple_of = multiple_of

    @cached_property
    def xp(self) -> Any:
        return array_namespace(self.held)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "xp"}  # a module

    @cached_property
    @at_full_precision
    def array(self) -> Array:
        """The entries, as users get them. They are kept, since a user may write to them."""
        assert self._root is not None
        with _for_cache():
            return self._root.entries()

    @property
    def thin(self) -> Root | None:
        """The low-rank root, or `None` once `array` exists and may have been changed."""
        return None if "array" in vars(self) else self._root

    @at_full_precision
    def unchanged_root(self) -> Root | None:
        """The low-rank root, unless `array` has been changed since it was computed from it.

        Decomposing the root whenever possible gives the same eigenvectors, and so the same
        samples, whether or not the user has looked at the entries.
        """
        root = self._root
        is_valid = root is None or self.thin or self.xp.all(root.entries() == self.array)
        return root if is_valid else None

    def entries(self) -> Array:
        """The entries for reading only. Unlike `array`, this keeps a low-rank factor small."""
        return thin.entries() if (thin := self.thin) else self.array

    @property
    def held(self) -> Array:
        """The array that is stored: the rows of the low-rank root, or else the entries."""
        return thin.rows if (thin := self.thin) else self.array

    @property
    def identity(self) -> tuple[int, float | None]:
        """A key that is equal for two factors that were given the same array or root."""
        if thin := self.thin:
            return id(thin.rows), thin.weight if isinstance(thin.weight, float) else id(thin.weight)
        return id(self.array), None

    @property
    def noise(self) -> float:
        """The error of a computed eigenvalue, relative to the largest."""
        if self.is_diagonal:
            return 0.0
        return 4 * math.sqrt(self.width) * float(self.xp.finfo(self.held.dtype).eps)

    @property
    def diagonal(self) -> Array:
        """(G, n)."""
        if thin := self.thin:
            return thin.diagonal()
        return self.array if self.is_diagonal else self.xp.linalg.diagonal(self.array)

    def steps(self) -> tuple[Array, Array | None]:
        """The matrices to `multiply` by in turn: R and then Rᵀ for a root, else the entries."""
        if thin := self.thin:
            return thin.weight * thin.rows, thin.rows.mT
        return self.array, None

    @cached_property
    def eigen(self) -> Eigen:
        """Eigenvalues (G, n) and eigenvectors (G, n, n), which are `None` for a diagonal."""
        with _for_cache():
            return self._eigen()

    def _eigen(self) -> Eigen:
        xp = self.xp
        if self._multiple_of is not None:
            original, scale = self._multiple_of
            values, vectors = original.eigen
            return scale * values, vectors
        if not xp.all(xp.isfinite(self.held)):
            raise CamberError(
                "A Kronecker factor holds NaN or infinity. Check the parameters and the data "
                "from which it was computed."
            )
        if not self.is_diagonal and is_tracked(self.held):
            return self._tracked_eigen()
        if root := self.unchanged_root():
            return root.eigen(lambda small: Factor(small).eigen)
        if self.is_diagonal:
            return self.array, None
        values, vectors = self._decompose()
        # Rounding pushes the zeros of a rank-deficient factor below 0. Real negative values stay.
        noise = max(self.noise, _SUMMING_ERROR * float(xp.finfo(values.dtype).eps))
        floor = -noise * xp.max(xp.abs(values), axis=-1, keepdims=True)
        return xp.where((values < 0) & (values >= floor), xp.zeros_like(values), values), vectors

    def _tracked_eigen(self) -> Eigen:
        """The decomposition of entries that require grad, as after a tensor `decay`.

        Autograd's rule for eigenvectors divides by differences of eigenvalues, and most factors
        have repeated ones. So only the eigenvalues get a gradient.
        """
        entries = self.entries()
        require_not_traced("The decomposition of a Kronecker factor", entries)
        values, vectors = Factor(constant(entries)).eigen
        quotients = self.xp.sum(vectors * (entries @ vectors), axis=-2)
        values = first_order_only(with_gradient_of(values, quotients), "A factor's eigenvalue")
        message = (
            "This result uses the eigenvectors of a Kronecker factor that requires grad, and they "
            "have no stable derivative. Use camber.solve(K, v, damping=...), or detach `decay`."
        )
        return values, refusing_gradient(vectors, entries, message)

    def _decompose(self) -> tuple[Array, Array]:
        xp = self.xp
        size = xp.max(xp.abs(self.array), axis=(-2, -1), keepdims=True)
        size = xp.where(size > 0, size, xp.ones_like(size))
        unit = self.array / size
        try:
            # On a GPU, PyTorch decomposes float32 up to this width by Jacobi's method, which
            # loses digits.
            is_jacobi = getattr(device(unit), "type", None) == "cuda" and self.width <= 512
            found = xp.linalg.eigh(xp.astype(unit, xp.float64) if is_jacobi else unit)
            values, vectors = (xp.astype(part, unit.dtype, copy=False) for part in found)
            converged = bool(xp.all(xp.isfinite(values)) and xp.all(xp.isfinite(vectors)))
        except (RuntimeError, ValueError):  # the LinAlgError of PyTorch, and of NumPy
            converged = False
        if not converged:
            # LAPACK can stall on many tiny eigenvalues. A shift, in double precision, cures it.
            wide = xp.astype(unit, xp.result_type(unit.dtype, xp.float64))
            values, vectors = xp.linalg.eigh(wide + self._unit())
            values, vectors = xp.astype(values - 1, unit.dtype), xp.astype(vectors, unit.dtype)
        return values * size[..., 0], vectors

    def _unit(self) -> Array:
        return self.xp.eye(self.width, dtype=self.array.dtype, device=device(self.array))

    def is_singular(self, shift: Any = 0.0) -> bool:
        """Whether adding `shift`, a number or (G, 1), leaves an eigenvalue that may be zero."""
        xp, values = self.xp, self.eigen[0]
        lost = self.noise * xp.max(xp.abs(values), axis=-1, keepdims=True)
        is_lifted = (values >= 0) & (xp.zeros_like(values) + shift > 0)
        return bool(xp.any((xp.abs(values + shift) <= lost) & ~is_lifted))

    def shifted_inverse(self, shift: Array) -> Array | None:
        """The inverse after adding `shift` (G, 1) to the diagonal; `None` if there is none."""
        xp = self.xp
        if not self.is_diagonal and xp.all(shift[:, 0] > 10 * self.noise * self._norm()):
            # Far above the rounding error, a direct inverse is as good and several times faster.
            try:
                inverse = self._direct_inverse(shift[..., None])
            except (RuntimeError, ValueError):
                return None
            return inverse if xp.all(xp.isfinite(inverse)) else None
        if self.is_singular(shift):
            return None
        values, vectors = self.eigen
        reciprocal = 1 / (values + shift)
        return reciprocal if vectors is None else (vectors * reciprocal[:, None, :]) @ vectors.mT

    def _direct_inverse(self, shift: Array) -> Array:
        if thin := self.thin:
            return thin.shifted_inverse(shift)
        return self.xp.linalg.inv(self.array + shift * self._unit())

    def _norm(self) -> Array:
        return self.xp.linalg.matrix_norm(thin.gram() if (thin := self.thin) else self.array)

    def scaled(self, scale: Scalar) -> "Factor":
        original, earlier = self._multiple_of or (self, 1.0)
        values = thin.scaled(scale) if (thin := self.thin) else scale * self.array
        return Factor(values, (original, earlier * scale))

    def converted(self, convert: Callable[[Array], Array], *, with_bases: bool) -> "Factor":
        """The factor with each of its arrays converted, and `with_bases` its decomposition too."""
        thin = self.thin
        values = Root(convert(thin.rows), float(thin.weight)) if thin else convert(self.array)
        factor = Factor(values)
        if with_bases:
            eigenvalues, vectors = self.eigen
            factor.eigen = convert(eigenvalues), None if vectors is None else convert(vectors)
        return factor

    def part(self, chosen: slice) -> "Factor":
        """The principal submatrices."""
        array = self.entries()
        return Factor(array[:, chosen] if self.is_diagonal else array[:, chosen, chosen])
