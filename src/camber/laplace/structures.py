"""The curvature C of a posterior, and what is needed of C + D for a diagonal D."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import warn
from camber.base.float32 import at_full_precision
from camber.base.memory import require_fit
from camber.linalg.algorithms.eigen import eigh
from camber.linalg.arrays import convert, device, epsilon, itemsize, to_numpy
from camber.linalg.derivatives import Scalar
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.layout import Array, Layout
from camber.linalg.operator import Operator

_DENSE_COPIES = 4  # The matrix, its eigenvectors, and the work of decomposing it.

Dampings = Mapping[str, Scalar]
"""The entry of D for each parameter."""


class Structure(ABC):
    """A positive semi-definite matrix over the parameters.

    Attributes:
        curvature: It, in the form in which it is saved.
        groups: The parameters, with those together that must have one damping.
    """

    def __init__(self, curvature: Any, layout: Layout, like: Array) -> None:
        self.curvature, self.layout = curvature, layout
        self._like, self.dtype, self.device = like, like.dtype, device(like)
        self.groups = [[name] for name in layout.shapes]

    @property
    def xp(self) -> Any:
        return array_namespace(self._like)

    @abstractmethod
    def log_ratio(self, dampings: Dampings) -> Array:
        """log det (C + D) − log det D."""

    @abstractmethod
    def derivatives(self, dampings: Dampings) -> tuple[np.ndarray, np.ndarray]:
        """Those of `log_ratio` in the logarithm of each group's damping.

        Returns:
            The negative gradient, which counts the parameters that the data determines (MacKay
            1992). And the Hessian, or an upper bound that is exact if all dampings move together.
        """

    @abstractmethod
    def draws(self, dampings: Dampings, count: int, seed: int | None) -> dict[str, Array]:
        """(count, …) draws from N(0, (C + D)⁻¹)."""

    def flat_draws(self, dampings: Dampings, seeds: Iterable[int]) -> Array:
        """(P, draws). Each has its own seed, so none depends on how many are made at once."""
        xp, draws = self.xp, (self.draws(dampings, 1, seed).values() for seed in seeds)
        return xp.stack([xp.concat([xp.reshape(x, (-1,)) for x in own]) for own in draws], axis=1)

    def _noise(self, generator: np.random.Generator, *shape: int) -> Array:
        precision: Any = np.float64 if itemsize(self.dtype) == 8 else np.float32
        noise = generator.standard_normal(shape, dtype=precision)
        return convert(noise, self.xp, self.dtype, self.device)


class Blocks(Structure):
    """A structure in which each eigenvector lies within one group."""

    @abstractmethod
    def _spectra(self) -> Iterator[tuple[str, Array]]:
        """All eigenvalues, in parts that each go with one parameter's damping."""

    def log_ratio(self, dampings: Dampings) -> Array:
        return sum(self.xp.sum(self.xp.log1p(x / dampings[name])) for name, x in self._spectra())

    def derivatives(self, dampings: Dampings) -> tuple[np.ndarray, np.ndarray]:
        place = {name: index for index, group in enumerate(self.groups) for name in group}
        places, sums, xp = [], [], self.xp
        for name, values in self._spectra():
            shares = values / (values + dampings[name])
            places.append(place[name])
            sums.append(xp.stack([xp.sum(shares), xp.sum(shares * (1 - shares))]))
        first, second = (
            np.bincount(places, x, len(self.groups)) for x in to_numpy(xp.stack(sums)).T
        )
        return first, np.diag(second)


class Kronecker(Blocks):
    def __init__(self, curvature: KroneckerOperator) -> None:
        super().__init__(curvature, curvature.layout, curvature.parts[0].output.held)
        group_of = {name: [name] for name in self.layout.shapes}
        for block in curvature.parts:
            weight, bias = (group_of[run.name] for run in (block.runs[0], block.runs[-1]))
            if weight is not bias:
                weight += bias
                group_of |= dict.fromkeys(bias, weight)
        self.groups = list({id(group): group for group in group_of.values()}.values())

    def _spectra(self) -> Iterator[tuple[str, Array]]:
        return ((block.run.name, block.spectrum()) for block in self.curvature.parts)

    def draws(self, dampings: Dampings, count: int, seed: int | None) -> dict[str, Array]:
        return self.curvature.sample(dampings, count=count, seed=seed)


class Diagonal(Blocks):
    def __init__(self, curvature: dict[str, Array]) -> None:
        layout = Layout({name: diagonal.shape for name, diagonal in curvature.items()})
        super().__init__(curvature, layout, next(iter(curvature.values())))

    def _spectra(self) -> Iterator[tuple[str, Array]]:
        return iter(self.curvature.items())

    def draws(self, dampings: Dampings, count: int, seed: int | None) -> dict[str, Array]:
        generator = np.random.default_rng(seed)
        return {
            name: self._noise(generator, count, *x.shape) / self.xp.sqrt(x + dampings[name])
            for name, x in self.curvature.items()
        }


