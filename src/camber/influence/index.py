"""An index of projected training gradients, which answers queries without the training data."""

import uuid
import zlib
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError, require_count, warn_of_changes
from camber.base.float32 import at_full_precision, in_full_float32
from camber.influence import shards
from camber.influence.directions import Queries
from camber.influence.inverse import Inverse
from camber.influence.projection import Projection
from camber.influence.results import Ranking, Table, Top, no_scores
from camber.influence.shards import COMPLETE, SETTINGS, START_AGAIN, ShardWriter
from camber.influence.source import Source, source_of_queries
from camber.linalg.arrays import convert, device, epsilon, itemsize, to_numpy
from camber.linalg.layout import Array


class Index:
    """Projected training gradients in a folder. `Influence.index` and `load_index` give one.

    Its scores have the sign, the scale and the positions of `Influence.scores`. `len(index)` is N.

    Attributes:
        folder: Where it is.
        rank: The size of each side of a projection.
        features: How many numbers it holds for each sample.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / SETTINGS).is_file():
            raise CamberError(f"There is no index in {folder}: it lacks {SETTINGS}.")
        self._settings = shards.read(folder / SETTINGS)
        if not (folder / COMPLETE).is_file():
            raise CamberError(
                f"The index in {folder} is not complete. Call .index() on that folder again, and "
                "it goes on where it stopped."
            )
        self._contents = shards.read(folder / COMPLETE, self._settings["build"])
        self._projection = Projection(**self._settings["projection"])
        self.rank: int = self._settings["recipe"]["rank"]
        self.features = sum(self._projection.widths)

    def __len__(self) -> int:
        return int(self._contents["size"])

    def __repr__(self) -> str:
        return f"<Index: {len(self):,} samples × {self.features:,} features, in {self.folder}>"

    def scores(self, queries: Any) -> Array:
        """The (Q, N) scores for an objective on a model with the index's weights."""
        return self._run(queries, Table)

    def top(self, queries: Any, k: int = 10, largest: bool = True) -> Top:
        """As `Influence.top`. It holds one shard at a time."""
        require_count("k", k)
        return self._run(queries, lambda empty: Ranking(empty, k, largest))

    @in_full_float32
    def _run(self, queries: Any, keep: Callable[[Array], Table | Ranking]) -> Any:
        settings = self._settings
        source = source_of_queries(queries, self._projection.blocks.layout.shapes)
        if source.checksum() != settings["recipe"]["weights"]:
            raise CamberError(
                f"The index in {self.folder} was built from other weights or buffers than this "
                "model has. Load those, in the same type and mode, or build it again."
            )
        warn_of_changes(settings.get("attributes", {}), source.settings(), "the index was built")
        like = source.like
        inverse = Inverse(settings["curvature"].like(like), settings["damping"])
        asked, project = Queries(source, inverse, source.memory, None), self._projection.like(like)
        most = max(source.memory // (4 * source.layout.size * itemsize(like.dtype)), 1)
        rows = asked.in_order([project(x) for pieces in asked.stacks(most) for x in pieces])
        kept = keep(no_scores(like, rows.shape[0], 0))
        for rank, (start, count) in enumerate(self._contents["ranks"]):
            for number in range(count):
                positions, scores = self._products(rows, rank, number)
                kept.add(positions + start, scores)
        return kept.result(self._contents["scale"], 0, len(self), lambda array: [array])

    @at_full_precision
    def _products(self, rows: Array, rank: int, number: int) -> tuple[np.ndarray, Array]:
        """The positions in one shard, and the products of (Q, D) rows with its features."""
        shard = shards.read(shards.shard_path(self.folder, rank, number), self._settings["build"])
        features = convert(shard["features"], array_namespace(rows), rows.dtype, device(rows))
        return shard["positions"], rows @ features.T


def load_index(folder: str | PathLike[str]) -> Index:
    """Opens what `Influence.index` wrote. The index has `.scores(queries)` and `.top(queries, k)`.

    It reads no training data. An index that is not complete is refused, and so are queries on a
    model with other weights.
    """
    return Index(Path(folder))


def build_index(
    place: str | PathLike[str],
    train: Source,
    inverse: Inverse,
    rank: int,
    shard: int,
    origin: tuple[str | None, list[float] | None],
) -> Index:
    """Builds an index, or goes on with the one in the folder.

    Args:
        origin: The quantity and the damping that the user asked for, or `None` for a given result
            and for the default.
    """
    folder = Path(place)
    sizes, losses = zip(*train.together(train.describe_data), strict=True)
    recipe = {
        "weights": train.checksum(),
        "parameters": train.layout.shapes,
        "rank": rank,
        "curvature": origin[0] or _checksum(inverse),
        "damping": origin[1],
        "number of ranks": len(sizes),
        "number of samples": sizes,
    }

    def begin() -> None:
        if train.rank == 0 and not (folder / SETTINGS).exists():
            _make_empty(folder)
            shards.write(
                folder / SETTINGS,
                uuid.uuid4().hex,
                recipe=recipe,
                losses=losses,
                attributes=train.settings(),
                curvature=inverse.blocks,
                damping=inverse.damping,
                projection=vars(Projection.of(inverse, rank)),
            )

    begun: dict[str, Any] = {}

    def resume() -> None:
        if not (folder / SETTINGS).exists():
            raise CamberError(f"Rank {train.rank} does not see {folder}. Use a shared file system.")
        settings = shards.read(folder / SETTINGS)
        _require_same(folder, settings, recipe, losses, train.like)
        begun.update(build=settings["build"], projection=Projection(**settings["projection"]))

    train.together(begin)
    train.together(resume)
    writer = ShardWriter(folder, begun["build"], train.rank, shard)
    train.project(begun["projection"].like(train.like), writer)
    totals = train.totals
    contents = {"scale": totals.scale, "size": totals.size}
    ranks = train.together(lambda: (totals.start, writer.finish()))

    def complete() -> None:
        if train.rank == 0:
            shards.write(folder / COMPLETE, begun["build"], ranks=ranks, **contents)

    train.together(complete)
    return Index(folder)


def _make_empty(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        strays = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise CamberError(f"Cannot write into {folder}: {error.strerror}.") from error
    if strays:
        raise CamberError(f"{folder} holds {min(strays)}, and no index. Choose an empty folder.")


def _checksum(inverse: Inverse) -> int:
    """Of a given curvature. The diagonals of its factors tell it from any other in practice."""
    found = 0
    for part in inverse.blocks.parts:
        refitted = [] if part.eigenvalues is None else [part.eigenvalues]
        for array in (*(side.diagonal for side in part.sides), *refitted):
            found = zlib.crc32(to_numpy(array).tobytes(), found)
    return found


def _require_same(
    folder: Path, settings: dict[str, Any], recipe: dict[str, Any], losses: Any, like: Array
) -> None:
    for name, value in recipe.items():
        if settings["recipe"][name] != value:
            raise CamberError(f"The index in {folder} differs in its {name}. {START_AGAIN}")
    # Another processor may round the loss differently.
    rounding = epsilon(array_namespace(like), like.dtype) ** 0.5
    if not np.allclose(settings["losses"], losses, rtol=rounding, atol=0):
        raise CamberError(
            f"The index in {folder} was begun with another loss or other data. If the model or "
            f"the data is random, give the objective a `seed`. {START_AGAIN}"
        )
