"""The plan of a job: all that is decided before it sees any data."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.fsdp import find_mesh
from camber.autograd.tensors import summing_dtype
from camber.base.errors import CamberError, InvalidArgument
from camber.objective import parameters
from camber.objective.batches import Batch
from camber.objective.objective import Objective
from camber.runtime.shards.weights import Shards


@dataclass(frozen=True, eq=False)
class Plan:
    """What one job needs of its passes over the data.

    Attributes:
        label: What the progress bar shows.
        parameters: The chosen parameters, by name.
        like: An empty tensor of the type and on the device of the results.
        memory: The bytes that may be held.
        seed: The key of all random numbers.
        autocast: The type that the user's code runs under, if any.
        shards: For a sharded model. The `parameters` are then its stand-ins.
        micro_batch: The most samples to run at once.
        precision: That of float32 in camber's own products. See `base.float32`.
        order: How often the graphs are differentiated. With 0, none is built.
        per_sample: Whether the job tells samples apart, so that micro-batches must be traced.
        reads_graph: Whether it reads the graph's nodes, which must then be PyTorch's own.
        whole_batches: Whether batches may never be split.
        ordered: Whether all passes must see the samples in one order.
        record: Gives a context that each forward pass runs in. Its value is kept as `notes`.
    """

    label: str
    parameters: dict[str, Tensor]
    like: Tensor
    memory: int
    seed: int
    autocast: torch.dtype | None
    shards: Shards | None
    micro_batch: int | None
    precision: str
    order: int = 1
    per_sample: bool = False
    reads_graph: bool = True
    whole_batches: bool = False
    ordered: bool = False
    record: Callable[[nn.Module, Batch], AbstractContextManager[Any]] | None = None

    @classmethod
    def of(
        cls, objective: Objective, label: str, *, takes_shards: bool = False, **options: Any
    ) -> "Plan":
        """The plan for a job on this objective, in the precision that is in force now."""
        if not isinstance(objective, Objective):
            raise InvalidArgument(
                f"{label} takes a camber.Objective(model, loss, data), "
                f"not a {type(objective).__name__}."
            )
        model, shards = objective.model, None
        if not takes_shards:
            parameters.require_whole(model, label)
        elif (mesh := find_mesh(model)) is not None:
            if objective.group is None:
                raise CamberError(
                    "The model was sharded after the objective was built. Build anew."
                )
            memory = objective.budget(torch.device(mesh.device_type))
            shards = Shards(model, mesh, objective.group, objective.layout, memory)
        everything = shards.parameters if shards else dict[str, Tensor](model.named_parameters())
        chosen = parameters.look_up(everything, objective.layout)
        device = next(iter(everything.values())).device
        like = torch.empty(
            0, dtype=summing_dtype({p.dtype for p in chosen.values()}), device=device
        )
        memory = objective.budget(device)
        autocast, precision = autocast_dtype(device), str(objective.precision)
        if precision == "high" and torch.bfloat16 in (
            autocast,
            *(p.dtype for p in everything.values()),
        ):
            precision = "medium"
        settings = objective.seed, autocast, shards, objective.micro_batch, precision
        return cls(label, chosen, like, memory, *settings, **options)

    @property
    def leaves(self) -> list[Tensor]:
        return list(self.parameters.values())


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
