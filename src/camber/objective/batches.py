"""One batch: any nesting of tuples, lists, mappings and records around tensors."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from enum import Enum
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Batch = Any


def map_leaves(
    function: Callable[[Any], Any], tree: Batch, is_leaf: Callable[[Any], bool] | None = None
) -> Batch:
    """The same nesting around `function(leaf)`. A list of strings is one leaf."""

    def mapped(item: Any) -> Any:
        is_whole = is_leaf is not None and is_leaf(item)
        return function(item) if is_whole else map_leaves(function, item, is_leaf)

    if isinstance(tree, Tensor | PackedSequence) or _is_text(tree):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = list(map(mapped, tree))
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapping: Any = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapping[key] = mapped(value)
        return mapping
    if isinstance(tree, SimpleNamespace):
        return SimpleNamespace(**{name: mapped(value) for name, value in vars(tree).items()})
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, mapped(getattr(tree, field.name)))
        return record
    return function(tree)


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, list | tuple) and bool(leaf) and all(isinstance(s, str) for s in leaf)


def is_graph(value: Any) -> bool:
    """Whether it is a `Data` or a `Batch` of PyTorch Geometric."""
    return any(kind.__module__ == "torch_geometric.data.data" for kind in type(value).__mro__)


def leaves(tree: Batch, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    if type(tree) in (tuple, list) and all(type(item) is Tensor for item in tree):
        return list(tree)  # This is the usual batch, and each call asks many times.
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, tree, is_leaf)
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


def is_ragged(item: Any, samples: int) -> bool:
    """Whether it is a list with a tensor for each sample, such as sequences without padding."""
    is_list = type(item) in (list, tuple) and len(item) == samples > 1
    return (
        is_list
        and all(isinstance(x, Tensor) for x in item)
        and any(length(x) != samples for x in item)
    )


def columns(batch: Batch, samples: int) -> list[Any]:
    """The leaves of a batch of so many samples. A ragged list counts as one leaf."""
    return leaves(batch, lambda item: is_ragged(item, samples))


def _lengths_for(batch: Batch, samples: int) -> list[int]:
    sizes = (len(x) if is_ragged(x, samples) else length(x) for x in columns(batch, samples))
    return [size for size in sizes if size is not None]


def is_regular(batch: Batch, samples: int) -> bool:
    """Whether each array has equally many rows for each sample, or one row that all share."""
    return all(size == 1 or size % samples == 0 for size in _lengths_for(batch, samples))


def count_samples(batch: Batch) -> int | None:
    """The likeliest N, or `None` for a batch without arrays.

    It is the commonest length of axis 0 other than 1, which may be broadcast. The forward pass
    shows whether that was right: see `count_with_outputs`.
    """
    sizes = lengths(batch)
    if len(set(sizes)) <= 1:
        return sizes[0] if sizes else None
    for size in sizes if len(sizes) > 2 else ():
        if size < len(sizes) and any(is_ragged(x, size) for x in columns(batch, size)):
            return size
    votes = Counter(size for size in sizes if size != 1)
    most = [size for size, count in votes.items() if count == max(votes.values())]
    return most[0] if most[0] == 0 or is_regular(batch, most[0]) else most[-1]


def count_with_outputs(batch: Batch, outputs: Any, *, is_confirmed: bool) -> int:
    """N, given the outputs of the batch.

    Args:
        is_confirmed: Whether the outputs are known to depend on the arrays that have
            `count_samples` rows. Otherwise the first array may be the model's only input.
    """
    guess, sizes, rows = count_samples(batch), lengths(batch), lengths(outputs)
    if guess is None or not rows:
        return guess or count_samples(outputs) or 1
    if is_confirmed and rows[0] % guess == 0 and is_regular(batch, guess):
        return guess
    if sizes[0] and all(size % sizes[0] == 0 for size in (*sizes, rows[0])):
        return sizes[0]
    return next((size for size in rows if size and size in sizes), guess)


def take(tree: Batch, samples: int, index: slice | list[int]) -> Batch:
    """Some of the samples. Leaves whose axis 0 is no multiple of `samples` are passed whole."""
    chosen = range(samples)[index] if isinstance(index, slice) else index

    def part(leaf: Any) -> Any:
        if is_ragged(leaf, samples):
            return type(leaf)(leaf[sample] for sample in chosen)
        size = length(leaf)
        if not size or size % samples:
            return leaf
        fold = size // samples
        is_sparse = isinstance(leaf, Tensor) and leaf.layout != torch.strided
        if isinstance(chosen, range) and not is_sparse:
            return leaf[chosen.start * fold : chosen.stop * fold]
        rows = [sample * fold + row for sample in chosen for row in range(fold)]
        if is_sparse:
            picked = leaf.to_sparse_coo().index_select(0, torch.tensor(rows, device=leaf.device))
            return picked.coalesce().to_sparse(layout=leaf.layout)
        return [leaf[row] for row in rows] if _is_text(leaf) else leaf[rows]

    return map_leaves(part, tree, lambda item: is_ragged(item, samples))


def join(trees: Sequence[Batch]) -> Batch | None:
    """Batches as one, or `None` if their nesting differs, or their shapes beyond axis 0."""
    joined, each = [], list(map(leaves, trees))
    if len(set(map(len, each))) > 1:
        return None
    for column in zip(*each, strict=True):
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


def map_tensors(function: Callable[[Tensor], Tensor], tree: Batch) -> Batch:
    return map_leaves(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


def detached(tree: Batch) -> Batch:
    return map_tensors(Tensor.detach, tree)


def private_copy(batch: Batch) -> Batch:
    """A copy that the model may write to, or ask gradients of, without changing the data."""
    return map_leaves(_copy_leaf, batch)


def _copy_leaf(leaf: Any) -> Any:
    is_code = isinstance(leaf, nn.Module | type | FunctionType | MethodType | ModuleType | Enum)
    if isinstance(leaf, Tensor) or is_code or not hasattr(leaf, "__dict__"):
        return _copy_array(leaf)
    # An object of the user's own class, such as a batch of graphs, may get new attributes.
    record = copy.copy(leaf)
    if not hasattr(leaf, "__copy__"):
        vars(record).update(map_leaves(_copy_array, vars(leaf)))
    return record


def _copy_array(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor.copy() if isinstance(tensor, np.ndarray) else tensor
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
