"""Embeddings, and tables that are indexed by hand."""

import torch
from torch import Tensor

from camber.autograd.graph import Node, saved
from camber.capture.rules.base import RULES, Sorter, Use
from camber.per_sample.lookup import Lookup
from camber.per_sample.views import StridedView


class TableRows(Use):
    """Looks up `indices`. Autograd gives the `padding` row no gradient."""

    label, keeps_factors = "embedding", True

    def __init__(self, table: Tensor, indices: Tensor, padding: int = -1) -> None:
        self._view = StridedView.of(table if table.ndim > 1 else table[:, None])
        self._indices, self._padding = indices.long() % len(table), padding
        self.row_axes = tuple(range(indices.ndim))

    def factor(self, cotangent: Tensor, sort: Sorter) -> Lookup:
        indices = sort(self._indices.to(cotangent.device), self._indices.ndim)
        cotangents, valid = cotangent.reshape(*indices.shape, -1), sort.valid
        if self._padding >= 0:
            is_used = indices != self._padding
            cotangents = cotangents * is_used[..., None]
            valid = is_used if valid is None else is_used & valid
        return Lookup(self._view, sort.workspace, cotangents, indices, valid)


def _embedding(node: Node, table: Tensor) -> Use | None:
    if saved(node, "scale_grad_by_freq"):
        return None
    return TableRows(table, saved(node, "indices"), saved(node, "padding_idx"))


def _index(node: Node, table: Tensor) -> Use | None:
    first, *others = saved(node, "indices")
    is_lookup = first is not None and first.dtype not in (torch.bool, torch.uint8)
    return TableRows(table, first) if is_lookup and all(x is None for x in others) else None


def _index_select(node: Node, table: Tensor) -> Use | None:
    along_rows = table.ndim > 0 and saved(node, "dim") % table.ndim == 0
    return TableRows(table, saved(node, "index").flatten()) if along_rows else None


RULES.update(
    {("Embedding", 0): _embedding, ("Index", 0): _index, ("IndexSelect", 0): _index_select}
)