class Eigen(Structure):
    """C = Σ λ uuᵀ over all eigenpairs, or over the largest.

    Args:
        values: (k,).
        vectors: (P, k), orthonormal.
    """

    def __init__(self, values: Array, vectors: Array, layout: Layout) -> None:
        super().__init__((values, vectors), layout, values)
        self._values, self._vectors = self.xp.clip(values, min=0), vectors
        self.is_complete = vectors.shape[0] == vectors.shape[1]

    def entries(self, dampings: Dampings) -> Array:
        """(P,) the diagonal of D."""
        ones = self.xp.ones(self.layout.size, dtype=self.dtype, device=self.device)
        return self.xp.concat([ones[span] * dampings[n] for n, span in self.layout.slices.items()])

    @staticmethod
    def _common(dampings: Sequence[Scalar]) -> Scalar | None:
        """The damping, if there is only one. Two tensors would each need their own gradient."""
        first = dampings[0]
        is_plain = all(isinstance(x, float) and x == first for x in dampings)
        return first if is_plain or all(x is first for x in dampings) else None

    def _root(self, dampings: Dampings) -> Array:
        return self._vectors * self.xp.sqrt(self._values) / self.entries(dampings)[:, None] ** 0.5

    def whitened(self, dampings: Dampings) -> tuple[Array, Array]:
        """The eigenvalues and eigenvectors of D^(−1/2) C D^(−1/2)."""
        if (common := self._common(list(dampings.values()))) is not None:
            return self._values / common, self._vectors
        vectors, singular, _ = self.xp.linalg.svd(self._root(dampings), full_matrices=False)
        return singular**2, vectors

    def inverse(
        self, dampings: Dampings, multiples: Sequence[float]
    ) -> tuple[dict[str, Array], Array]:
        """(C + m · D)⁻¹ as Σⱼ weightⱼ vⱼvⱼᵀ, for k multiples m.

        With only some eigenpairs, the prior's (m · D)⁻¹ must be added. The sum then takes away what
        the data determines.

        Returns:
            The (rank, entries) vectors of each parameter, and the (rank, k) weights.
        """
        xp, (values, vectors) = self.xp, self.whitened(dampings)
        if len(multiples) == 1 and float(xp.max(values)) * epsilon(xp, self.dtype) > 0.1:
            warn(
                f"The posterior's precision has a condition number of {float(xp.max(values)):.1g}, "
                f"and rounding in {self.dtype} may spoil the variances. Use a model in float64, or "
                "a larger prior_precision."
            )
        factors = xp.asarray(multiples, dtype=self.dtype, device=self.device)
        weights = 1 / (values[:, None] + factors)
        parts = {n: vectors[span].T / dampings[n] ** 0.5 for n, span in self.layout.slices.items()}
        return parts, weights if self.is_complete else weights * (-values[:, None] / factors)

    def log_ratio(self, dampings: Dampings) -> Array:
        if (common := self._common(list(dampings.values()))) is not None:
            return self.xp.sum(self.xp.log1p(self._values / common))
        return self.xp.sum(self.xp.log1p(self.xp.linalg.svdvals(self._root(dampings)) ** 2))

    def derivatives(self, dampings: Dampings) -> tuple[np.ndarray, np.ndarray]:
        xp, (values, vectors) = self.xp, self.whitened(dampings)
        shares = values / (1 + values)
        by_entry = vectors**2 @ xp.stack([shares, shares**2], axis=1)
        sums = xp.stack([xp.sum(by_entry[span], axis=0) for span in self.layout.slices.values()])
        first, squares = to_numpy(sums).astype(np.float64).T
        return first, np.diag(first) - np.outer(squares, squares) / (squares.sum() or 1)

    def draws(self, dampings: Dampings, count: int, seed: int | None) -> dict[str, Array]:
        xp, (values, vectors) = self.xp, self.whitened(dampings)
        noise = self._noise(np.random.default_rng(seed), count, self.layout.size)
        if self.is_complete:
            flat = (noise / xp.sqrt(1 + values)) @ vectors.T
        else:
            flat = noise + ((noise @ vectors) * (1 / xp.sqrt(1 + values) - 1)) @ vectors.T
        flat = flat / xp.sqrt(self.entries(dampings))
        shapes, slices = self.layout.shapes, self.layout.slices
        return {n: xp.reshape(flat[:, slices[n]], (count, *shape)) for n, shape in shapes.items()}


def eigenpairs(G: Operator, rank: int | str, memory: int) -> tuple[Array, Array]:
    """The values and vectors for `Eigen`: so many of the largest, or with `"full"` all."""
    size = G.shape[0]
    if not isinstance(rank, str) and rank < size:
        top = eigh(G, int(rank))
        return top.values, top.vectors
    require_fit(
        f"A full posterior over {size:,} parameters",
        _DENSE_COPIES * size**2 * itemsize(G.dtype),
        "Use a Kronecker curvature, a rank, or fewer `params`.",
        budget=memory,
    )
    values, vectors = at_full_precision(G.xp.linalg.eigh)(G.to_dense())
    return values, vectors


def structure_of(curvature: Any, layout: Layout) -> Structure:
    """From a Kronecker operator, a diagonal by name, or a pair of eigenvalues and eigenvectors."""
    if isinstance(curvature, KroneckerOperator):
        return Kronecker(curvature)
    if isinstance(curvature, Mapping):
        return Diagonal(dict(curvature))
    values, vectors = curvature
    return Eigen(values, vectors, layout)
