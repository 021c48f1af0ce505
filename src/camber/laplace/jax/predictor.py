"""The predictions of a JAX model's posterior: J (C + D)⁻¹ Jᵀ for each sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from camber.jax import products
from camber.jax.kronecker.quadratic_form import QuadraticForm
from camber.jax.meshes import replicated
from camber.jax.model import Batch, Model
from camber.jax.objective import Objective
from camber.jax.outputs import by_output
from camber.jax.passes import Passes, joined
from camber.jax.per_sample.capture import Capture
from camber.jax.trees import Leaves
from camber.laplace.jax import reading
from camber.laplace.likelihood import matching
from camber.laplace.predictor import Dampings, Inputs, Moments, Predictor, Validation, require_room
from camber.laplace.scores import Scorer
from camber.laplace.selection import places_of
from camber.laplace.structures import Eigen, Kronecker

_STACKED_COLUMNS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Inverse:
    """A quadratic form plus Σⱼ weightⱼ vⱼvⱼᵀ, as `Eigen.inverse` says. Either may be absent.

    Attributes:
        vectors: (rank, entries) for each parameter.
        weights: (rank, k).
    """

    form: QuadraticForm | None
    vectors: Leaves
    weights: jax.Array


class _Chosen(NamedTuple):
    """For each batch, `columns` has the chosen places in a sample's flat output, in their shape."""

    passes: Passes
    columns: list[np.ndarray]

    def batches(self, k: int, covariance: bool) -> Iterator[tuple[Passes, np.ndarray]]:
        passes, count = self.passes, max(own.size for own in self.columns)
        entry = passes.dtype.itemsize
        require_room(passes.data.samples, count, k, covariance, entry, passes.budget)
        for (_, alone), columns in zip(passes.apart(), self.columns, strict=True):
            yield alone, columns


def _moments(
    model: Model,
    params: Leaves,
    batch: Batch,
    inverse: _Inverse,
    columns: jax.Array,
    *,
    covariance: bool,
) -> jax.Array:
    """The (N, C, k) variances of the (C,) `columns`, or their (N, C, C) covariances."""
    capture = Capture(model, params, batch, "own output")

    def of_columns(numbers: jax.Array) -> jax.Array:
        units = jax.nn.one_hot(numbers, capture.output.shape[1], dtype=capture.dtype)[:, None]
        gradients = capture.gradients(jnp.repeat(units, batch.size, 1))
        terms = []
        if (form := inverse.form) is not None:
            terms.append(form.pairs(gradients) if covariance else form.values(gradients).T)
        if inverse.vectors:
            along = jnp.stack(gradients.along(inverse.vectors)).sum(0).T
            weights = inverse.weights
            terms.append((along * weights[:, 0]) @ along.mT if covariance else along**2 @ weights)
        return sum(terms[1:], terms[0])

    if covariance or len(columns) <= _STACKED_COLUMNS:
        return of_columns(columns)
    each = jax.lax.map(lambda c: of_columns(c[None])[:, 0], columns, batch_size=_STACKED_COLUMNS)
    return each.swapaxes(0, 1)


def _means(model: Model, params: Leaves, batch: Batch, columns: jax.Array) -> jax.Array:
    """(N, …, 2). A masked logit may be −∞, and is given as a flag, as results must be finite."""
    means = products.output_rows(model, params, batch)[0][:, columns]
    is_masked = jnp.isneginf(means)
    return jnp.stack([jnp.where(is_masked, 0, means), is_masked], -1)


def _drawn_sums(
    model: Model,
    params: Leaves,
    batch: Batch,
    vectors: jax.Array,
    columns: jax.Array,
    *,
    covariance: bool,
) -> jax.Array:
    """As `_moments`, for the covariance Σ vvᵀ of (P, draws) vectors."""
    shifts = products.jacobian(model, params, batch, vectors)
    shifts = shifts.reshape(batch.size, -1, vectors.shape[1])[:, columns]
    return shifts @ shifts.mT if covariance else (shifts**2).sum(2, keepdims=True)


def _rows(passes: Passes, kernel: Any, *arrays: Any, **options: Any) -> jax.Array:
    """A kernel's results for all samples."""
    found = [replicated(own, passes.device) for _, own in passes.each(kernel, *arrays, **options)]
    return joined(found).astype(passes.dtype)


