"""The spectral density and the log-determinant, by stochastic Lanczos quadrature.

See Lin, Saad and Yang (2016) for the density, and Ubaru, Chen and Saad (2017) for the logarithm.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camber.base.errors import CamberError, ConvergenceWarning, require_count, warn
from camber.base.float32 import at_full_precision
from camber.linalg.algorithms.basis import Basis
from camber.linalg.algorithms.estimators import widening
from camber.linalg.algorithms.products import Products, dot, host, norm
from camber.linalg.arrays import detached, finite_scalar
from camber.linalg.layout import Array
from camber.linalg.results import Density, Estimate

_WORK_VECTORS = 5
_LARGEST_DENSE = 4096
_SETTLED = 1e-4  # of P · residual², which bounds what more steps could change in a log-determinant


class _Chain:
    """The Lanczos recurrence of one probe, and the Gauss quadrature that it defines."""

    def __init__(self, products: Products, start: Array, kept: int) -> None:
        self.products, self.current = products, start / math.sqrt(products.size)
        self.previous: Array = 0.0
        self.alphas: list[float] = []
        self.betas = [0.0]
        self.basis = Basis(products, kept) if kept else None
        self.exhausted = False

    def advance(self, product: Array) -> None:
        xp = self.products.xp
        following = product - self.betas[-1] * self.previous
        self.alphas.append(dot(xp, self.current, following))
        following = following - self.alphas[-1] * self.current
        if self.basis is not None:
            self.basis.append(self.current)
            following = self.basis.project_out(following)
        beta = norm(xp, following)
        scale = max(map(abs, self.alphas + self.betas))
        self.betas.append(beta)
        self.exhausted = beta <= min(8 * self.products.rounding, 1e-5) * scale
        if not self.exhausted:
            self.previous, self.current = self.current, following / beta

    def release(self) -> None:
        self.basis = self.current = self.previous = None

    def rule(self, steps: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and weights after some steps, by default all."""
        alphas = self.alphas[:steps]
        nodes, vectors = np.linalg.eigh(np.diag(alphas) + np.diag(self.betas[1 : len(alphas)], -1))
        return nodes, vectors[0] ** 2

    def residual(self, damping: float) -> float:
        """What conjugate gradients would leave of the probe, or infinity where they would fail."""
        pivot, residual = math.inf, 1.0
        for alpha, before, after in zip(self.alphas, self.betas, self.betas[1:], strict=False):
            pivot = alpha + damping - before**2 / pivot
            if pivot <= 0:
                return math.inf
            residual *= after / pivot
        return residual


