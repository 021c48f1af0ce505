"""The trace and the diagonal, from few products.

Both follow Hutch++ (Meyer, Musco, Musco and Woodruff 2021; for the diagonal, Baston and
Nakatsukasa 2022). A third of the products finds the dominant subspace. A third computes the
contribution of that subspace exactly. The rest are independent samples of the remainder, which
give the standard error. The first third is also a plain Hutchinson estimate, and the two estimates
are averaged with weights inverse to their variances.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from camber.base.errors import require_count
from camber.base.float32 import at_full_precision
from camber.linalg.algorithms.basis import Basis
from camber.linalg.algorithms.products import Products
from camber.linalg.arrays import convert
from camber.linalg.derivatives import constant, with_gradient_of
from camber.linalg.layout import Array
from camber.linalg.results import Estimate
from camber.linalg.space import Space

_WORK_VECTORS = 12
_LEAST_SKETCH = 4
_LEAST_MIXED = 8  # fewer samples do not tell their own variance well enough to be weighted by it


@at_full_precision
def trace(A: Any, matvecs: int = 100, *, seed: int = 0, create_graph: bool = False) -> Estimate:
    """The trace of a square matrix, with its standard error.

    Args:
        A: An operator or a dense matrix.
        matvecs: The products to spend. With P or more the result is exact.
        seed: Fixes the probes.
        create_graph: Make the value differentiable in the model's parameters. Its gradient is that
            of a plain Hutchinson estimate from as many products, which is unbiased.
    """
    products = Products(A, "trace", seed=seed, symmetric=False, create_graph=create_graph)
    found = _estimate(
        products, matvecs, lambda x: products.space.total(products.xp.sum(x, axis=-1))
    )
    if not create_graph or matvecs >= products.size or hasattr(products.operator, "diagonal"):
        return found
    probes = products.signs(range(matvecs))
    plain = products.xp.sum(probes * products.with_graph(probes)) / matvecs
    return Estimate(with_gradient_of(constant(found.value), plain), found.stderr, products.count)


@at_full_precision
def diagonal(A: Any, matvecs: int = 100, *, seed: int = 0) -> Estimate:
    """The (P,) diagonal of a square matrix, with the standard error of each entry.

    Args:
        A: An operator or a dense matrix.
        matvecs: The products to spend. With P or more the result is exact.
        seed: Fixes the probes.
    """
    products = Products(A, "diagonal", seed=seed, symmetric=False)
    found = _estimate(products, matvecs, lambda entries: entries)
    publish = products.space.publish
    return Estimate(publish(found.value), publish(found.stderr), found.matvecs)


def widening(samples: int) -> float:
    """Student's factor on a standard error from few samples, so that ± 2 of them cover 95%."""
    from scipy.special import ndtr, stdtrit

    return float(stdtrit(samples - 1, ndtr(2))) / 2 if samples > 1 else math.inf


def _size(array: Array) -> float:
    """The norm of the entries that are here."""
    return Space(0).norm(array)


class _Mean:
    """A running mean and its error (Welford 1962). Squares are rescaled, so none overflows."""

    def __init__(self, xp: Any) -> None:
        self.xp, self.count, self.unit = xp, 0, 0.0
        self.value: Array = 0.0
        self._squares: Array = 0.0

    def add(self, samples: Array) -> None:
        for sample in samples:
            self.count += 1
            step = sample - self.value
            self.value = self.value + step / self.count
            unit = max(self.unit, _size(step), 1e-30)
            self._squares = self._squares * (self.unit / unit) ** 2
            self._squares += (step / unit) ** 2 * (1 - 1 / self.count)
            self.unit = unit

    def error(self) -> Array:
        if self.count == 1:
            return self.xp.full_like(self.value, math.inf)
        factor = widening(self.count) / math.sqrt(self.count * (self.count - 1))
        return self.xp.sqrt(self._squares) * (self.unit * factor)


