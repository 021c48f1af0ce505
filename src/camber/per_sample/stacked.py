"""Per-sample gradients for C cotangents at once: a Jacobian's rows, in their smallest form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from camber.per_sample.factored import Bias, Dense, Factored
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.inputs import ALL, Inputs
from camber.per_sample.linear import Linear
from camber.per_sample.lookup import Lookup
from camber.per_sample.views import StridedView
from camber.per_sample.workspace import Workspace


class Form(NamedTuple):
    """How a part of a parameter is held. Its role is `"map"`, `"table"`, `"bias"` or `None`."""

    role: str | None
    view: StridedView

    @classmethod
    def of(cls, use: Factored, columns: int) -> tuple["Form", int]:
        """The smaller form, and its entries for each sample."""
        whole = columns * use.view.entries
        if isinstance(use, Linear | Lookup):
            inputs = use.inputs.entries_each if isinstance(use, Linear) else use.inputs.shape[1]
            if (factored := columns * use.cotangents.shape[1:].numel() + inputs) < whole:
                return cls(use.role, use.view), factored
        return cls("bias" if isinstance(use, Bias) else None, use.view), whole


class Factors(NamedTuple):
    """The cotangents differ from column to column, and the inputs do not.

    Attributes:
        cotangents: (N, C, T, G, O). Without inputs, the gradients as (N, C, 1, 1, entries).
        inputs: (N, T, G, I) for a map, or (N, T) indices for a table.
    """

    cotangents: Tensor
    inputs: Tensor | None
    anchor: int | None = None

    def take(self, samples: slice) -> "Factors":
        inputs = None if self.inputs is None else self.inputs[samples]
        return Factors(self.cotangents[samples], inputs, self.anchor)

    @property
    def entries_each(self) -> int:
        return sum(x.shape[1:].numel() for x in self[:2] if isinstance(x, Tensor))


@dataclass(frozen=True, eq=False)
class Stack:
    """The (N, C, *shape) gradients of one parameter: the sum of its `parts`."""

    shape: tuple[int, ...]
    parts: dict[Form, Factors]
    workspace: Workspace

    @property
    def size(self) -> tuple[int, int]:
        """(N, C)."""
        samples, columns = next(iter(self.parts.values())).cotangents.shape[:2]
        return samples, columns

    def take(self, samples: slice) -> "Stack":
        return replace(self, parts={form: own.take(samples) for form, own in self.parts.items()})

    def column(self, number: int) -> SampleGradient:
        uses: list[Factored] = []
        for (role, view), (stacked, inputs, anchor) in self.parts.items():
            cotangents, common = stacked[:, number], (view, self.workspace)
            if inputs is None:
                is_bias, rows = role == "bias", cotangents[:, 0]
                uses.append(Bias(*common, rows, anchor) if is_bias else Dense(*common, rows))
            elif role == "table":
                uses.append(Lookup(*common, cotangents[:, :, 0], inputs))
            else:
                uses.append(Linear(*common, cotangents, Inputs.of(inputs, inputs), None, anchor))
        return SampleGradient(self.shape, uses, self.size[0])

    def rows(self) -> Tensor:
        """The (N, C, entries) gradients themselves, to be read only."""
        (form, own), *others = self.parts.items()
        if others or form.role == "table":
            rows = torch.stack([self.column(c).materialize(ALL) for c in range(self.size[1])], 1)
        elif own.inputs is None:
            rows = form.view.expand(own.cotangents, self.shape, 2)
        else:
            products = torch.einsum("nctgo,ntgi->ncgoi", own.cotangents, own.inputs)
            rows = form.view.expand(products, self.shape, 2)
        return rows.reshape(*self.size, -1)

    def chunks(self) -> list[slice]:
        """Slices of the samples in which to form the `rows`."""
        (samples, columns), held = self.size, list(self.parts.values())
        if len(held) == 1 and held[0].inputs is None and held[0].entries_each == self._entries:
            return [slice(0, samples)]
        return self.workspace.chunks(samples, 2 * columns * math.prod(self.shape), cached=False)

    @property
    def _entries(self) -> int:
        return self.size[1] * math.prod(self.shape)

    def one_row(self) -> tuple[Tensor, Tensor, StridedView] | None:
        """(N, C, O) s, (N, I) a and the (1, O, I) view, if each gradient is s aᵀ there.

        Whatever is done to a then serves all columns. With one column that saves nothing.
        """
        (form, own), *others = self.parts.items()
        if others or form.role != "map" or len(form.view.size) > 3 or self.size[1] == 1:
            return None
        if own.inputs is None or own.cotangents.shape[2:4] != (1, 1):
            return None
        return own.cotangents[:, :, 0, 0], own.inputs[:, 0, 0], form.view

    def add_products(self, vectors: Tensor, into: Tensor) -> None:
        """Adds the products with (k, entries) vectors to an (N, C, k) tensor, both contiguous."""
        if (factors := self.one_row()) is None:
            for chunk in self.chunks():
                into[chunk].flatten(0, 1).addmm_(self.take(chunk).rows().flatten(0, 1), vectors.T)
            return
        cotangents, inputs, view = factors
        matrices = view.within(vectors, 1).reshape(-1, view.size[2])
        for chunk in self.workspace.chunks(self.size[0], len(matrices)):
            by_output = (inputs[chunk] @ matrices.T).unflatten(1, (len(vectors), -1))
            into[chunk].baddbmm_(cotangents[chunk], by_output.mT)

    def _in_own_order(self) -> "Stack":
        """A stack of one part as that of a parameter with the part's shape, which saves a copy."""
        ((form, own),) = self.parts.items()
        whole = Form(form.role, StridedView.whole(form.view.size))
        return Stack(form.view.size, {whole: own}, self.workspace)

    def add_inner(self, other: "Stack", into: Tensor) -> None:
        """Adds the inner products with other gradients to a (B, N, C / B, M, C' / B) tensor.

        With B = 1 each column meets all others, and with B = C only the same column.
        """
        form, batch = next(iter(self.parts)), len(into)
        is_alike = [form] == list(self.parts) == list(other.parts)
        if is_alike and form.role in ("map", "table"):
            left, right = self.parts[form], other.parts[form]
            pairs = left.cotangents.shape[2:].numel() * right.cotangents.shape[2]
            columns = into.shape[2] * into.shape[4] * batch
            width = 1 if form.role == "table" else math.prod(form.view.size[2:])
            if pairs * (1 + width / (columns * left.cotangents.shape[4])) <= form.view.entries:
                return _add_factored_inner(left, right, into, self.workspace)
        one, other = (self._in_own_order(), other._in_own_order()) if is_alike else (self, other)
        for theirs in other.chunks():
            second = other.take(theirs).rows().unflatten(1, (batch, -1))
            for own in one.chunks():
                first = one.take(own).rows().unflatten(1, (batch, -1))
                into[:, own, :, theirs] += torch.einsum("nbcp,mbdp->bncmd", first, second)
        return None


