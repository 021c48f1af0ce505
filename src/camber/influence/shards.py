"""The files of an index, and the writer that resumes after a kill.

A folder holds `index.safetensors` (the settings, the curvature and the projection), the shards of
each rank, and `complete.safetensors`, which lists them and is written last. Each file appears
under its name only once it is whole.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from camber.base.errors import CamberError
from camber.influence.results import require_finite
from camber.linalg.layout import Array
from camber.linalg.saving import load, save

FORMAT = 1
SETTINGS, COMPLETE = "index.safetensors", "complete.safetensors"
START_AGAIN = "Delete the folder, or choose another."

_LARGEST_SHARD = 2**28  # In bytes.


def shard_path(folder: Path, rank: int, number: int) -> Path:
    return folder / f"shard-{rank:03}-{number:06}.safetensors"


def read(path: Path, build: str | None = None) -> dict[str, Any]:
    """A file of an index. With `build`, it must be from that very build."""
    found = load(path)
    if not isinstance(found, dict) or not isinstance(found.get("index_format"), int):
        raise CamberError(f"{path} is not a part of an index.")
    if found["index_format"] > FORMAT:
        raise CamberError(
            f"{path} has index format {found['index_format']}, which is newer than format "
            f"{FORMAT} of this camber. Upgrade camber."
        )
    if build not in (None, found["build"]):
        raise CamberError(f"{path} belongs to another index. Remove it, and call .index() again.")
    return found


def write(path: Path, build: str, **content: Any) -> None:
    save(path, {"index_format": FORMAT, "build": build, **content})


class ShardWriter:
    """Writes one rank's features in shards that end where a batch ends.

    A source calls `saw` for every batch that it reads, and `add` for the samples of those from
    `first_batch` on.

    Attributes:
        first_batch: The first batch that no complete shard holds.
        counts: What the source has said of the batches before it.
    """

    def __init__(self, folder: Path, build: str, rank: int, samples: int) -> None:
        self._folder, self._build, self._rank, self._samples = folder, build, rank, samples
        self.first_batch, self.shards, self._is_complete = 0, 0, False
        self.counts: dict[str, Any] = {}
        self._expected: dict[int, int] = {}  # The checksum of the data before each of some batches.
        for shard in self._existing():
            self.first_batch, self.counts = shard["batches"], shard["counts"]
            self._expected[shard["batches"]], self._is_complete = shard["data"], shard["is_last"]
            self.shards += 1
        self._batches, self._checksums = 0, (0, 0)  # Without and with the latest batch.
        self._positions: list[np.ndarray] = []
        self._features: list[Array] = []
        self._held = self._held_bytes = self._latest = 0

    def _existing(self) -> Iterator[dict[str, Any]]:
        """The shards up to the first that is missing or damaged. That one is written again."""
        for number in count():
            try:
                shard = read(shard_path(self._folder, self._rank, number), self._build)
            except CamberError:
                return
            yield shard
            if shard["is_last"]:
                return

    @property
    def checksum(self) -> int:
        """Of the batches so far."""
        return self._checksums[1]

    def saw(self, batch: int, checksum: int) -> None:
        """Takes the checksum of the data up to and with this batch."""
        self._batches, self._checksums = batch + 1, (self.checksum, checksum)
        is_beyond = self._is_complete and self._batches > self.first_batch
        if is_beyond or self._expected.get(self._batches, checksum) != checksum:
            self._refuse()

    def _refuse(self) -> None:
        raise CamberError(
            f"The index in {self._folder} was begun on other data, or on other batches of it. If "
            f"the data is random, give the objective a `seed`. {START_AGAIN}"
        )

    def add(self, positions: np.ndarray, features: Array, counts: dict[str, Any]) -> None:
        """Takes (n, D) features of the latest batch, and the source's counts with them."""
        is_full = self._held >= self._samples or self._held_bytes >= _LARGEST_SHARD
        if is_full and self._latest < self._batches:
            self._flush(self._batches - 1, self._checksums[0], is_last=False)
        self._positions.append(positions)
        self._features.append(features)
        self._held, self._held_bytes = (
            self._held + len(positions),
            self._held_bytes + features.nbytes,
        )
        self._latest, self.counts = self._batches, counts

    def require_all_seen(self) -> None:
        if self._batches < self.first_batch:
            self._refuse()

    def finish(self) -> int:
        """Writes the last shard, and returns how many there are."""
        if self._features:
            self._flush(self._batches, self.checksum, is_last=True)
        return self.shards

    def _flush(self, batches: int, checksum: int, *, is_last: bool) -> None:
        write(
            shard_path(self._folder, self._rank, self.shards),
            self._build,
            positions=np.concatenate(self._positions),
            features=require_finite(array_namespace(*self._features).concat(self._features)),
            batches=batches,
            data=checksum,
            counts=self.counts,
            is_last=is_last,
        )
        self._positions, self._features, self._held, self._held_bytes = [], [], 0, 0
        self.shards += 1