def _with_mean(passes: Passes, columns: np.ndarray, found: jax.Array, covariance: bool) -> Moments:
    flagged = _rows(passes, _means, columns)
    mean = jnp.where(flagged[..., 1] > 0, -jnp.inf, flagged[..., 0])
    return Moments(mean, found[..., :1], found) if covariance else Moments(mean, found, None)


class JaxPredictor(Predictor):
    def _inputs(self, objective: Objective, outputs: Any) -> Inputs:
        return self._read_along(self._likelihood.axis or -1, objective, outputs)

    def _read_along(self, axis: int, objective: Objective, outputs: Any) -> Inputs:
        passes, chosen = by_output(objective), []
        for _, batch in passes.data:
            shape = reading.output_shape(passes, batch)
            columns = np.arange(np.prod(shape[1:], dtype=int)).reshape(1, *shape[1:])
            for dim, places in ({} if outputs is None else places_of(outputs, shape, axis)).items():
                columns = columns.take(places, dim)
            chosen.append(columns[0, ...])
        passes.require_parameters()
        passes.require_independent("A posterior's prediction")
        return Inputs(_Chosen(passes, chosen), self._likelihood.kind, axis)

    def _validation(self, objective: Objective) -> Validation:
        likelihood = matching(reading.read(objective).likelihood, self._likelihood)
        passes, parts = reading.plain(objective), []
        for _, terms in passes.each(reading.terms_of, likelihood=likelihood):
            own = reading.Terms(*replicated(list(terms), passes.device))
            parts.append((own.weights.size, own.score(likelihood)))
        given = self._read_along(likelihood.axis or -1, objective, None)
        return Validation(given, Scorer(parts), passes.budget)

    def _inverse(self, dampings: Dampings, multiples: Sequence[float]) -> _Inverse:
        structure, shapes = self.structure, self.structure.layout.shapes
        vectors, weights = dict[str, jax.Array](), jnp.zeros((0, len(multiples)), structure.dtype)
        in_order = [dampings[name] for name in shapes]
        if isinstance(structure, Kronecker):
            form = QuadraticForm.of(structure.curvature, dampings, multiples)
        elif isinstance(structure, Eigen):
            vectors, weights = structure.inverse(dampings, multiples)
            zeros = [jnp.zeros(shape, structure.dtype) for shape in shapes.values()]
            is_needed = not structure.is_complete
            form = QuadraticForm.of_diagonal(zeros, in_order, multiples) if is_needed else None
        else:
            form = QuadraticForm.of_diagonal([*structure.curvature.values()], in_order, multiples)
        return _Inverse(form, list(vectors.values()), weights)

    def _exact(self, given: Inputs, inverse: _Inverse, covariance: bool) -> list[Moments]:
        found, options = [], {"mode": "sample", "covariance": covariance}
        for passes, columns in given.objective.batches(inverse.weights.shape[1], covariance):
            rows = _rows(passes, _moments, inverse, columns.ravel(), **options)
            found.append(_with_mean(passes, columns, rows, covariance))
        return found

    def _drawn(
        self, given: Inputs, dampings: Dampings, draws: int, covariance: bool
    ) -> list[Moments]:
        chosen: _Chosen = given.objective
        passes, seed = chosen.passes, int(jax.random.bits(chosen.passes.key, dtype="uint32")) << 32
        each = (passes.layout.size + passes.functions.largest_output()) * passes.dtype.itemsize
        step = max(passes.budget // (8 * each), 1)
        sums: list[Any] = [0] * len(chosen.columns)
        for first in range(0, draws, step):
            seeds = range(seed + first, seed + min(first + step, draws))
            vectors = self.structure.flat_draws(dampings, seeds) / draws**0.5
            sums = [
                total + _rows(alone, _drawn_sums, vectors, columns.ravel(), covariance=covariance)
                for total, (alone, columns) in zip(sums, chosen.batches(1, covariance), strict=True)
            ]
        parts = zip(chosen.batches(1, covariance), sums, strict=True)
        return [_with_mean(*own, total, covariance) for own, total in parts]
