"""`collect` for a weighted sum of objectives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from camber.base import quantities
from camber.base.errors import InvalidArgument
from camber.base.quantities import Quantity
from camber.objective.parameters import require_whole
from camber.objective.sums import ObjectiveSum
from camber.quantities.kronecker.sums import kronecker_sum
from camber.quantities.values import StateChanges

Weighted = Sequence[tuple[Any, Any]]
"""Each term's weight with its result."""


def _added(results: Weighted) -> Any:
    if isinstance(first := results[0][1], dict):
        return {name: _added([(w, own[name]) for w, own in results]) for name in first}
    return sum(weight * own for weight, own in results)


def _joined_roots(results: Weighted) -> dict[str, Tensor]:
    """The terms' samples in a row. A term with fewer columns gets zeros for the rest."""

    def joined(name: str) -> Tensor:
        roots = [weight**0.5 * own[name] for weight, own in results]
        columns = max(map(len, roots))
        zeros = [root.new_zeros(columns - len(root), *root.shape[1:]) for root in roots]
        return torch.cat([torch.cat(pair) for pair in zip(roots, zeros, strict=True)], 1)

    return {name: joined(name) for name in results[0][1]}


_COMBINATIONS: dict[type, Callable[[Weighted], Any]] = {
    quantities.Loss: _added,
    quantities.Gradient: _added,
    quantities.DiagGGN: _added,
    quantities.DiagHessian: _added,
    quantities.SqrtGGN: _joined_roots,
    quantities.KFAC: kronecker_sum,
    quantities.KFLR: kronecker_sum,
    quantities.KFRA: kronecker_sum,
    StateChanges: lambda results: results[0][1],
}


def _combination(objective: ObjectiveSum, quantity: Quantity) -> Callable[[Weighted], Any]:
    name, combine = type(quantity).__name__, _COMBINATIONS.get(type(quantity))
    if combine is kronecker_sum or isinstance(quantity, quantities.EKFAC):
        combine = kronecker_sum if len(objective.terms) == 1 else combine
    if combine is None or getattr(quantity, "per_sample", False):
        way_out = "Use KFAC" if name == "EKFAC" else "Collect it for each term"
        raise InvalidArgument(
            f"{quantity!r} is not defined for a weighted sum of objectives, whose terms have "
            f"samples of their own. {way_out}."
        )
    if combine is kronecker_sum:
        require_whole(objective.terms[0][1].model, f"{name} for a sum of objectives")
    if combine in (kronecker_sum, _joined_roots) and any(w < 0 for w, _ in objective.terms):
        raise InvalidArgument(f"{name} needs weights that are not negative. DiagGGN takes any.")
    return combine


def collect_sum(
    objective: ObjectiveSum, wanted: Sequence[Quantity], collect: Callable[..., Any]
) -> Any:
    """What `collect` returns, from a call of it for each term."""
    combinations = [_combination(objective, quantity) for quantity in wanted]
    found = [(weight, collect(own, *wanted)) for weight, own in objective.terms]
    if len(wanted) == 1:
        return combinations[0](found)
    return tuple(
        combine([(weight, results[index]) for weight, results in found])
        for index, combine in enumerate(combinations)
    )
