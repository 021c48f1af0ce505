"""The few forms that a use's per-sample gradients come in. None holds N × P numbers."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from camber.graph.chunking import chunks
from camber.graph.place import Place
from camber.graph.row_sums import outer_products, squared_norms, summed_squares
from camber.objective import onednn

EVERY = slice(None)

_WORTH_TRANSPOSING = 512  # multiplications for each entry that is moved


class Form:
    """Gradients that are made on demand for some samples. Subclasses know cheaper reductions.

    Args:
        compute: A slice of the samples -> their (n, *place.size) gradients.
        scratch: The entries that `compute` takes for each sample, beside its result.
    """

    scratch = 0

    def __init__(self, place: Place, compute: Callable[[slice], Tensor], scratch: int = 0) -> None:
        self.place, self._compute, self.scratch = place, compute, scratch

    def explicit(self, samples: slice) -> Tensor:
        """(n, …) with the place's entries, in any layout. The caller may overwrite it."""
        return self._compute(samples)

    @property
    def working_entries(self) -> int:
        """What `explicit` holds for each sample."""
        return self.place.entries + self.scratch

    def total(self, weights: Tensor | None = None) -> Tensor | None:
        """Σₙ wₙ gₙ, or `None` if there is no better way than through `explicit`."""
        return None

    def squares(self) -> Tensor | None:
        """Σₙ gₙ², or `None` likewise."""
        return None

    def norms(self) -> Tensor | None:
        """(N,) ‖gₙ‖², or `None` likewise."""
        return None


class Explicit(Form):
    """Gradients that are small enough to be held, as those of a bias are."""

    def __init__(self, place: Place, gradients: Tensor) -> None:
        self.place = place
        self.gradients = gradients if gradients.ndim == 2 else gradients.reshape(len(gradients), -1)

    def explicit(self, samples: slice) -> Tensor:
        return self.gradients[samples].clone()

    def total(self, weights: Tensor | None = None) -> Tensor:
        return self.gradients.sum(0) if weights is None else weights @ self.gradients

    def squares(self) -> Tensor:
        return summed_squares(self.gradients)

    def norms(self) -> Tensor:
        return squared_norms(self.gradients)


class Shift(Explicit):
    """A bias: the sum over positions of the (N, T, O) cotangents.

    Attributes:
        anchor: That of the linear map that it is added to, if any.
    """

    def __init__(self, place: Place, left: Tensor, anchor: Any) -> None:
        self.place, self.left, self.anchor, self.positions = place, left, anchor, left.shape[1]

    @cached_property
    def gradients(self) -> Tensor:  # type: ignore[override]
        return self.left[:, 0] if self.positions == 1 else self.left.sum(1)


