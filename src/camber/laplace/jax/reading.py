"""Reads the likelihood off a loss that is any function of the output f.

Each kind of likelihood fixes the gradient at all outputs, given a few numbers for each entry:

    softmax    m · softmax(f) − q    q is the targets' mass on each class, and m its sum
    Bernoulli  m · sigmoid(f) − q    q is the mass on the outcome 1
    Gaussian   m · (f − y)

Those numbers follow from the gradient and one Hessian product at one point. The loss is of that
kind if it has that gradient, up to rounding, at the model's output and at others far from it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import CamberError, warn
from camber.jax.model import Batch, Model
from camber.jax.objective import Objective, passes_of
from camber.jax.passes import Passes
from camber.jax.probes import generic_like
from camber.jax.trees import Leaves, is_real, widen
from camber.laplace import scores
from camber.laplace.likelihood import BERNOULLI, GAUSSIAN, SOFTMAX, Likelihood

_DISTANCES = 1, 10  # Of the other outputs, in logits or in multiples of the errors.
_FAR = 100  # For a Gaussian, where the sums of squares cannot overflow.


class Terms(NamedTuple):
    """The terms of a batch's log-likelihood, in the output's shape.

    Attributes:
        weights: m.
        targets: q, or for a Gaussian the squared errors.
    """

    weights: jax.Array
    targets: jax.Array

    def score(self, likelihood: Likelihood) -> scores.Score:
        weights, targets = self.weights.ravel(), self.targets.ravel()
        if likelihood.kind == SOFTMAX:
            return partial(scores.softmax, self.targets, likelihood.axis or -1)
        if likelihood.kind == BERNOULLI:
            return partial(scores.bernoulli, targets, weights - targets)
        return partial(scores.gaussian, (weights > 0).astype(targets.dtype), targets)


class Reading(NamedTuple):
    """What a pass over the data shows.

    Attributes:
        loss: L, as in `Fit`.
        terms: The number of output entries that the loss reads.
        factor: The sum of what the user's loss returns is this times L, plus a constant.
    """

    likelihood: Likelihood
    loss: float
    terms: float
    factor: float


def output_shape(passes: Passes, batch: Batch) -> tuple[int, ...]:
    shapes = [kind.shape for kind in passes.functions.model(batch).program.output_types]
    if shapes == [()] and batch.size == 1:  # after `squeeze()`
        return (1,)
    if len(shapes) != 1 or shapes[0][:1] != (batch.size,):
        raise CamberError(
            f"Laplace needs apply to return one real array with the {batch.size} samples on axis "
            f"0, but it returns the shapes {shapes}."
        )
    return shapes[0]


def _candidates(shape: tuple[int, ...]) -> Iterator[Likelihood]:
    for axis in range(len(shape) - 1, 0, -1):
        if shape[axis] > 1:
            own = -1 if axis == len(shape) - 1 else axis
            yield Likelihood(SOFTMAX, own, own)
    yield from (Likelihood(BERNOULLI), Likelihood(GAUSSIAN))


def _epsilon(model: Model) -> float:
    """That of the coarsest type that the loss is computed in."""
    graph, outputs = model.program.graph, model.program.outputs
    values = graph.differentiable_in(outputs) & graph.feeding(graph.outputs)
    kinds = (graph.types[i] for i in (*values, *outputs))
    return max(float(jnp.finfo(kind.dtype).eps) for kind in kinds if is_real(kind))


class _Loss:
    """The summed loss of a batch, as a function of its output."""

    def __init__(self, model: Model, params: Leaves, batch: Batch) -> None:
        model.require_split(len(params))
        (output,) = model.output(params, batch)
        self.output, self._dtype, self._eps = widen(output), output.dtype, _epsilon(model)
        self._gradient = jax.grad(lambda f: model.total(params, batch, [f.astype(self._dtype)]))

    def terms(self, likelihood: Likelihood) -> Terms:
        """They mean something only if the loss `has` them."""
        if likelihood.kind == SOFTMAX:
            return self._softmax_terms((likelihood.axis or -1) % self.output.ndim)
        ones, is_gaussian = jnp.ones_like(self.output), likelihood.kind == GAUSSIAN
        # A hand-written softplus has no second derivative at 0, so the logits are 1.
        gradient, vjp = jax.vjp(self._gradient, self.output if is_gaussian else ones)
        (curvature,), p = vjp(ones), jax.nn.sigmoid(ones)
        if is_gaussian:
            return Terms(curvature, jnp.where(curvature > 0, gradient / curvature, 0) ** 2)
        m = curvature / (p * (1 - p))
        return Terms(m, self._denoised(m * p - gradient, m))

    def _softmax_terms(self, axis: int) -> Terms:
        """At the probabilities (½, ½, 0, …), whose sums do not round however many there are."""
        classes = jax.lax.broadcasted_iota(int, self.output.shape, axis)
        first, both = ((classes < n).astype(self.output.dtype) for n in (1, 2))
        gradient, vjp = jax.vjp(self._gradient, 1000 * (both - 1))
        m = jnp.broadcast_to(4 * (vjp(first)[0] * first).sum(axis, keepdims=True), first.shape)
        return Terms(m, self._denoised(both * m / 2 - gradient, both * m))

    def _denoised(self, mass: jax.Array, size: jax.Array) -> jax.Array:
        """What rounding leaves of a mass of zero must not meet a masked logit such as −1e9."""
        return jnp.where(mass > 4 * self._eps * size, mass, 0)

    def has(self, likelihood: Likelihood, terms: Terms) -> jax.Array:
        (m, q), f, (generic,) = terms, self.output, generic_like([self.output])
        axis, is_gaussian = likelihood.axis or -1, likelihood.kind == GAUSSIAN
        size = 1 + jnp.abs(f) + jnp.sqrt(q) if is_gaussian else 1
        far = (_FAR,) * (is_gaussian and jnp.finfo(self._dtype).maxexp > 16)
        steps = [sign * distance for distance in (*_DISTANCES, *far) for sign in (1, -1)]
        others = ((f if is_gaussian else 0) + step * size * generic for step in steps)
        points = widen(jnp.stack([f, *others]).astype(self._dtype))
        found = jax.vmap(self._gradient)(points)
        if is_gaussian:
            expected, scale = found[0] + m * (points - f), m * (size + jnp.abs(points - f))
        else:
            is_softmax = likelihood.kind == SOFTMAX
            link = partial(jax.nn.softmax, axis=axis) if is_softmax else jax.nn.sigmoid
            expected, scale = m * jax.vmap(link)(points) - q, m
        summed = f.shape[axis] if likelihood.kind == SOFTMAX else 0
        rounding = self._eps ** (2 / 3) + summed**0.5 * jnp.finfo(f.dtype).eps
        return (jnp.abs(found - expected) <= rounding * scale).all()


def _summaries(model: Model, params: Leaves, batch: Batch) -> jax.Array:
    """For each candidate: whether it fits, L, the terms, and their least and greatest weight."""
    loss, rows = _Loss(model, params, batch), []
    for likelihood in _candidates(loss.output.shape):
        terms, f = loss.terms(likelihood), loss.output.ravel()
        m, sums = terms.weights, terms.score(likelihood)(f, jnp.zeros_like(f))
        value = sums[2] / 2 if likelihood.kind == GAUSSIAN else sums[0]
        least = jnp.where(m > 0, m, m.max()).min() * (1 + 4 * _epsilon(model))
        row = jnp.array([1, value, (m > 0).sum(), least, m.max()], f.dtype)
        rows.append(jnp.where(loss.has(likelihood, terms), row, 0))
    return jnp.stack(rows)


def terms_of(model: Model, params: Leaves, batch: Batch, *, likelihood: Likelihood) -> Terms:
    """A kernel for `plain` passes."""
    return _Loss(model, params, batch).terms(likelihood)


def plain(objective: Objective) -> Passes:
    """Passes whose losses are those that the user's loss returns."""
    passes = passes_of(objective)
    return replace(passes, functions=passes.functions.scaled(None), reads_output=True)


