"""One batch: any nesting of tuples, lists, mappings and dataclasses around tensors."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Batch = Any


def map_leaves(function: Callable[[Any], Any], tree: Batch) -> Batch:
    """The same nesting around `function(leaf)`. A list of strings is one leaf."""
    if isinstance(tree, Tensor | PackedSequence) or _is_text(tree):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapping: Any = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapping[key] = map_leaves(function, value)
        return mapping
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_leaves(function, getattr(tree, field.name)))
        return record
    return function(tree)


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, list | tuple) and bool(leaf) and all(isinstance(s, str) for s in leaf)


def leaves(tree: Batch) -> list[Any]:
    if type(tree) in (tuple, list) and all(type(item) is Tensor for item in tree):
        return list(tree)  # the usual batch, many times in each call
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, tree)
    return found


def tensors(tree: Batch) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def length(leaf: Any) -> int | None:
    """The size of axis 0, if the leaf has one."""
    if isinstance(leaf, Tensor | np.ndarray):
        return leaf.shape[0] if leaf.ndim else None
    return len(leaf) if _is_text(leaf) else None


def lengths(batch: Batch) -> list[int]:
    return [size for size in map(length, leaves(batch)) if size is not None]


def is_regular(sizes: list[int]) -> bool:
    """Whether all arrays hold the first one's samples, some perhaps folded, as flat labels are."""
    return not sizes or sizes[0] == 0 or all(size % sizes[0] == 0 for size in sizes)


def count_samples(batch: Batch, outputs: Any = None) -> int | None:
    """The length of axis 0, or `None` for a batch without arrays.

    In an irregular batch (graphs, ragged bags) it is the length that the `outputs` share with an
    array, or else the commonest one. Experiments check that before a batch is cut.
    """
    sizes = lengths(batch)
    if is_regular(sizes):
        return sizes[0] if sizes else None
    shared = [size for size in lengths(outputs) if size in sizes]
    return shared[0] if shared else Counter(reversed(sizes)).most_common(1)[0][0]


def take(tree: Batch, samples: int, index: slice | list[int]) -> Batch:
    """Some of the samples. Leaves whose axis 0 is no multiple of `samples` are passed whole."""

    def part(leaf: Any) -> Any:
        size = length(leaf)
        if not size or size % samples:
            return leaf
        fold = size // samples
        is_sparse = isinstance(leaf, Tensor) and leaf.layout != torch.strided
        chosen = range(samples)[index] if isinstance(index, slice) else index
        if isinstance(chosen, range) and not is_sparse:
            return leaf[chosen.start * fold : chosen.stop * fold]
        rows = [sample * fold + row for sample in chosen for row in range(fold)]
        if is_sparse:
            picked = leaf.to_sparse_coo().index_select(0, torch.tensor(rows, device=leaf.device))
            return picked.coalesce().to_sparse(layout=leaf.layout)
        return [leaf[row] for row in rows] if _is_text(leaf) else leaf[rows]

    return map_leaves(part, tree)


def join(trees: Sequence[Batch]) -> Batch | None:
    """Batches as one, or `None` if their shapes differ beyond axis 0."""
    joined = []
    for column in zip(*map(leaves, trees), strict=True):
        if length(column[0]) is None:
            joined.append(column[0])
        elif _is_text(column[0]):
            joined.append([text for leaf in column for text in leaf])
        elif len({leaf.shape[1:] for leaf in column}) > 1:
            return None
        else:
            joined.append((torch.cat if isinstance(column[0], Tensor) else np.concatenate)(column))
    values = iter(joined)
    return map_leaves(lambda _: next(values), trees[0])


def on_device(batch: Batch, device: torch.device) -> Batch:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return (leaf.clone() if leaf.is_inference() else leaf).to(device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, batch)


def detached(tree: Batch) -> Batch:
    return map_leaves(lambda x: x.detach() if isinstance(x, Tensor) else x, tree)


def private_copy(batch: Batch) -> Batch:
    """Tensors that the model may write to, or ask gradients of, without changing the data."""
    return map_leaves(lambda x: _copy(x) if isinstance(x, Tensor) else x, batch)


def _copy(tensor: Tensor) -> Tensor:
    if tensor.grad_fn is None:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor.clone()


def size_in_bytes(batch: Batch) -> int:
    sized = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor | np.ndarray))
    return sum(
        leaf.nbytes if isinstance(leaf, np.ndarray) else leaf.numel() * leaf.element_size()
        for leaf in sized
    )


def shapes(batch: Batch) -> tuple[Any, ...]:
    return tuple((tensor.shape, tensor.dtype) for tensor in tensors(batch))
