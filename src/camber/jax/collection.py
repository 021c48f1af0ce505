"""`collect`: from descriptions of quantities to their values."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import in_full_float32
from camber.base.memory import require_fit
from camber.base.quantities import (
    DiagGGN,
    DiagHessian,
    Gradient,
    Loss,
    Quantity,
    SampleGradients,
    SampleGram,
    SampleLosses,
)
from camber.jax import diagonals
from camber.jax.model import Batch, Model
from camber.jax.objective import Objective, passes_of
from camber.jax.passes import Mode, Passes
from camber.jax.statistics import STATISTICS, gram, statistics
from camber.jax.trees import Leaves, widen

_SUPPORTED = (
    Loss, SampleLosses, Gradient, SampleGradients, SampleGram, *STATISTICS, DiagGGN, DiagHessian,
)  # fmt: skip


@in_full_float32
def collect(objective: Objective, *quantities: Quantity) -> Any:
    """Compute quantities of an objective, with the meanings that they have in PyTorch.

    Args:
        objective: Model, loss and data.
        *quantities: Any of `Loss`, `SampleLosses`, `Gradient`, `SampleGradients`,
            `SampleSquaredNorms`, `SampleGram`, `ClippedGradient`, `SecondMoment`, `Variance`,
            `DiagGGN` and `DiagHessian`, from `camber`.

    Returns:
        The result of one quantity, or a tuple for several. A result by parameter is a dict from
        its dotted path to an array, in the order of `ravel_pytree`.
    """
    _require_supported(quantities)
    passes = passes_of(objective)
    distinct = list(dict.fromkeys(quantities))
    if not all(isinstance(quantity, Loss | SampleLosses) for quantity in distinct):
        passes.require_parameters()
    if quantity := next(filter(_needs_independent_samples, distinct), None):
        passes.require_independent(repr(quantity))
    shared = [quantity for quantity in distinct if isinstance(quantity, STATISTICS)]
    values: dict[Quantity, Any] = statistics(passes, shared) if shared else {}
    values |= {q: _compute(passes, q) for q in distinct if q not in values}
    results = tuple(
        dict(zip(passes.layout.shapes, value, strict=True)) if isinstance(value, list) else value
        for value in map(values.__getitem__, quantities)
    )
    return results[0] if len(results) == 1 else results


def _require_supported(quantities: Sequence[Any]) -> None:
    if not quantities:
        raise InvalidArgument("collect needs at least one quantity, such as camber.Gradient().")
    for quantity in quantities:
        if not isinstance(quantity, Quantity):
            raise InvalidArgument(
                f"{quantity!r} is not a quantity. Pass an instance, such as camber.Gradient()."
            )
        if not isinstance(quantity, _SUPPORTED):
            raise CamberError(
                f"{type(quantity).__name__} is available for PyTorch only. camber.jax has "
                f"{', '.join(kind.__name__ for kind in _SUPPORTED)}."
            )


def _needs_independent_samples(quantity: Quantity) -> bool:
    match quantity:
        case DiagGGN(samples, per_sample):
            return per_sample or samples is not None
        case DiagHessian(per_sample):
            return per_sample
    return not isinstance(quantity, Loss | SampleLosses | Gradient)


def _gradient(model: Model, params: Leaves, batch: Batch) -> Leaves:
    return widen(jax.grad(model.total)(params, batch))


def _compute(passes: Passes, quantity: Quantity) -> jax.Array | Leaves:
    workspace = min(diagonals.WORKSPACE, passes.budget // 4)
    match quantity:
        case Loss():
            return passes.total(Model.total, penalised=True)
        case SampleLosses():
            return passes.losses
        case Gradient():
            return passes.total(_gradient, penalised=True)
        case SampleGradients(indices):
            parts = passes.each(Model.sample_gradients, mode="sample")
            return _gather(passes, quantity, parts, indices)
        case SampleGram():
            return gram(passes)
        case DiagHessian(per_sample=False):
            return passes.total(diagonals.diag_hessian, penalised=True, workspace=workspace)
        case DiagHessian():
            parts = passes.each(diagonals.sample_diag_hessians, mode="sample", workspace=workspace)
            return _gather(passes, quantity, parts)
    assert isinstance(quantity, DiagGGN)
    passes.warn_if_linear()
    return _diag_ggn(passes, quantity, workspace)


def _diag_ggn(passes: Passes, quantity: DiagGGN, workspace: int) -> Leaves:
    samples, per_sample = quantity.samples, quantity.per_sample
    mode: Mode = "sample" if per_sample else "either"
    if samples is not None and passes.functions.largest_output() > diagonals.LARGEST_DENSE:
        # Without a square root of the loss Hessian, an estimate could be negative. The exact
        # diagonal is the unbiased estimate that is left.
        verdicts = passes.each(diagonals.has_root, mode=mode, per_sample=per_sample)
        samples = samples if all(verdict for _, verdict in verdicts) else None
    options: dict[str, Any] = {"samples": samples, "per_sample": per_sample, "workspace": workspace}
    if per_sample:
        parts = passes.each(diagonals.diag_ggn, passes.key, mode=mode, **options)
        return _gather(passes, quantity, parts)
    return passes.total(diagonals.diag_ggn, passes.key, mode=mode, **options)


def _gather(
    passes: Passes,
    quantity: Quantity,
    parts: Iterable[tuple[Batch, Leaves]],
    indices: Sequence[int] | None = None,
) -> Leaves:
    """The rows of all samples, or of those at `indices`, from the results on the micro-batches."""
    count = passes.data.samples
    wanted = np.arange(count) if indices is None else np.array(indices, int)
    if wanted.max(initial=0) >= count:
        raise InvalidArgument(f"indices holds {wanted.max()}, but the data has {count} samples.")
    size = 2 * len(wanted) * passes.layout.size * passes.dtype.itemsize
    advice = "Ask for fewer samples, or for a statistic of them."
    require_fit(type(quantity).__name__, size, advice, device=passes.device)
    results = [np.empty((len(wanted), *p.shape), passes.dtype) for p in passes.params]
    for part, leaves in parts:
        rows = wanted - part.positions[0]
        here = (rows >= 0) & (rows < part.size)
        for result, leaf in zip(results, leaves, strict=True):
            result[here] = np.asarray(leaf)[rows[here]]
    return [jnp.asarray(result) for result in results]
