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
from camber.linalg.algorithms.products import Products, host
from camber.linalg.derivatives import Scalar, constant, is_tracked, scalar, with_gradient_of
from camber.linalg.kronecker.damping import Damping
from camber.linalg.layout import Array
from camber.linalg.results import Density, Estimate

_WORK_VECTORS = 5
_LARGEST_DENSE = 4096
_DEFAULT_STEPS = (100, 400, 1600)  # tried in turn, until the bias is below the sampling error
_SETTLED = 1e-4  # a probe stops at this P · residual², which bounds what more steps could change


class _Chain:
    """The Lanczos recurrence of one probe, and the Gauss quadrature that it defines.

    Args:
        kept: How many Lanczos vectors to store for reorthogonalisation: all of them, or 0.
    """

    def __init__(self, products: Products, start: Array, kept: int) -> None:
        self.products, self.current = products, start / math.sqrt(products.size)
        self.previous: Array = 0.0
        self.alphas: list[float] = []
        self.betas = [0.0]
        self.basis = Basis(products, kept) if kept else None
        self.exhausted = False

    def advance(self, product: Array) -> None:
        space = self.products.space
        following = product - self.betas[-1] * self.previous
        self.alphas.append(space.dot(self.current, following))
        following = following - self.alphas[-1] * self.current
        if self.basis is not None:
            self.basis.append(self.current)
            following = self.basis.project_out(following)
        beta = space.norm(following)
        # What is left is judged against this product, not against ‖A‖: below a large outlier, the
        # whole rest of the spectrum would pass for rounding.
        scale = math.hypot(self.alphas[-1], self.betas[-1])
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
        """The residual of conjugate gradients on the probe; infinity at curvature ≤ 0."""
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
    """Run the probes. As many as fit in memory run together, and share each pass over the data.

    If the Lanczos vectors of one probe do not fit, they are not stored or reorthogonalised. An
    eigenvalue may then appear several times, and its copies share its weight (Knizhnerman 1996).
    """
    steps = min(steps, products.size)
    kept = steps if steps + _WORK_VECTORS <= products.affordable else 0
    each = kept + _WORK_VECTORS
    group = max(1, min(probes, products.width, products.affordable // (4 * each)))
    products.require_room(group * each, "Lower steps, or the memory budget.")
    products.expected, done = products.count + probes * steps, []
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
    nodes, weights = (
        products.not_differentiable(products.array(part[order]), "Detach it.")
        for part in (nodes, weights / probes)
    )
    return Density(nodes, weights, products.count)


@at_full_precision
def logdet(
    A: Any, probes: int = 20, steps: int | None = None, *, damping: Damping = 0, seed: int = 0
) -> Estimate:
    """log det(A + damping · I), with its standard error. That sum must be positive definite.

    It is exact for a Kronecker operator, and where P is at most `probes · steps` and 4096,
    unless the model is sharded.

    Args:
        A: An operator or a dense matrix.
        probes: Random vectors.
        steps: The most products for each. A probe stops once more would change nothing.
            Default: 100, raised up to 1600 while that leaves a bias above the sampling error.
        damping: Added to the diagonal. The result is differentiable in it. A Kronecker operator
            also takes a dict by parameter name.
        seed: Fixes the probes.

    Warns:
        ConvergenceWarning: If `steps` leaves a bias that is larger than the sampling error.
    """
    products = Products(A, "logdet", seed=seed)
    require_count("probes", probes)
    require_count("steps", steps, optional=True)
    operator, size = products.operator, products.size
    if hasattr(operator, "logdet"):
        return Estimate(products.array(operator.logdet(damping)), products.array(0.0), 0)
    damping = scalar("damping", damping, products.xp, products.dtype, products.device)
    attempts = _DEFAULT_STEPS if steps is None else (steps,)
    is_small = size <= min(probes * attempts[0], _LARGEST_DENSE, products.affordable)
    if is_small and not products.space.is_sharded:
        return Estimate(_exact_logdet(products, damping), products.array(0.0), size)

    shift = float(constant(damping))
    for steps in attempts:
        chains, mean, error, bias = _sampled_logdet(products, probes, steps, shift)
        if bias <= max(error, _SETTLED):
            break
    else:
        warn(
            f"logdet is too high: it still fell by {bias:.3g} over the last half of its {steps} "
            "steps. Raise steps or damping.",
            ConvergenceWarning,
        )
    value = products.array(mean)
    if is_tracked(damping):  # the nodes and weights do not depend on it
        rules = [map(products.array, chain.rule()) for chain in chains]
        sums = (products.xp.sum(w * products.xp.log(nodes + damping)) for nodes, w in rules)
        value = with_gradient_of(value, size / probes * sum(sums))
    advice = "It is in `damping=`, and for a Kronecker operator. Or detach it."
    error = math.hypot(error, bias, _SETTLED, size * products.rounding)
    return Estimate(
        products.not_differentiable(value, advice), products.array(error), products.count
    )


def _logarithms(products: Products, nodes: np.ndarray, damping: float) -> np.ndarray:
    least = nodes.min() + damping
    noise = 2 * products.rounding + len(nodes) * np.finfo(float).eps  # and the eigensolver's
    if least <= noise * np.abs(nodes).max():
        raise CamberError(
            f"logdet needs a positive definite matrix, but with damping={damping:g} this one "
            f"has an eigenvalue of {least:.3g} or less, which is negative or lost in "
            "rounding. Raise damping, or use the GGN in place of the Hessian."
        )
    return np.log(nodes + damping)


def _exact_logdet(products: Products, damping: Scalar) -> Array:
    xp, dense = products.xp, products.array(products.operator.to_dense())
    matrix = host(constant(dense))
    if not np.isfinite(matrix).all():
        raise CamberError(f"{products.operator!r} holds NaN or infinity. Look at its source.")
    eigenvalues = np.linalg.eigvalsh((matrix + matrix.T) / 2)
    value = products.array(_logarithms(products, eigenvalues, float(constant(damping))).sum())
    if is_tracked(dense):
        identity = xp.eye(products.size, dtype=products.dtype, device=products.device)
        return with_gradient_of(value, xp.linalg.slogdet(dense + damping * identity)[1])
    if is_tracked(damping):
        return with_gradient_of(value, xp.sum(xp.log(products.array(eigenvalues) + damping)))
    return value


def _sampled_logdet(
    products: Products, probes: int, steps: int, damping: float
) -> tuple[list[_Chain], float, float, float]:
    """The probes' recurrences, their mean, its standard error, and an estimate of its bias."""

    def integral(chain: _Chain, steps: int | None = None) -> float:
        nodes, weights = chain.rule(steps)
        return products.size * float(weights @ _logarithms(products, nodes, damping))

    def settled(chain: _Chain) -> bool:
        residual = chain.residual(damping)
        if math.isinf(residual):
            integral(chain)  # this raises, as the matrix is not positive definite
        return chain.exhausted or products.size * residual**2 <= _SETTLED

    def bias(chain: _Chain, value: float) -> float:
        """The change over the last half of the steps. It bounds a bias that falls as 1 / steps."""
        taken = len(chain.alphas)
        if settled(chain):
            return 0.0
        return abs(integral(chain, taken // 2) - value) if taken > 1 else math.inf

    chains = _chains(products, probes, steps, settled)
    samples = np.array([integral(chain) for chain in chains])
    error = widening(probes) * samples.std(ddof=1) / math.sqrt(probes) if probes > 1 else math.inf
    return chains, samples.mean(), error, float(np.mean(list(map(bias, chains, samples))))
