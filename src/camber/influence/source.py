"""What influence needs of a framework: passes over an objective's per-sample gradients.

Here gₙ is the gradient of sample n's share of the *summed* loss, since what a mean divides by is
known only once a pass has ended.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from camber.base.frameworks import is_for_jax
from camber.base.quantities import Quantity
from camber.linalg.layout import Array, Layout

if TYPE_CHECKING:
    from camber.influence.directions import Directions
    from camber.influence.inverse import Inverse
    from camber.influence.projection import Projection
    from camber.influence.shards import ShardWriter

T = TypeVar("T")

Sink = Callable[[np.ndarray, Array], None]
"""Takes the (n,) positions of some of this rank's samples, and their (Q, n, …) values."""


class Totals(NamedTuple):
    """What is known at the end of a pass.

    Attributes:
        scale: The objective is this times the summed loss.
        sample_scale: The manual's ℓₙ is this times a sample's share of the summed loss.
        start: What to add to this rank's positions, for those in the data of all ranks.
        size: The number of positions in the data of all ranks.
    """

    scale: float
    sample_scale: float
    start: int
    size: int


class Stack(NamedTuple):
    """The gradients of some samples, the same on all ranks.

    Attributes:
        ranks: (n,) the rank that holds each sample.
        positions: (n,) its position there.
        gradients: (n, …) by parameter name.
    """

    ranks: np.ndarray
    positions: np.ndarray
    gradients: dict[str, Array]


class Source(Protocol):
    """An objective's samples. With several ranks, all must make the same calls.

    Attributes:
        layout: The parameters whose curvature and directions this rank holds.
        names: All the parameters. They are more only for a sharded model.
        like: An empty array of the type and on the device of the results.
        memory: The bytes that may be held, the same on all ranks.
        totals: Those of the last pass.
    """

    layout: Layout
    names: list[str]
    like: Array
    memory: int
    rank: int
    totals: Totals

    def collect(self, quantity: Quantity) -> Any:
        """A quantity of the objective."""

    def own_part(self, curvature: Any) -> Any:
        """What this rank holds of a curvature."""

    def queries(self, objective: Any) -> "Source":
        """Another objective on these parameters, whose gₙ is that of a sample's loss alone."""

    def require_unchanged(self) -> None:
        """Refuses a model that has changed since the source was made."""

    def checksum(self) -> int:
        """Of the model's weights."""

    def settings(self) -> dict[str, int]:
        """A checksum for each of the model's attributes, if it has any."""

    def expected_samples(self) -> int:
        """About how many samples all ranks have, or 0 if only a pass could tell."""

    def describe_data(self) -> tuple[int | None, list[float]]:
        """This rank's number of samples if it is known, and the loss of its first batch."""

    def gradients(self, most: int) -> Iterator[Stack]:
        """All gₙ, about `most` at a time."""

    def products(self, directions: "Directions", per: str, sink: Sink) -> None:
        """One pass for ⟨v, gₙ⟩: (Q, n), or with a last axis for the parameters or the terms."""

    def quadratic_forms(self, inverse: "Inverse", sink: Sink) -> None:
        """One pass for the (1, n) values of gₙᵀ (C + δ)⁻¹ gₙ."""

    def project(self, projection: "Projection", writer: "ShardWriter") -> None:
        """One pass that hands the writer the projections of the gₙ that it lacks."""

    def together(self, function: Callable[[], T]) -> list[T]:
        """What the function returns on each rank. If it raises on one, all raise."""

    def gather(self, array: Array) -> list[Array]:
        """Each rank's array."""


def source_of(objective: Any) -> Source:
    """The source of a training objective. The imports are late, as each loads its framework."""
    if is_for_jax("Influence", objective):
        from camber.influence.jax.source import JaxSource

        return JaxSource(objective)
    from camber.influence.pytorch.sharded import torch_source

    return torch_source(objective)


def source_of_queries(objective: Any, shapes: Mapping[str, tuple[int, ...]]) -> Source:
    """The source of queries for these parameters, where there is no training objective."""
    if is_for_jax("An index", objective):
        from camber.influence.jax.source import JaxSource

        return JaxSource.of_queries(objective, Layout(shapes))
    from camber.influence.pytorch.source import TorchSource

    return TorchSource.of_queries(objective, Layout(shapes))
