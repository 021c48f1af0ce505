"""The per-sample gradients of a linear map's weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from camber.per_sample.factored import Factored
from camber.per_sample.inputs import ALL, Inputs
from camber.per_sample.sums import outer_products
from camber.per_sample.views import StridedView
from camber.per_sample.workspace import Workspace


class Linear(Factored):
    """gₙ = Σₜ sₙₜ aₙₜᵀ, for (N, T, G, O) cotangents s and (N, T, G, I) inputs a.

    Each of N samples has T rows, such as tokens or pixels. The weight is G matrices of O × I, as
    that of a grouped convolution is. In its view, I may be split into several axes.
    """

    role = "map"
    inputs: Inputs

    def __init__(
        self,
        view: StridedView,
        workspace: Workspace,
        cotangents: Tensor,
        inputs: Inputs,
        valid: Tensor | None = None,
        anchor: int | None = None,
    ) -> None:
        super().__init__(view, workspace)
        self.cotangents, self.inputs, self.valid, self.anchor = cotangents, inputs, valid, anchor

    def materialize(self, samples: slice) -> Tensor:
        left = self.cotangents[samples].permute(0, 2, 3, 1)  # (n, G, O, T)
        right = self.inputs[samples].transpose(1, 2)  # (n, G, T, I)
        products = left * right if self.has_one_row else left @ right
        return products.view(len(products), *self.view.size)

    @property
    def working_entries(self) -> int:
        return self.view.entries + self.inputs.copied_entries

    @property
    def has_one_row(self) -> bool:
        return self.cotangents.shape[1] == 1

    @property
    def _gram_cost(self) -> float:
        """The work with T × T Gram matrices, relative to that of materialising the gradients."""
        (_, rows, _, outputs), inputs = self.cotangents.shape, self.inputs.shape[3]
        return rows * (inputs + outputs) / (inputs * outputs)

    def sum(self, weights: Tensor | None = None) -> Tensor:
        left = self.cotangents if weights is None else self.cotangents * weights.view(-1, 1, 1, 1)
        first, *others = self.inputs.chunks(self.workspace)
        total = outer_products(left[first], self.inputs[first])
        for chunk in others:
            outer_products(left[chunk], self.inputs[chunk], total)
        return total

    def squares(self) -> Tensor | None:
        return self.squared(self.cotangents.square()).sum() if self.has_one_row else None

    def squared(self, squared_cotangents: Tensor) -> "Linear":
        inputs = Inputs.of(self.inputs[ALL].square(), self.workspace.like)
        return Linear(self.view, self.workspace, squared_cotangents, inputs)

    def norms(self) -> Tensor | None:
        """‖s‖² ‖a‖² for one row (Goodfellow 2015), and ⟨SSᵀ, AAᵀ⟩ for a few (Li et al. 2022)."""
        if self.has_one_row:
            sides = (
                torch.linalg.vector_norm(x, dim=3) for x in (self.cotangents, self.inputs[ALL])
            )
            return torch.mul(*sides).square_().sum((1, 2))
        if self._gram_cost > 0.5:
            return None
        (samples, rows, groups, _), norms = self.cotangents.shape, []
        for chunk in self.workspace.chunks(samples, self.inputs.copied_entries + rows**2 * groups):
            left, right = self.cotangents[chunk].transpose(1, 2), self.inputs[chunk].transpose(1, 2)
            norms.append((left @ left.mT).mul_(right @ right.mT).sum((1, 2, 3)))
        return torch.cat(norms).clamp_(min=0)

    def project(
        self, outputs: Tensor | None, inputs: Tensor | None, offset: Tensor | None = None
    ) -> "Linear":
        def make(samples: slice) -> Tensor:
            rows = rotated(self.inputs[samples], inputs)
            return rows if offset is None else rows + offset

        cotangents = rotated(self.cotangents, outputs)
        width = self.inputs.shape[3] if inputs is None else inputs.shape[2]
        projected = Inputs(make, (*self.inputs.shape[:3], width), is_copied=True)
        view = StridedView.whole((*cotangents.shape[2:], width))
        return Linear(view, self.workspace, cotangents, projected)

    def joined(self, others: Sequence[Factored]) -> "Linear":
        uses = [self, *others]
        cotangents = torch.cat([use.cotangents for use in uses], 1)
        inputs = Inputs(
            lambda samples: torch.cat([use.inputs[samples] for use in uses], 1),
            (*cotangents.shape[:3], self.inputs.shape[3]),
            is_copied=True,
        )
        return Linear(self.view, self.workspace, cotangents, inputs)


def rotated(rows: Tensor, basis: Tensor | None) -> Tensor:
    """(N, T, G, W) rows times the (G, W, W') basis of their group."""
    return rows if basis is None else torch.einsum("ntgi,gij->ntgj", rows, basis)
