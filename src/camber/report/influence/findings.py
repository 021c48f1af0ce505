"""What `camber influence` finds. These classes, field by field, are `influence.json`."""

from dataclasses import dataclass
from typing import NamedTuple

from camber.report.findings import Preview


class Shown(NamedTuple):
    """A sample's position in its data, and how a person would recognise it."""

    position: int
    preview: Preview


@dataclass(frozen=True)
class Token:
    """The characters of a token, and the score of predicting it. A text's first has none."""

    text: str
    score: float


@dataclass(frozen=True)
class Scored:
    """A training sample. The scores of its `tokens`, if it is a text, sum to its own."""

    index: int
    preview: Preview
    score: float
    tokens: list[Token] | None = None


@dataclass(frozen=True)
class Query:
    """A query, with the samples of the largest positive and the largest negative scores."""

    index: int
    preview: Preview
    helpful: list[Scored]
    harmful: list[Scored]


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """All that the page shows.

    Attributes:
        damping: `None` for a tenth of each block's mean eigenvalue.
        suspects: The samples of the largest self-influence.
    """

    format: int = 1
    title: str
    model: str
    parameters: int
    samples: int
    curvature: str
    damping: float | None
    rank: int | None
    queries: list[Query]
    suspects: list[Scored]
    median_self_influence: float
    notes: list[str]
    camber: str
    seed: int
    ranks: int
    seconds: float