def _estimate(products: Products, matvecs: int, reduce: Callable[[Array], Array]) -> Estimate:
    """Estimate `reduce` of the diagonal, which is linear and acts on the last axis."""
    require_count("matvecs", matvecs)
    xp, A = products.xp, products.operator
    products.expected = min(matvecs, products.size)
    products.require_room(_WORK_VECTORS, "Choose fewer parameters.")
    products.width = max(1, min(products.width, products.affordable // (2 * _WORK_VECTORS)))
    with products:
        if hasattr(A, "diagonal"):
            known = A.diagonal()
            value = reduce(
                products.array(A._flatten(known) if isinstance(known, Mapping) else known)
            )
            error = xp.zeros_like(value)
        elif matvecs >= products.size:
            value = reduce(_exact_diagonal(products))
            error = xp.zeros_like(value)
        else:
            value, error = _sample(products, int(matvecs), reduce)
            advice = f"It is with matvecs={products.size}, where it is exact. Or detach it."
            value = products.not_differentiable(value, advice)
    return Estimate(products.array(value), products.array(error), products.count)


def _chunks(first: int, last: int, width: int) -> Iterator[range]:
    return (range(start, min(start + width, last)) for start in range(first, last, width))


def _exact_diagonal(products: Products) -> Array:
    xp, diagonal, counter = products.xp, products.array(0.0), iter(range(products.size))
    own = products.space.own(lambda count: np.fromiter(counter, np.int32, count))
    positions = convert(own, xp, xp.int32, products.device)
    for chunk in _chunks(0, products.size, products.width):
        chosen = xp.arange(chunk.start, chunk.stop, device=products.device)
        units = products.array(chosen[:, None] == positions)
        if not products.tracked:
            images = products(units)
        if products.tracked:  # which the first product shows
            images = products.with_graph(units)
        diagonal = diagonal + xp.sum(units * images, axis=0)
    return diagonal


def _sample(
    products: Products, matvecs: int, reduce: Callable[[Array], Array]
) -> tuple[Array, Array]:
    xp, width, symmetric = products.xp, products.width, products.operator.symmetric
    rank = min(matvecs // 3, products.affordable - _WORK_VECTORS * width)
    rank = rank if rank >= _LEAST_SKETCH else 0
    products.require_room(rank + _WORK_VECTORS * width, "Lower matvecs, or the memory budget.")
    basis, plain, deflated = Basis(products, rank), _Mean(xp), _Mean(xp)

    for chunk in _chunks(0, rank, width):
        probes = products.signs(chunk)
        images = products(probes)
        plain.add(reduce(probes * images))
        for i in range(len(chunk)):
            basis.extend(images[i], products.rounding * products.space.norm(images[i]))

    # With Π the projection on the basis and Q = I − Π, a symmetric A is AΠ + ΠAQ + QAQ, whose
    # first two terms follow from the products with the basis. Any other A is AΠ + AQ.
    known: Array = 0.0
    for chunk in _chunks(0, basis.count, width):
        probes = basis.rows(chunk.start, chunk.stop)
        images = products(probes)
        images = images + basis.project_out(images) if symmetric else images
        known = known + xp.sum(reduce(probes * images), axis=0)
    for chunk in _chunks(products.count, matvecs, width):
        probes = products.signs(chunk)
        images = products(basis.project_out(probes))
        deflated.add(reduce(probes * (basis.project_out(images) if symmetric else images)))
    del basis, probes, images

    value, error = known + deflated.value, deflated.error()
    if plain.count >= _LEAST_MIXED and (
        spread := (products.space.norm if error.ndim else _size)(error)
    ):
        plain_error = plain.error()
        share = (
            spread
            / math.hypot(spread, (products.space.norm if plain_error.ndim else _size)(plain_error))
        ) ** 2
        value = (1 - share) * value + share * plain.value
        error = xp.hypot((1 - share) * error, share * plain_error)
    return value, xp.hypot(error, 2 * products.rounding * value)
