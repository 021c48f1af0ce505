"""Weighted sums of objectives on one model."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from camber.base.errors import InvalidArgument
from camber.linalg.arrays import as_scalar, finite_scalar
from camber.linalg.derivatives import is_tracked

if TYPE_CHECKING:
    from camber.objective.objective import Objective


class Term(NamedTuple):
    weight: float | Tensor
    objective: "Objective"


class Summable:
    """Gives objectives `a + b`, `a - b`, `c * a` and `a / c`."""

    __array_ufunc__ = None  # so that NumPy leaves `scalar * a` to this class

    def __add__(self, other: Any) -> "ObjectiveSum":
        if not isinstance(other, Summable):
            raise InvalidArgument(
                f"An objective is added to another objective, not to a {type(other).__name__}. "
                "A term of the parameters alone is a `penalty`."
            )
        return ObjectiveSum([*terms_of(self), *terms_of(other)])

    def __radd__(self, other: Any) -> "ObjectiveSum":
        is_start_of_sum = not is_tracked(other) and as_scalar(other) == 0
        return 1 * self if is_start_of_sum else self + other

    def __mul__(self, factor: Any) -> "ObjectiveSum":
        number = finite_scalar("The factor of an objective", factor)
        factor = factor if is_tracked(factor) else number
        return ObjectiveSum(Term(factor * weight, own) for weight, own in terms_of(self))

    def __rmul__(self, factor: Any) -> "ObjectiveSum":
        return self * factor

    def __truediv__(self, divisor: Any) -> "ObjectiveSum":
        if finite_scalar("The divisor of an objective", divisor) == 0:
            raise InvalidArgument("An objective cannot be divided by zero.")
        return self * (1 / divisor)

    def __neg__(self) -> "ObjectiveSum":
        return self * -1

    def __sub__(self, other: Any) -> "ObjectiveSum":
        return self + -other


class ObjectiveSum(Summable):
    """Σ weight · objective. A result for it is the weighted sum of the terms' results.

    Each term keeps its own data, loss, penalty and reduction.
    """

    def __init__(self, terms: Iterable[Term]) -> None:
        self.terms = tuple(terms)
        first = self.terms[0].objective
        self.model, self.layout = first.model, first.layout
        if any(own.model is not self.model or own.layout != self.layout for _, own in self.terms):
            raise InvalidArgument(
                "The objectives of a sum must have the same model and the same `params`. Put "
                "several networks into one module, and have each `forward` pick its own."
            )

    def __repr__(self) -> str:
        return " + ".join(f"{as_scalar(weight):g} * {own!r}" for weight, own in self.terms)


def terms_of(objective: Any) -> tuple[Term, ...]:
    """The terms of a sum. A plain objective is its own only term."""
    return objective.terms if isinstance(objective, ObjectiveSum) else (Term(1.0, objective),)


def map_terms(change: Callable[[int, "Objective"], "Objective"], objective: Any) -> Any:
    """The objective or the sum with `change(position, objective)` in place of each term."""
    if not isinstance(objective, ObjectiveSum):
        return change(0, objective)
    return ObjectiveSum(Term(w, change(i, own)) for i, (w, own) in enumerate(objective.terms))
