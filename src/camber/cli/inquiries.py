"""The training data and the queries of `camber influence`."""

from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from camber.base.errors import InvalidArgument
from camber.cli import pretrained, user_code
from camber.cli.arguments import BATCH_SIZE
from camber.cli.portion import share_of
from camber.objective import batches
from camber.objective.batches import Batch
from camber.objective.data import Data
from camber.objective.objective import Objective, variant
from camber.report.findings import Preview
from camber.report.influence.findings import Shown
from camber.report.influence.measurement import Inquiry, Show, Texts
from camber.report.subject import preview_in
from camber.runtime import ranks
from camber.runtime.isolation.randomness import Randomness
from camber.runtime.order import Order, in_order, is_loader


def of_pretrained(options: Namespace, group: Any) -> Inquiry:
    asked = Path(options.queries).expanduser()
    sources = [(options.text or options.images, options.samples), (asked, None)]
    title, model, (train, queries) = pretrained.load(options, sources)
    size = options.batch_size or BATCH_SIZE

    def objective(corpus: pretrained.Corpus, group: Any) -> Objective:
        positions: Any = range(corpus.count)
        own = positions[ranks.rank(group) :: ranks.world_size(group)]
        loader = DataLoader(positions, size, sampler=own, collate_fn=corpus.batch)
        return Objective(model, data=loader, group=group)

    def show(corpus: pretrained.Corpus) -> Show:
        return lambda columns: {n: Shown(n, corpus.preview(n)) for n in columns}

    return Inquiry(
        title,
        objective(train, group),
        objective(queries, None),
        show(train),
        show(queries),
        [*train.notes, *(f"Queries: {note}" for note in queries.notes)],
        train.pieces and Texts(train.batch, queries.batch, train.pieces, train.count, size),
    )


def of_function(options: Namespace, group: Any) -> Inquiry:
    title, found = user_code.call(options.function, group)
    if options.queries is not None and isinstance(found, Objective):
        found = found, _queries(user_code.call(options.queries, None)[1], found)
    match found:
        case (Objective() as train, Objective() as queries):
            if queries.group is not None:
                raise InvalidArgument("Give every rank all the queries, with no `group`.")
        case _:
            raise InvalidArgument(
                f"{title} returned a {type(found).__name__}. It must return two camber.Objectives "
                "on one model, (train, queries), or the first with --queries FILE.py:FUNCTION."
            )
    queries = variant(queries)  # It may be the training objective itself.
    shows = _share(train, options.samples, group), _share(queries, None, None)
    return Inquiry(title, train, queries, *shows)


def _queries(given: Any, train: Objective) -> Objective:
    """What the function of `--queries` has returned: data, or an objective on a like model."""
    if not isinstance(given, Objective):
        return variant(train, data=Data(given, None, train.forward is not None), group=None)
    if ranks.checksum(given.model) != ranks.checksum(train.model):
        raise InvalidArgument(
            "The model of --queries has other weights than the training's. Have that function "
            "return only the queries' data."
        )
    return variant(given, model=train.model)


class _Checked:
    """The batches of a loader in order, each with as many samples as it has positions."""

    def __init__(self, loader: Iterable[Batch], order: Order) -> None:
        self._loader, self._order = loader, order

    def __iter__(self) -> Iterator[Batch]:
        seen = 0
        for index, batch in enumerate(self._loader):
            start, seen = seen, seen + (batches.count_samples(batch) or len(batch))
            self._order.require_batch(index, start, seen)
            self._order.require_batch(index + 1, seen, seen)
            yield batch


def _share(objective: Objective, samples: int | None, group: Any) -> Show:
    """Limits the objective to this rank's share, and returns the way to show its samples."""
    source, order = objective.data.source, None
    if is_loader(source):
        source, order = in_order(source, objective.seed)
        source = source if order is None else _Checked(source, order)
    objective.data = Data(list(source) if isinstance(source, Iterator) else source, False, True)
    share = share_of(objective, samples, group)
    if order is not None or samples is not None or share.stride > 1:
        objective.data = Data(share, False, True)

    def show(columns: Collection[int]) -> dict[int, Shown]:
        """Each rank's columns follow those of the rank before. It reads the data twice more."""
        count = sum(batches.count_samples(batch) or 0 for batch in share)
        start = sum(ranks.gather(objective.group, count)[: ranks.rank(objective.group)])
        places, found, seen = share.positions, {}, start
        for batch in Randomness([]).iterate(share, objective.seed):
            first, seen = seen, seen + (batches.count_samples(batch) or 0)
            for column in (n for n in range(first, seen) if n in columns):
                place = places[column - start]
                position = place if order is None else int(order.positions[place])
                name = f"{share.prefix}sample {position}"
                found[column] = Shown(position, preview_in(batch, column - first, name))
        found = {n: x for part in ranks.gather(objective.group, found) for n, x in part.items()}
        # A batch without arrays, such as one of graphs, does not say how many samples it has.
        return {n: found.get(n) or Shown(n, Preview(f"sample {n}")) for n in columns}

    return show
