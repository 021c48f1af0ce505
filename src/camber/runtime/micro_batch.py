"""A micro-batch: some samples of one batch, with the graph of their loss."""

from dataclasses import dataclass, field
from typing import Any

import torch

from camber.autograd.graph import Graph, Node
from camber.autograd.hooks import LinearityMonitor
from camber.base.errors import CamberError
from camber.objective.batches import Batch
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.head import LinearHead
from camber.runtime.isolation.state import Changes
from camber.tracing.labels import Label


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """What the loop over the data hands to a job.

    Attributes:
        graph: The nodes behind `loss.output`.
        graph_bytes: About what that graph holds.
        seed: That of its forward pass.
        outputs: What `forward` gave the loss.
        batch: The samples themselves.
        batch_index: Which batch they come from.
        offset: The position of the first sample in this rank's data.
        labels: Which samples each node's output holds, if a trace has proved that they stay apart.
        coupling: Why the samples affect each other, if they do and the job tells them apart.
        may_have_hooks: Whether the graph may have hooks, which it does not show.
        is_random: Whether the model drew random numbers.
        changes: What the forward pass did to the model's state. That has been undone.
        cuts: Where its blocks start, if second derivatives are to be taken block by block.
        head: Stands in for `loss` in products, if the output is a large linear map's.
        notes: What `Plan.record` gave.
    """

    loss: BatchLoss
    graph: Graph
    graph_bytes: int
    seed: int
    outputs: Any = None
    batch: Batch = None
    batch_index: int = 0
    offset: int = 0
    labels: dict[Node, Label] | None = None
    coupling: str | None = None
    may_have_hooks: bool = True
    is_random: bool = False
    changes: Changes = field(default_factory=Changes)
    linearity: LinearityMonitor = field(default_factory=LinearityMonitor)
    cuts: tuple[int, ...] = ()
    head: LinearHead | None = None
    notes: Any = None

    @property
    def samples(self) -> int:
        return self.loss.samples

    def generator(self) -> torch.Generator:
        """For Monte-Carlo samples: the same each time, and unrelated to the dropout masks."""
        return torch.Generator().manual_seed(self.seed ^ 0x5BD1E995)

    def require_separate_samples(self, coupled: str) -> None:
        """Refuses samples that cannot be told apart, as the objective's `coupled` says."""
        self.loss.owners()
        if self.coupling and coupled == "refuse":
            raise CamberError(
                f"Per-sample results are not defined, as the samples of batch {self.batch_index} "
                f'affect each other: {self.coupling}. Pass coupled="approximate" to split the '
                "gradient by row."
            )
