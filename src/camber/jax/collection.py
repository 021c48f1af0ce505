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
    EKFAC,
    KFAC,
    KFLR,
    DiagGGN,
    DiagHessian,
    Gradient,
    KroneckerQuantity,
    Loss,
    Quantity,
    SampleGradients,
    SampleGram,
    SampleLosses,
    SampleSquaredNorms,
    SqrtGGN,
)
from camber.jax import diagonals
from camber.jax.kronecker.factors import kronecker
from camber.jax.meshes import sharded_like
from camber.jax.model import Batch, Model
from camber.jax.objective import Objective, passes_of
from camber.jax.passes import Mode, Passes, divide, joined
from camber.jax.per_sample.columns import LARGEST_DENSE
from camber.jax.statistics import STATISTICS, gram, sample_gradients, statistics
from camber.jax.trees import Leaves, widen

_SUPPORTED = (
    Loss, SampleLosses, Gradient, SampleGradients, SampleGram, *STATISTICS, DiagGGN, SqrtGGN,
    DiagHessian, KFAC, KFLR, EKFAC,
)  # fmt: skip


@in_full_float32
def collect(objective: Objective, *quantities: Quantity, as_tree: bool = False) -> Any:
    """Compute quantities of an objective, with the meanings that they have in PyTorch.

    Args:
        objective: Model, loss and data.
        *quantities: Any from `camber` but `KFRA`.
        as_tree: Give each result by parameter as a pytree like the parameters.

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

    def presented(quantity: Quantity) -> Any:
        if not isinstance(leaves := values[quantity], list):
            return leaves
        if not _is_by_sample(quantity):
            leaves = list(map(sharded_like, leaves, passes.params))
        if as_tree:
            return jax.tree.unflatten(passes.structure, leaves)
        return dict(zip(passes.layout.shapes, leaves, strict=True))

    results = tuple(map(presented, quantities))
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


def _is_by_sample(quantity: Quantity) -> bool:
    by_sample = SampleGradients | SampleSquaredNorms | SqrtGGN
    return isinstance(quantity, by_sample) or getattr(quantity, "per_sample", False)


def _needs_independent_samples(quantity: Quantity) -> bool:
    match quantity:
        case DiagGGN(samples, per_sample):
            return per_sample or samples is not None
        case DiagHessian(per_sample):
            return per_sample
        case KroneckerQuantity():
            return quantity.empirical
    return not isinstance(quantity, Loss | SampleLosses | Gradient)


def _gradient(model: Model, params: Leaves, batch: Batch) -> Leaves:
    return widen(jax.grad(model.total)(params, batch))


def _compute(passes: Passes, quantity: Quantity) -> Any:
    workspace = min(diagonals.WORKSPACE, passes.budget // 4)
    match quantity:
        case Loss():
            return passes.total(Model.total, penalised=True)
        case SampleLosses():
            return passes.losses
        case Gradient():
            return passes.total(_gradient, penalised=True)
        case SampleGradients(indices):
            parts = passes.each(sample_gradients, mode="sample")
            return _gather(passes, quantity, parts, indices)
        case SampleGram():
            return gram(passes)
        case DiagHessian(per_sample=False):
            return passes.total(diagonals.diag_hessian, penalised=True, workspace=workspace)
        case DiagHessian():
            parts = passes.each(diagonals.sample_diag_hessians, mode="sample", workspace=workspace)
            return _gather(passes, quantity, parts)
        case KroneckerQuantity():
            return kronecker(passes, quantity, workspace)
    passes.warn_if_linear()
    if isinstance(quantity, SqrtGGN):
        return _sqrt_ggn(passes, quantity.samples)
    assert isinstance(quantity, DiagGGN)
    return _diag_ggn(passes, quantity, workspace)


def _diag_ggn(passes: Passes, quantity: DiagGGN, workspace: int) -> Leaves:
    samples, per_sample = quantity.samples, quantity.per_sample
    mode: Mode = "sample" if per_sample else "either"
    if samples is not None and passes.functions.largest_output() > LARGEST_DENSE:
        # Without a square root of the loss Hessian, an estimate could be negative. The exact
        # diagonal is the unbiased estimate that is left.
        samples = samples if passes.root_verdicts(summed=not per_sample)[0] else None
    options: dict[str, Any] = {"samples": samples, "per_sample": per_sample, "workspace": workspace}
    key = passes.key_for(samples)
    if per_sample:
        parts = passes.each(diagonals.diag_ggn, key, mode=mode, **options)
        return _gather(passes, quantity, parts)
    return passes.total(diagonals.diag_ggn, key, mode=mode, **options)


def _sqrt_ggn(passes: Passes, samples: int | None) -> Leaves:
    columns = samples or passes.functions.largest_output() // passes.data.largest
    size = 2 * columns * passes.data.samples * passes.layout.size * passes.dtype.itemsize
    require_fit("SqrtGGN", size, "Use fewer samples, or `samples=1`.", device=passes.device)
    with passes.needing_root("SqrtGGN", summed=False):
        each = passes.each(
            diagonals.sqrt_ggn, passes.key_for(samples), mode="sample", samples=samples
        )
        parts = [leaves for _, leaves in each]
    most = max(len(leaves[0]) for leaves in parts)

    def padded(x: jax.Array) -> jax.Array:
        """Batches whose samples have fewer outputs get columns of zeros."""
        return jnp.pad(x, [(0, most - len(x))] + [(0, 0)] * (x.ndim - 1)) if len(x) < most else x

    return divide(joined(jax.tree.map(padded, parts), 1), passes.divisor**0.5)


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
    if indices is None:
        return joined([leaves for _, leaves in parts])
    distinct, order = np.unique(wanted, return_inverse=True)
    chosen = [[x[np.isin(part.positions, distinct)] for x in leaves] for part, leaves in parts]
    return [x[order] for x in joined(chosen)]
