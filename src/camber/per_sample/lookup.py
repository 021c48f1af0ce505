"""The per-sample gradients of a table whose rows are looked up."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from camber.per_sample.factored import Factored
from camber.per_sample.inputs import ALL
from camber.per_sample.linear import rotated
from camber.per_sample.views import StridedView
from camber.per_sample.workspace import Workspace


class Lookup(Factored):
    """gₙ adds the cotangent sₙₜ to the row with index iₙₜ. Its view is (rows, O).

    Args:
        cotangents: (N, T, O), zero for the lookups that are not `valid`.
        indices: (N, T).
        valid: (N, T) which lookups reach the table. Those of a padding row do not.
    """

    role = "table"
    inputs: Tensor

    def __init__(
        self,
        view: StridedView,
        workspace: Workspace,
        cotangents: Tensor,
        indices: Tensor,
        valid: Tensor | None = None,
    ) -> None:
        super().__init__(view, workspace)
        self.cotangents, self.inputs, self.valid = cotangents[:, :, None], indices, valid
        self._values = cotangents

    def _keys(self, samples: slice) -> Tensor:
        """The row of each lookup in a stack of tables, one for each sample."""
        indices = self.inputs[samples]
        starts = torch.arange(len(indices), device=indices.device) * self.view.size[0]
        return (indices + starts[:, None]).flatten()

    def _table(self, rows: Tensor, values: Tensor, copies: int = 1) -> Tensor:
        table = values.new_zeros(copies * self.view.size[0], values.shape[-1])
        return table.index_add_(0, rows, values)

    @cached_property
    def _coalesced(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sample, the row and the gradient for each row that a sample looks up."""
        keys, slots = self._keys(ALL).unique(return_inverse=True)
        values = self._values.new_zeros(len(keys), self._values.shape[-1])
        values.index_add_(0, slots, self._values.flatten(0, 1))
        return keys // self.view.size[0], keys % self.view.size[0], values

    def merged(self) -> tuple[Tensor, Tensor]:
        """(N, T) rows and their (N, T, O) gradients. A repeated row has zeros but in one place."""
        rows, order = self.inputs.long().sort(1)
        first = torch.searchsorted(rows, rows)
        places = torch.empty_like(first).scatter_(1, order, first)[..., None]
        values = self._values.new_zeros(self._values.shape)
        return rows, values.scatter_add_(1, places.expand_as(values), self._values)

    def materialize(self, samples: slice) -> Tensor:
        values = self._values[samples]
        tables = self._table(self._keys(samples), values.flatten(0, 1), len(values))
        return tables.view(len(values), -1)

    def sum(self, weights: Tensor | None = None) -> Tensor:
        values = self._values if weights is None else self._values * weights.view(-1, 1, 1)
        return self._table(self.inputs.flatten(), values.flatten(0, 1))

    def squares(self) -> Tensor:
        _, rows, values = self._coalesced
        return self._table(rows, values.square())

    def norms(self) -> Tensor:
        samples, _, values = self._coalesced
        return values.new_zeros(len(self._values)).index_add_(0, samples, values.square().sum(1))

    def project(
        self, outputs: Tensor | None, inputs: Tensor | None, offset: Tensor | None = None
    ) -> "Lookup | None":
        """The result's view is (rows, O'), as a table's is."""
        if inputs is not None or offset is not None:
            return None
        values = rotated(self.cotangents, outputs)[:, :, 0]
        view = StridedView.whole((self.view.size[0], values.shape[2]))
        return Lookup(view, self.workspace, values, self.inputs)

    def joined(self, others: Sequence[Factored]) -> "Lookup":
        uses = [self, *others]
        values = torch.cat([use.cotangents[:, :, 0] for use in uses], 1)
        return Lookup(self.view, self.workspace, values, torch.cat([use.inputs for use in uses], 1))