Stacks = dict[str, Stack]


def _add_factored_inner(left: Factors, right: Factors, into: Tensor, workspace: Workspace) -> None:
    """⟨Σₜ sₜaₜᵀ, Σᵤ sᵤaᵤᵀ⟩ = Σₜᵤ (sₜ · sᵤ)(aₜ · aᵤ). A table's inputs are one-hot."""
    batch, samples, columns, others, their_columns = into.shape
    each = batch * columns * their_columns * left.cotangents.shape[2:4].numel()
    side = max(math.isqrt(workspace.chunk_entries() // (each * right.cotangents.shape[2])), 1)
    for own, theirs in product(_slices(samples, side), _slices(others, side)):
        (s, a, _), (t, b, _) = left.take(own), right.take(theirs)
        assert a is not None
        assert b is not None
        if a.ndim == 2:
            inputs = a[None, :, :, None, None] == b
        else:
            inputs = torch.einsum("ntgi,mugi->gntmu", a, b)
        s, t = s.unflatten(1, (batch, -1)), t.unflatten(1, (batch, -1))
        products = torch.einsum("nbctgo,mbdugo->bgnctmdu", s, t)
        if inputs.numel() == len(s) * len(t):
            inputs = inputs.view(len(s), 1, len(t), 1)
            into[:, own, :, theirs].addcmul_(products[:, 0, :, :, 0, :, :, 0], inputs.to(into))
        else:
            into[:, own, :, theirs] += products.mul_(inputs[:, :, None, :, :, None]).sum((1, 4, 7))


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def joined(pieces: Sequence[tuple[int, Stacks]]) -> Stacks:
    """The samples of several pieces, each with its count. What one of them lacks is zero."""
    if len(pieces) == 1:
        return pieces[0][1]
    found: dict[str, dict[Form, list[tuple[int, Factors]]]] = {}
    examples, total = dict[str, Stack](), 0
    for samples, stacks in pieces:
        examples |= stacks
        for name, stack in stacks.items():
            for form, own in stack.parts.items():
                found.setdefault(name, {}).setdefault(form, []).append((total, own))
        total += samples
    return {
        name: replace(examples[name], parts={f: _padded(own, total) for f, own in forms.items()})
        for name, forms in found.items()
    }


def _padded(placed: list[tuple[int, Factors]], samples: int) -> Factors:
    longest = max((own for _, own in placed), key=lambda own: own.cotangents.shape[2])
    cotangents, inputs = longest.cotangents, longest.inputs
    cotangents = cotangents.new_zeros(samples, *cotangents.shape[1:])
    inputs = None if inputs is None else inputs.new_zeros(samples, *inputs.shape[1:])
    for start, own in placed:
        count, _, rows = own.cotangents.shape[:3]
        cotangents[start : start + count, :, :rows] = own.cotangents
        if inputs is not None and own.inputs is not None:
            inputs[start : start + count, :rows] = own.inputs
    return Factors(cotangents, inputs)
