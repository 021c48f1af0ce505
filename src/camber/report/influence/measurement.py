"""Finds the samples behind each query, and the tokens behind each sample."""

import time
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from camber import __version__
from camber.base.errors import CamberWarning
from camber.base.progress import progress_bar
from camber.base.quantities import EKFAC, KFAC, DiagGGN
from camber.curvature.gauss_newton import GGN
from camber.influence.influence import Influence
from camber.objective.data import Data
from camber.objective.objective import Objective, variant
from camber.report.influence.findings import Attribution, Query, Scored, Shown, Token
from camber.report.measurement import Announce
from camber.runtime import ranks

Show = Callable[[Collection[int]], dict[int, Shown]]
"""Shows the samples in some columns of the scores. All ranks must call it."""
MakeBatch = Callable[[Sequence[int]], dict[str, Tensor]]

_QUANTITIES = {"ekfac": EKFAC(), "kfac": KFAC(), "diagonal": DiagGGN(samples=1), "none": None}
_SUSPECTS_PER_TOP = 2


@dataclass(frozen=True)
class Texts:
    """The way to single texts of a causal language model, by their positions.

    Attributes:
        pieces: The characters of each token of a training text.
        count: How many training texts there are.
    """

    samples: MakeBatch
    queries: MakeBatch
    pieces: Callable[[int], list[str]]
    count: int
    batch_size: int


@dataclass(frozen=True)
class Inquiry:
    """The two objectives, with the words to present them."""

    title: str
    train: Objective
    queries: Objective
    show_samples: Show
    show_queries: Show
    notes: list[str] = field(default_factory=list)
    texts: Texts | None = None


@dataclass(frozen=True)
class Settings:
    """The command's options of these names."""

    curvature: str = "ekfac"
    damping: float | None = None
    rank: int | None = None
    top: int = 5


def attribute(inquiry: Inquiry, settings: Settings, announce: Announce) -> Attribution:
    """With a group, all ranks must call it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CamberWarning)
        found = _attribute(inquiry, settings, announce)
    own = [*found.notes, *(str(warning.message) for warning in caught)]
    notes = [note for part in ranks.gather(inquiry.train.group, own) for note in part]
    return replace(found, notes=list(dict.fromkeys(notes)))


def _attribute(inquiry: Inquiry, settings: Settings, announce: Announce) -> Attribution:
    train, started, notes = inquiry.train, time.perf_counter(), list(inquiry.notes)
    stages, is_exact = 3 if inquiry.texts is None else 4, settings.curvature == "exact"
    announce(f"[1/{stages}] Curvature")
    quick = influence = Influence(
        train, _QUANTITIES.get(settings.curvature, EKFAC()), settings.damping
    )
    if is_exact:
        influence = Influence(train, GGN(train), settings.damping, preconditioner=quick.curvature)
        notes.append("Self-influence uses EKFAC, as the exact one takes a solve for each sample.")
    announce(f"[2/{stages}] Scores")
    scores = influence.scores(inquiry.queries, rank=settings.rank).cpu()
    announce(f"[3/{stages}] Self-influence")
    own = quick.self_scores().cpu()

    helpful, harmful = ([_largest(sign * row, settings.top) for row in scores] for sign in (1, -1))
    suspects = _largest(own, _SUSPECTS_PER_TOP * settings.top)
    shown = inquiry.show_samples({n for row in (*helpful, *harmful, suspects) for n in row})
    asked = inquiry.show_queries(range(len(scores)))
    rows = [[*first, *second] for first, second in zip(helpful, harmful, strict=True)]
    tokens: dict[tuple[int | None, int], list[Token]] = {}
    if inquiry.texts is not None:
        announce(f"[4/{stages}] Scores by token")
        tokens = _by_token(
            inquiry, inquiry.texts, (influence, quick), settings.rank, rows, suspects
        )

    def scored(query: int | None, columns: list[int]) -> list[Scored]:
        values = own if query is None else scores[query]
        return [Scored(*shown[n], float(values[n]), tokens.get((query, n))) for n in columns]

    return Attribution(
        title=inquiry.title,
        model=type(train.model).__name__,
        parameters=train.layout.size,
        samples=len(own),
        curvature=settings.curvature,
        damping=settings.damping,
        rank=settings.rank,
        queries=[Query(*asked[q], scored(q, helpful[q]), scored(q, harmful[q])) for q in asked],
        suspects=scored(None, suspects),
        median_self_influence=float(own.median()),
        notes=notes,
        camber=__version__,
        seed=train.seed,
        ranks=ranks.world_size(train.group),
        seconds=time.perf_counter() - started,
    )


def _largest(scores: Tensor, count: int) -> list[int]:
    """The columns of the largest scores that are positive."""
    order = scores.argsort(descending=True, stable=True)[:count]
    return order[scores[order] > 0].tolist()


def _by_token(
    inquiry: Inquiry,
    texts: Texts,
    influences: tuple[Influence, Influence],
    rank: int | None,
    rows: list[list[int]],
    suspects: list[int],
) -> dict[tuple[int | None, int], list[Token]]:
    """The tokens of the samples that are shown, by query and column. `None` is the sample itself.

    Each takes the mean loss of just those samples, and is then put on the scale of all the data.
    """
    train, (influence, quick), size = inquiry.train, influences, texts.batch_size
    predicted = [int(texts.samples([n])["attention_mask"].sum()) - 1 for n in range(texts.count)]
    total = sum(predicted)

    def objective(make: MakeBatch, columns: list[int]) -> Objective:
        data = [make(columns[start : start + size]) for start in range(0, len(columns), size)]
        return variant(train, data=Data(data, False, True), group=None, progress=False)

    # The solves of an exact curvature pass over the data of all ranks, which must then all ask.
    jobs: list[tuple[int | None, list[int]]] = [(q, row) for q, row in enumerate(rows) if row]
    jobs += [(None, [n]) for n in suspects]
    if influence is quick:
        jobs = jobs[ranks.rank(train.group) :: ranks.world_size(train.group)]
    found = {}
    with progress_bar(train.progress, "Tokens", len(jobs), "query") as bar:
        for query, columns in jobs:
            few = objective(texts.samples, columns)
            whole = quick if query is None else influence
            part = Influence(few, whole.curvature, whole.damping, preconditioner=quick.curvature)
            share = sum(predicted[column] for column in columns) / total
            if query is None:  # A sample's own gradient, too, is on the scale of the mean.
                terms = part.scores(few, "term") * (share * share * texts.count)
            else:
                terms = part.scores(objective(texts.queries, [query]), "term", rank) * share
            for column, own in zip(columns, torch.nn.functional.pad(terms[0], (1, 0)), strict=True):
                found[query, column] = list(map(Token, texts.pieces(column), own.tolist()))
            bar.update(1)
    return {key: own for part in ranks.gather(train.group, found) for key, own in part.items()}
