"""Embeddings, and tables that are indexed by hand."""

import torch
from torch import Tensor

from camber.graph.forms import Lookup
from camber.graph.place import Place
from camber.graph.rules.base import Grouping, Use, rule
from camber.graph.views import signed
from camber.objective.nodes import Node


class TableRows(Use):
    label = "embedding"

    def __init__(self, table: Tensor, indices: Tensor, skipped: int = -1) -> None:
        self.place = Place.of(table if table.ndim > 1 else table[:, None])
        self.indices, self.skipped = indices.long() % len(table), skipped
        self.row_axes = tuple(range(indices.ndim))

    def form(self, cotangent: Tensor, group: Grouping) -> Lookup:
        indices = group(self.indices.to(cotangent.device), self.indices.ndim)
        left = cotangent.reshape(*indices.shape, -1)
        used = indices != self.skipped
        if self.skipped >= 0:  # autograd gives the padding row no gradient
            left = left * used[..., None]
        return Lookup(self.place, left, indices, used, group.valid)


@rule(("Embedding", 0))
def _embedding(node: Node, table: Tensor) -> Use | None:
    if node._saved_scale_grad_by_freq:
        return None
    return TableRows(table, node._saved_indices, signed(node._saved_padding_idx))


@rule(("Index", 0))
def _index(node: Node, table: Tensor) -> Use | None:
    first, *others = node._saved_indices
    if (
        first is None
        or first.dtype in (torch.bool, torch.uint8)
        or any(i is not None for i in others)
    ):
        return None
    return TableRows(table, first)


@rule(("IndexSelect", 0))
def _index_select(node: Node, table: Tensor) -> Use | None:
    along_rows = table.ndim > 0 and signed(node._saved_dim) % table.ndim == 0
    return TableRows(table, node._saved_index.flatten()) if along_rows else None