def _chains(
    products: Products, probes: int, steps: int, finished: Callable[[_Chain], bool]
) -> list[_Chain]:
    """Run the probes, as many side by side as the budget holds, as they then share the data.

    Where even one basis exceeds the budget, none is kept. The recurrence then repeats converged
    nodes, but the copies share one weight and the quadrature stays right (Knizhnerman 1996).
    """
    steps = min(steps, products.size)
    kept = steps if steps + _WORK_VECTORS <= products.affordable else 0
    each = kept + _WORK_VECTORS
    group = max(1, min(probes, products.width, products.affordable // (4 * each)))
    products.require_room(group * each, "Lower steps, or the memory budget.")
    products.expected, done = probes * steps, []
    with products:
        for first in range(0, probes, group):
            indices = range(first, min(first + group, probes))
            active = chains = [_Chain(products, row, kept) for row in products.signs(indices)]
            while active and len(active[0].alphas) < steps:
                images = products(products.xp.stack([chain.current for chain in active]))
                for chain, image in zip(active, images, strict=True):
                    chain.advance(image)
                active = [chain for chain in active if not (chain.exhausted or finished(chain))]
            for chain in chains:
                chain.release()
            done += chains
    return done


@at_full_precision
def density(A: Any, probes: int = 8, steps: int = 64, *, seed: int = 0) -> Density:
    """The distribution of the eigenvalues of a symmetric matrix.

    Args:
        A: An operator or a dense matrix.
        probes: Random vectors. More lower the noise, which is also lower for a larger P.
        steps: Products for each. More resolve finer detail.
        seed: Fixes the probes.
    """
    products = Products(A, "density", seed=seed)
    require_count("probes", probes)
    require_count("steps", steps)
    rules = [chain.rule() for chain in _chains(products, probes, steps, lambda chain: False)]
    nodes, weights = (np.concatenate(part) for part in zip(*rules, strict=True))
    order = np.argsort(nodes)
    return Density(
        products.array(nodes[order]), products.array(weights[order] / probes), products.count
    )


@at_full_precision
def logdet(
    A: Any, probes: int = 20, steps: int = 100, *, damping: float = 0, seed: int = 0
) -> Estimate:
    """log det(A + damping · I), with its standard error. That sum must be positive definite.

    It is exact for a Kronecker operator, and where P is at most `probes · steps` and 4096.

    Args:
        A: An operator or a dense matrix.
        probes: Random vectors.
        steps: The most products for each. A probe stops once more would change nothing.
        damping: Added to the diagonal.
        seed: Fixes the probes.

    Warns:
        ConvergenceWarning: If `steps` leaves a bias that is larger than the sampling error.
    """
    products = Products(A, "logdet", seed=seed)
    require_count("probes", probes)
    require_count("steps", steps)
    damping, size = finite_scalar("damping", damping), products.size
    if hasattr(products.operator, "logdet"):
        return Estimate(products.array(products.operator.logdet(damping)), products.array(0.0), 0)

    def logarithms(nodes: np.ndarray) -> np.ndarray:
        least = nodes.min() + damping
        noise = 2 * products.rounding + len(nodes) * np.finfo(float).eps  # and the eigensolver's
        if least <= noise * np.abs(nodes).max():
            raise CamberError(
                f"logdet needs a positive definite matrix, but with damping={damping:g} this one "
                f"has an eigenvalue of {least:.3g} or less, which is negative or lost in "
                "rounding. Raise damping, or use the GGN in place of the Hessian."
            )
        return np.log(nodes + damping)

    def integral(chain: _Chain, steps: int | None = None) -> float:
        nodes, weights = chain.rule(steps)
        return size * float(weights @ logarithms(nodes))

    def settled(chain: _Chain) -> bool:
        residual = chain.residual(damping)
        if math.isinf(residual):
            integral(chain)  # which refuses
        return chain.exhausted or size * residual**2 <= _SETTLED

    def drift(chain: _Chain, value: float) -> float:
        """The change over the last quarter of the steps, which shows how far off the limit is."""
        if settled(chain):
            return 0.0
        return abs(integral(chain, 3 * steps // 4) - value) if steps > 1 else math.inf

    if size <= min(probes * steps, _LARGEST_DENSE, products.affordable):
        matrix = host(detached(products.operator.to_dense()))
        if not np.isfinite(matrix).all():
            raise CamberError(f"{products.operator!r} holds NaN or infinity. Look at its source.")
        value = logarithms(np.linalg.eigvalsh((matrix + matrix.T) / 2)).sum()
        return Estimate(products.array(value), products.array(0.0), size)

    chains = _chains(products, probes, steps, settled)
    samples = np.array([integral(chain) for chain in chains])
    error = widening(probes) * samples.std(ddof=1) / math.sqrt(probes) if probes > 1 else math.inf
    bias = float(np.mean(list(map(drift, chains, samples))))
    if bias > max(error, _SETTLED):
        warn(
            f"logdet is too high: it still fell by {bias:.3g} over the last quarter of its {steps} "
            "steps. Raise steps or damping.",
            ConvergenceWarning,
        )
    error = math.hypot(error, bias, _SETTLED, size * products.rounding)
    return Estimate(products.array(samples.mean()), products.array(error), products.count)
