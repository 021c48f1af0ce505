"""Vectors whose parts are sharded as the parameters are."""

import math
import shutil
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from camber.autograd.fsdp import is_dtensor
from camber.base import storage
from camber.base.errors import CamberError, InvalidArgument
from camber.linalg.layout import Layout
from camber.linalg.space import Space
from camber.runtime import ranks


@dataclass(frozen=True)
class Sharding:
    """How one tensor is cut along the mesh's last axis. Its other axis, if any, holds replicas.

    Attributes:
        shape: That of the whole tensor.
        is_replicated: Whether it belongs to a parameter that `fully_shard` has left whole. Its
            parts of vectors are sharded all the same, so that each entry counts once.
    """

    mesh: Any
    shape: tuple[int, ...]
    dim: int = 0
    is_replicated: bool = False

    @classmethod
    def of(cls, parameter: Any, mesh: Any) -> "Sharding":
        if is_dtensor(parameter):
            return cls(mesh, tuple(parameter.shape), parameter.placements[-1].dim % parameter.ndim)
        return cls(mesh, (parameter.numel(),), is_replicated=True)

    @property
    def _placements(self) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard  # Late, as it takes a second.

        return [*[Replicate()] * (self.mesh.ndim - 1), Shard(self.dim)]

    def own(self, whole: Any) -> Any:
        """This rank's shard of a tensor or an array, as `torch.chunk` cuts it."""
        step = -(-self.shape[self.dim] // self.mesh.size(-1))
        start = step * self.mesh.get_coordinate()[-1]
        return whole.reshape(self.shape)[(slice(None),) * self.dim + (slice(start, start + step),)]

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(self.own(torch.empty(self.shape, device="meta")).shape)

    def wrap(self, local: Tensor) -> Any:
        """The DTensor with this shard."""
        from torch.distributed.tensor import DTensor

        form: Any = {"shape": self.shape, "stride": torch.empty(self.shape, device="meta").stride()}
        return DTensor.from_local(local, self.mesh, self._placements, **form)

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor. All ranks must call it."""
        return self.wrap(local.contiguous()).full_tensor()

    def scatter(self, whole: Tensor) -> Tensor:
        """This rank's shard of the sum of the tensors of all ranks, which must all call it."""
        from torch.distributed.tensor import DTensor, Partial

        terms = DTensor.from_local(
            whole.reshape(self.shape).contiguous(), self.mesh, [Partial()] * self.mesh.ndim
        )
        return terms.redistribute(placements=self._placements).to_local()

    def local(self, tensor: Any) -> Tensor:
        """The shard of a DTensor, or of a whole tensor."""
        if not is_dtensor(tensor):
            return self.own(tensor)
        if self.is_replicated:
            return self.own(tensor.full_tensor())
        return tensor.redistribute(self.mesh, self._placements).to_local()

    def stacked(self, count: int) -> "Sharding":
        return Sharding(self.mesh, (count, *self.shape), self.dim + 1)


class ShardedLayout(Layout):
    """This rank's shards, in the order of its flat vectors. Dicts by name hold DTensors.

    Attributes:
        whole: The layout of the parameters themselves.
    """

    def __init__(self, whole: Layout, shardings: Mapping[str, Sharding], group: Any) -> None:
        self.whole, self.group = whole, group
        self.shardings = {name: shardings[name] for name in whole.shapes}
        super().__init__({n: s.local_shape for n, s in self.shardings.items()}, whole.resolve)

    @cached_property
    def space(self) -> Space:
        return _ShardedSpace(self)

    def __getstate__(self) -> dict[str, Any]:
        raise CamberError("A sharded result cannot be pickled. Use torch.distributed.checkpoint.")

    def select(self, selector: Any) -> "ShardedLayout":
        return ShardedLayout(self.whole.select(selector), self.shardings, self.group)

    def flatten(self, tensors: Mapping[str, Any]) -> Tensor:
        self.whole.require_shapes(tensors)
        return torch.cat([s.local(tensors[n]).flatten() for n, s in self.shardings.items()])

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """This rank's shards, as views of its (…, length) entries."""
        return {n: vector[..., self.slices[n]].unflatten(-1, s) for n, s in self.shapes.items()}

    def unflatten(self, vector: Tensor) -> dict[str, Any]:
        return self.as_parameters(self.split(vector))

    def as_parameters(self, shards: Mapping[str, Tensor]) -> dict[str, Any]:
        """Each is sharded as its parameter is, or else whole. All ranks must call it."""
        return {
            name: own.gather(shards[name]).view(self.whole.shapes[name])
            if own.is_replicated
            else own.wrap(shards[name])
            for name, own in self.shardings.items()
        }


class _ShardedSpace(Space):
    """Users get a flat vector as a DTensor. Its shards are padded with zeros to one length."""

    is_sharded = True

    def __init__(self, layout: ShardedLayout) -> None:
        self._layout, self._mesh = layout, next(iter(layout.shardings.values())).mesh
        self.size, self.length, count = layout.whole.size, layout.size, self._mesh.size(-1)
        self.longest = sum(
            math.prod(s.shape) // max(s.shape[s.dim], 1) * -(-s.shape[s.dim] // count)
            for s in layout.shardings.values()
        )

    def total(self, part: Tensor) -> Tensor:
        if part.requires_grad:
            raise CamberError(
                "The results of algorithms on a sharded model are not differentiable."
            )
        total = part.clone(memory_format=torch.contiguous_format)
        with ranks.communicating():
            dist.all_reduce(total, group=self._mesh.get_group(self._mesh.ndim - 1))
        return total

    def own(self, read: Callable[[int], np.ndarray]) -> np.ndarray:
        shardings = self._layout.shardings.values()
        return np.concatenate([s.own(read(math.prod(s.shape))).flatten() for s in shardings])

    def _flat(self, rest: tuple[int, ...]) -> Sharding:
        return Sharding(self._mesh, (self.longest * self._mesh.size(-1), *rest))

    def publish(self, entries: Tensor) -> Any:
        padding = entries.new_zeros(self.longest - self.length, *entries.shape[1:])
        return self._flat(entries.shape[1:]).wrap(torch.cat([entries, padding]))

    def accept(self, given: Any) -> Any:
        if not is_dtensor(given):
            return given
        flat = self._flat(given.shape[1:])
        if tuple(given.shape) != flat.shape:
            raise InvalidArgument(
                "A flat DTensor must come from this operator's results. Pass a dict by name."
            )
        return flat.local(given)[: self.length]

    def _as_dtensors(self, vectors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Views of (k, length) arrays, in a form that does not depend on the number of ranks."""
        return {
            f"{key}/{name}": self._layout.shardings[name].stacked(len(part)).wrap(part)
            for key, rows in vectors.items()
            for name, part in self._layout.split(torch.atleast_2d(rows)).items()
            if len(part)
        }

    def write(self, path: str | PathLike[str], content: dict[str, Any]) -> None:
        """The file names a folder with the vectors. It changes only once that is complete."""
        from torch.distributed import checkpoint

        path, group = Path(path), self._layout.group
        folder = f"{path.name}.shards-{ranks.gather(group, uuid.uuid4().hex[:8])[0]}"
        flat = {"fingerprint": content["fingerprint"], **content["state"]}
        vectors = {key: x for key, x in flat.items() if isinstance(x, Tensor)}
        header = {
            **{key: x for key, x in content.items() if key != "fingerprint"},
            "state": {key: x for key, x in flat.items() if key not in vectors},
            "vectors": {key: list(x.shape[:-1]) for key, x in vectors.items()},
            "folder": folder,
            "float64": content["fingerprint"].dtype == torch.float64,
        }

        def lead() -> None:
            storage.write(path, header)
            for other in path.parent.iterdir():
                if other.name.startswith(f"{path.name}.shards-") and other.name != folder:
                    shutil.rmtree(other)

        ranks.together(group, lambda: (path.parent / folder).mkdir(exist_ok=True))
        place = path.parent / folder
        checkpoint.save(self._as_dtensors(vectors), checkpoint_id=place, process_group=group)
        ranks.together(group, lead if ranks.rank(group) == 0 else lambda: None)

    def read(self, path: str | PathLike[str]) -> Any:
        from torch.distributed import checkpoint

        group, whole = self._layout.group, super().read
        found: Any = ranks.together(group, lambda: None if ranks.rank(group) else whole(path))[0]
        is_ours = isinstance(found, dict) and "folder" in found
        if not is_ours or found["settings"]["size"] != self.size:
            return found  # The caller says what is wrong with it.
        dtype, device = torch.float64 if found["float64"] else torch.float32, self._mesh.device_type
        vectors = {
            key: torch.empty(*lead, self.length, dtype=dtype, device=device)
            for key, lead in found["vectors"].items()
        }
        place = Path(path).parent / found["folder"]
        checkpoint.load(self._as_dtensors(vectors), checkpoint_id=place, process_group=group)
        fingerprint = vectors.pop("fingerprint")
        return {**found, "fingerprint": fingerprint, "state": found["state"] | vectors}