class Inputs:
    """The (N, T, G, I) inputs of a linear map, made for some samples at a time.

    Args:
        make: A slice of the samples -> their inputs.
        copies: Whether `make` takes new memory, as the patches of a convolution do.
    """

    def __init__(
        self, make: Callable[[slice], Tensor], shape: tuple[int, ...], copies: bool
    ) -> None:
        self.make, self.shape, self.copies = make, shape, copies

    @classmethod
    def held(cls, tensor: Tensor) -> "Inputs":
        return cls(tensor.__getitem__, tuple(tensor.shape), copies=False)

    def __getitem__(self, samples: slice) -> Tensor:
        return self.make(samples)

    def times(self, left: Tensor, samples: slice) -> Tensor:
        """The (n, G, O, I) products of (n, G, O, T) with these samples' inputs."""
        if self._suits_onednn(left) and self._has_few_shapes:
            products = onednn.products_by_sample(self.by_entry(samples), left[:, 0].mT)
            return products.permute(1, 2, 0)[:, None]
        right = self[samples].transpose(1, 2)
        return left * right if self.shape[1] == 1 else left @ right

    def _suits_onednn(self, left: Tensor) -> bool:
        samples, groups, outputs, positions = left.shape
        return (
            groups == 1
            and onednn.pays(outputs, positions, self.shape[3], count=samples)
            and outputs * self.entries_each >= _WORTH_TRANSPOSING * self.source_entries
            and onednn.accepts(left)
        )

    @property
    def _has_few_shapes(self) -> bool:
        return onednn.rounded(self.shape[1]) == self.shape[1]

    def by_entry(self, samples: slice) -> Tensor:
        """The inputs of a single group as (I, n, T)."""
        inputs = self[samples][:, :, 0]
        return inputs.flatten(0, 1).T.contiguous().unflatten(1, inputs.shape[:2])

    @property
    def source_entries(self) -> int:
        """What each sample's inputs are made from."""
        return self.entries_each

    def working_entries(self, outputs: int) -> int:
        """What `times` copies for each sample."""
        return self.entries_each * self.copies

    @property
    def entries_each(self) -> int:
        return self.shape[1] * self.shape[2] * self.shape[3]

    def parts(self, like: Tensor) -> Iterator[slice]:
        """Slices of the samples in which to read them."""
        return chunks(self.shape[0], self.entries_each // 2 if self.copies else 0, like)


class Outer(Form):
    """A linear map: gₙ = Σₜ leftₙₜ rightₙₜᵀ in each group. Its place is (G, O, …I).

    Attributes:
        left: (N, T, G, O) cotangents.
        valid: (N, T) which rows exist, where samples have unequal numbers of them.
        anchor: Tells the map from the graph's others.
    """

    def __init__(
        self,
        place: Place,
        left: Tensor,
        right: Inputs,
        valid: Tensor | None = None,
        anchor: Any = None,
    ) -> None:
        self.place, self.left, self.right = place, left, right
        self.valid, self.anchor, self.positions = valid, anchor, left.shape[1]

    @property
    def working_entries(self) -> int:
        return self.place.entries + self.right.working_entries(self.left.shape[3])

    @property
    def gram_cost(self) -> float:
        """Work with T × T Gram matrices, relative to that of explicit gradients."""
        outputs, inputs = self.place.size[1], self.right.shape[3]
        return self.positions * (inputs + outputs) / (inputs * outputs)

    def explicit(self, samples: slice) -> Tensor:
        products = self.right.times(self.left[samples].permute(0, 2, 3, 1), samples)
        return products.view(len(products), *self.place.size)

    def total(self, weights: Tensor | None = None) -> Tensor:
        left = self.left if weights is None else self.left * weights.view(-1, 1, 1, 1)
        first, *others = self.right.parts(left)
        total = outer_products(left[first], self.right[first])
        for samples in others:
            outer_products(left[samples], self.right[samples], total)
        return total

    def squares(self) -> Tensor | None:
        if self.positions > 1:
            return None
        left, right = self.left, self.right[EVERY]
        return outer_products(left * left, right * right)

    def norms(self) -> Tensor | None:
        if self.positions == 1:
            sides = (torch.linalg.vector_norm(x, dim=3) for x in (self.left, self.right[EVERY]))
            return torch.mul(*sides).square_().sum((1, 2))
        if self.gram_cost > 0.5:
            return None
        norms = []
        each = self.right.entries_each * self.right.copies + self.positions**2 * self.left.shape[2]
        for samples in chunks(len(self.left), each, self.left):  # Li et al. (2022)
            left, right = self.left[samples].transpose(1, 2), self.right[samples].transpose(1, 2)
            norms.append((left @ left.mT).mul_(right @ right.mT).sum((1, 2, 3)))
        return torch.cat(norms).clamp_(min=0)

    @staticmethod
    def joined(uses: list["Outer"]) -> "Outer":
        """Uses of one place as one with all their positions."""
        left = torch.cat([use.left for use in uses], 1)
        shape = (*left.shape[:3], uses[0].right.shape[3])
        right = Inputs(
            lambda samples: torch.cat([use.right[samples] for use in uses], 1), shape, True
        )
        return Outer(uses[0].place, left, right)


class Lookup(Form):
    """Rows of a table: gₙ adds leftₙₜ to row indicesₙₜ. Its place is (rows, O).

    Attributes:
        left: (N, T, O) cotangents, zero where `used` is not.
        used: (N, T) which lookups reach the table.
    """

    def __init__(
        self, place: Place, left: Tensor, indices: Tensor, used: Tensor, valid: Tensor | None
    ) -> None:
        self.place, self.left, self.indices = place, left, indices
        self.used, self.valid = used, valid

    def _keys(self, samples: slice) -> Tensor:
        indices = self.indices[samples]
        starts = torch.arange(len(indices), device=indices.device) * self.place.size[0]
        return (indices + starts[:, None]).flatten()

    def _table(self, rows: Tensor, values: Tensor, copies: int = 1) -> Tensor:
        table = values.new_zeros(copies * self.place.size[0], values.shape[-1])
        return table.index_add_(0, rows, values)

    @cached_property
    def coalesced(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sample, the row and the gradient of each row that a sample looks up."""
        keys, slots = self._keys(EVERY).unique(return_inverse=True)
        values = self.left.new_zeros(len(keys), self.left.shape[-1])
        values.index_add_(0, slots, self.left.flatten(0, 1))
        return keys // self.place.size[0], keys % self.place.size[0], values

    def explicit(self, samples: slice) -> Tensor:
        left = self.left[samples]
        return self._table(self._keys(samples), left.flatten(0, 1), len(left)).view(len(left), -1)

    def total(self, weights: Tensor | None = None) -> Tensor:
        left = self.left if weights is None else self.left * weights.view(-1, 1, 1)
        return self._table(self.indices.flatten(), left.flatten(0, 1))

    def squares(self) -> Tensor:
        _, rows, values = self.coalesced
        return self._table(rows, values.square())

    def norms(self) -> Tensor:
        samples, _, values = self.coalesced
        return values.new_zeros(len(self.left)).index_add_(0, samples, values.square().sum(1))
