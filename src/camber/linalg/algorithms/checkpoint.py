"""The state of an eigensolver on disk."""

from os import PathLike
from pathlib import Path
from typing import Any

from camber.base.errors import CamberError
from camber.linalg.algorithms.products import Products

_KIND = "eigh checkpoint"
_WAY_OUT = "Delete it to start again, or choose another path."


class Checkpoint:
    """A file that belongs to one problem.

    The problem is recognised by its settings, and by the product of its matrix with a fixed vector.

    Attributes:
        state: What the file held, or `None` if there was no file.
    """

    def __init__(
        self, path: str | PathLike[str], products: Products, settings: dict[str, Any]
    ) -> None:
        self.path, self.products = Path(path), products
        sharded = products.space.is_sharded or None  # An unsharded file has no such entry.
        self.settings = {"sharded": sharded, **settings}
        self.settings |= {"size": products.size, "seed": products.seed}
        if sharded:  # The default follows from the number of ranks.
            self.settings.pop("basis_size", None)
        # The product below waits for all ranks, so none writes before all have read.
        found = products.space.read(path)
        self.fingerprint = products.uncounted(products.operator, products.signs(range(1))[0])
        self.state = None
        if found is not None:
            self._check(found)
            self.state, products.count = found["state"], found["matvecs"]
        self.saved_at = products.count

    def _check(self, found: Any) -> None:
        products = self.products
        if not isinstance(found, dict) or found.get("kind") != _KIND:
            raise CamberError(f"{self.path} is not a checkpoint of eigh. Choose another path.")
        for name, value in self.settings.items():
            if found["settings"].get(name) != value:
                raise CamberError(
                    f"The checkpoint {self.path} is from another problem: its {name} is "
                    f"{found['settings'].get(name)!r}, not {value!r}. {_WAY_OUT}"
                )
        gap = products.space.norm(products.array(found["fingerprint"]) - self.fingerprint)
        if gap > min(100 * products.rounding, 0.02) * products.space.norm(self.fingerprint):
            raise CamberError(
                f"The checkpoint {self.path} is from another problem: the matrix has changed "
                f"(other parameters, data or loss). {_WAY_OUT}"
            )

    def save(self, state: dict[str, Any]) -> None:
        self.saved_at = self.products.count
        header = {"kind": _KIND, "settings": self.settings, "matvecs": self.saved_at}
        self.products.space.write(
            self.path, {**header, "fingerprint": self.fingerprint, "state": state}
        )
