"""Influence functions (Koh and Liang 2017), with EKFAC as in Grosse et al. (2023)."""

import math
from collections.abc import Callable
from os import PathLike
from typing import Any, Literal

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import InvalidArgument, require_choice, require_count
from camber.base.float32 import in_full_float32
from camber.base.frameworks import is_for_jax
from camber.base.quantities import EKFAC, Quantity
from camber.influence.directions import Queries, take
from camber.influence.index import Index, build_index
from camber.influence.inverse import Solver, inverse_of, resolve
from camber.influence.results import Ranking, Table, Top, no_scores, require_finite
from camber.influence.source import source_of
from camber.linalg.layout import Array

_DEFAULT = EKFAC()


class Influence:
    """How each training sample bears on the model's predictions.

    A score is the first-order change in a query's value if the sample were left out of training:
    r · ∇mᵀ (C + δ)⁻¹ gₙ. Here m is the query's loss on its own, gₙ the sample's gradient, C the
    curvature on the objective's scale, and r is 1/N under a mean and 1 under a sum. So with a loss
    as the value, **a positive score marks a sample that helps**.

    Scores follow the positions in the data set, also where a `DataLoader` shuffles it. Other data
    counts in the order in which it comes. With a `group`, every rank makes the same calls and
    gets the scores of all ranks' samples.

    Args:
        train: The training objective, in PyTorch or JAX. Its `params` are those that count.
        curvature: A Kronecker quantity, `DiagGGN()` or `DiagHessian()`, which is collected now; the
            result of one; an operator such as `GGN(train)`, for exact solves; or `None`, for plain
            inner products, on which `damping` has no effect.
        damping: δ: a number, or a dict by parameter name. Default: a tenth of each block's mean
            eigenvalue.
        preconditioner: For an operator, a Kronecker or diagonal quantity or result. Its blocks
            also set the default damping. Default: `EKFAC()`.
        tol: For an operator, the relative residual of the solves, as in `solve`.

    Attributes:
        curvature: C, as it was collected or given. `camber.save` keeps it for another run.
    """

    @in_full_float32
    def __init__(
        self,
        train: Any,
        curvature: Any = _DEFAULT,
        damping: Any = None,
        *,
        preconditioner: Any = None,
        tol: float | None = None,
    ) -> None:
        self._train, self._objective = source_of(train), train
        self._quantity = curvature if isinstance(curvature, Quantity) else None
        self._is_damping_relative = damping is None
        self.curvature = resolve(curvature, self._train)
        self._inverse = inverse_of(
            self._train.own_part(self.curvature), damping, self._train, preconditioner, tol
        )

    def __repr__(self) -> str:
        kind = "exact" if isinstance(self._inverse, Solver) else self._inverse.blocks.kind
        kind = "no" if self.curvature is None else kind
        return f"<Influence: {kind} curvature, {self._train.layout.size:,} parameters>"

    @property
    def damping(self) -> list[float]:
        """δ of each block, in a form that `Influence` takes again."""
        return list(self._inverse.damping)

    def scores(
        self,
        queries: Any,
        per: Literal["sample", "term", "parameter"] = "sample",
        rank: int | None = None,
    ) -> Any:
        """The (Q, N) scores. One pass over the training data serves all queries that fit in memory.

        Args:
            queries: An objective on the same model. Any measurement can be its loss.
            per: `"term"` gives (Q, N, T), with a score for each term of a sample's loss, such as a
                token, and zeros beyond its last. `"parameter"` gives a dict of (Q, N) by name.
                Both sum to the samples' scores.
            rank: Keep each weight's part of a preconditioned query at this rank, so that more
                queries fit.
        """
        require_choice("per", per, ("sample", "term", "parameter"))
        names = self._train.names
        last = {"sample": (), "term": (0,), "parameter": (len(names),)}[per]

        def table(count: int) -> Table:
            return Table(no_scores(self._train.like, count, 0, *last))

        asked, groups = self._run(queries, per, rank, table)
        scores = asked.in_order(groups)
        return {n: scores[..., i] for i, n in enumerate(names)} if per == "parameter" else scores

    def top(
        self, queries: Any, k: int = 10, largest: bool = True, *, rank: int | None = None
    ) -> Top:
        """The k most helpful samples for each query, in memory that does not grow with N.

        Args:
            queries: As in `scores`.
            k: How many. If there are fewer samples, all are given.
            largest: With `False`, the most harmful.
            rank: As in `scores`.

        Returns:
            `.values` and `.indices`, each (Q, k).
        """
        require_count("k", k)

        def ranking(count: int) -> Ranking:
            return Ranking(no_scores(self._train.like, count, 0), k, largest)

        asked, groups = self._run(queries, "sample", rank, ranking)
        return Top(*(asked.in_order(list(rows)) for rows in zip(*groups, strict=True)))

    @in_full_float32
    def _run(
        self, queries: Any, per: str, rank: int | None, keep: Callable[[int], Table | Ranking]
    ) -> tuple[Queries, list[Any]]:
        """Makes a pass over the training data for each group of queries."""
        require_count("rank", rank, optional=True)
        train, groups = self._train, []
        is_for_jax("Influence", self._objective, queries)
        train.require_unchanged()
        asked = Queries(train.queries(queries), self._inverse, train.memory, rank)
        for directions in asked:
            kept = keep(directions.count)
            train.products(directions, per, kept.add)
            del directions  # The next group takes its memory.
            totals = train.totals
            groups.append(kept.result(totals.scale, totals.start, totals.size, train.gather))
        return asked, groups

    @in_full_float32
    def self_scores(self) -> Array:
        """The (N,) scores r · gₙᵀ (C + δ)⁻¹ gₙ of the samples on their own losses.

        Mislabelled and unusual samples have large ones. An exact curvature takes N solves.
        """
        train = self._train
        train.require_unchanged()
        if isinstance(self._inverse, Solver):
            forms = self._solved_forms()
        else:
            table = Table(no_scores(train.like, 1, 0))
            train.quadratic_forms(self._inverse, table.add)
            forms = table.result(1.0, train.totals.start, train.totals.size, train.gather)[0, :]
        return forms * (train.totals.scale * train.totals.sample_scale)

    def _solved_forms(self) -> Array:
        train, xp = self._train, array_namespace(self._train.like)
        table = Table(no_scores(train.like, 1, 0))
        for ranks, positions, gradients in train.gradients(self._inverse.width(train.memory)):
            solved = self._inverse(gradients)
            forms = sum(
                xp.sum(xp.reshape(g * solved[n], (1, g.shape[0], math.prod(g.shape[1:]))), axis=2)
                for n, g in gradients.items()
            )
            own = np.flatnonzero(ranks == train.rank)
            table.add(positions[own], take(require_finite(forms), own, 1))
        return table.result(1.0, train.totals.start, train.totals.size, train.gather)[0, :]

    @in_full_float32
    def index(self, folder: str | PathLike[str], rank: int = 16, *, shard: int = 1024) -> Index:
        """Writes the training gradients in projected form, so that queries need no training data.

        Each layer's gradient is projected from both sides to rank × rank numbers (Choe et al.
        2024). After a kill, the same call goes on from the last complete shard.

        Args:
            folder: New or empty, or that of an earlier call. All ranks must see it.
            rank: The size of each side. With that of the widest layer, scores are exact.
            shard: The samples in one file, which is held in memory while it fills.
        """
        require_count("rank", rank)
        require_count("shard", shard)
        if isinstance(self._inverse, Solver):
            raise InvalidArgument(
                "An index cannot solve with an operator, as that needs the training data. Build it "
                "from an Influence with a Kronecker or diagonal curvature."
            )
        self._train.require_unchanged()
        # A quantity draws other labels in each run, so its description stands for its result.
        origin = None if self._quantity is None else repr(self._quantity)
        damping = None if self._is_damping_relative else self.damping
        return build_index(folder, self._train, self._inverse, rank, shard, (origin, damping))