def read(objective: Objective) -> Reading:
    """One pass. It refuses a loss that is not of one kind in all batches."""
    passes = plain(objective)
    shapes = [output_shape(passes, batch) for _, batch in passes.data]
    passes.require_independent("Laplace")
    found: list[dict[Likelihood, np.ndarray]] = []
    for shape, (_, alone) in zip(shapes, passes.apart(), strict=True):
        for _, rows in alone.each(_summaries):
            found.append(dict(zip(_candidates(shape), np.asarray(rows, np.float64), strict=True)))
    for likelihood in found[0]:
        table = np.array([own.get(likelihood, np.zeros(5)) for own in found])
        if table[:, 0].all() and table[:, 2].any():
            return _reading(likelihood, *table[table[:, 2] > 0, 1:].T)
    raise CamberError(
        "Laplace needs a negative log-likelihood as the loss, and camber does not recognise this "
        "one. Use a softmax cross-entropy, a sigmoid cross-entropy or a squared error of the "
        "output itself. apply must return the logits, with any scaling or masking of them done."
    )


def _reading(
    likelihood: Likelihood, loss: np.ndarray, terms: np.ndarray, least: np.ndarray, most: np.ndarray
) -> Reading:
    is_gaussian = likelihood.kind == GAUSSIAN
    if is_gaussian and least.min() < most.max():
        raise CamberError(
            "A Gaussian likelihood has one noise, but this loss weighs its squared errors "
            f"differently, from {least.min() / 2:.3g} to {most.max() / 2:.3g}. Scale the output in "
            "apply and the targets instead, and give a mean's counts as `weight`."
        )
    if not is_gaussian and most.max() < 0.9:
        warn(
            f"The loss weighs each term of the log-likelihood by {most.max():.3g} at most, which "
            "widens the posterior as a temperature does. If it takes a mean over a sample's terms, "
            "sum them instead."
        )
    return Reading(likelihood, loss.sum(), terms.sum(), most.max() if is_gaussian else 1.0)
