"""A Kronecker factor of low rank, stored as R in place of RᵀR."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from array_api_compat import array_namespace

from camber.base.errors import InvalidArgument
from camber.linalg.arrays import device
from camber.linalg.derivatives import Scalar
from camber.linalg.layout import Array

Eigen = tuple[Array, Any]


@dataclass(frozen=True, eq=False)
class Root:
    """The (G, n, n) matrices `weight` · RᵀR, for (G, r, n) `rows` R with 0 < r ≤ n / 2.

    Products, the decomposition and the inverse are all cheaper from R than from the entries.
    """

    rows: Array
    weight: Scalar = 1.0

    def __post_init__(self) -> None:
        if self.rows.ndim != 3 or not self.is_thin(*self.rows.shape[1:]):
            raise InvalidArgument(f"Rows of shape {tuple(self.rows.shape)} are no thin root.")

    @staticmethod
    def is_thin(rows: int, width: int) -> bool:
        return 0 < 2 * rows <= width

    @property
    def xp(self) -> Any:
        return array_namespace(self.rows)

    def scaled(self, scale: Scalar) -> Self:
        return replace(self, weight=scale * self.weight)

    def entries(self) -> Array:
        return self.weight * (self.rows.mT @ self.rows)

    def diagonal(self) -> Array:
        """(G, n)."""
        return self.weight * self.xp.sum(self.rows * self.rows, axis=1)

    def gram(self) -> Array:
        """The (G, r, r) matrices `weight` · RRᵀ, which have the same nonzero eigenvalues."""
        return self.weight * (self.rows @ self.rows.mT)

    def eigen(self, decompose: Callable[[Array], Eigen]) -> Eigen:
        """Eigenvalues and eigenvectors, from those that `decompose` gives of r × r matrices.

        With Rᵀ = QT, the first r columns of Q span the range. The rest have eigenvalue 0 exactly.
        """
        xp, (groups, rank, width) = self.xp, self.rows.shape
        basis, triangle = xp.linalg.qr(self.rows.mT, mode="complete")
        triangle = triangle[:, :rank, :]
        values, vectors = decompose(self.weight * (triangle @ triangle.mT))
        zeros = xp.zeros((groups, width - rank), dtype=values.dtype, device=device(values))
        bases = basis[..., rank:], basis[..., :rank] @ vectors
        return xp.concat([zeros, values], axis=-1), xp.concat(bases, axis=-1)

    def shifted_inverse(self, shift: Array) -> Array:
        """The inverse after adding a positive (G, 1, 1) `shift` to the diagonal, by Woodbury."""
        xp, rows = self.xp, self.rows
        small, large = (xp.eye(n, dtype=rows.dtype, device=device(rows)) for n in rows.shape[1:])
        solved = xp.linalg.solve(self.gram() + shift * small, self.weight * rows)
        return (large - rows.mT @ solved) / shift
