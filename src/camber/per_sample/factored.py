"""The protocol of factored per-sample gradients, and those that need no factors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from camber.per_sample.sums import squared_norms, summed_squares
from camber.per_sample.views import StridedView
from camber.per_sample.workspace import Workspace


class Factored:
    """The per-sample gradients gₙ that one use of a parameter gives.

    Only `materialize` is required. The reductions return `None` where the factors offer no
    better way than through it.

    Attributes:
        view: The part of the parameter that the use reads. A gradient has its size.
        role: What it is to Kronecker factors: `"map"`, `"table"`, `"bias"`, or `None`.
        cotangents: With a role, the (N, T, G, O) cotangents of the use's output.
        inputs: For a map, its `Inputs`. For a table, the (N, T) indices.
        valid: (N, T) which rows exist, if samples have unequal numbers of them.
        anchor: A number that a linear map shares with its bias, and with no other use.
    """

    role: str | None = None
    cotangents: Tensor
    inputs: Any = None
    valid: Tensor | None = None
    anchor: int | None = None

    def __init__(self, view: StridedView, workspace: Workspace) -> None:
        self.view, self.workspace = view, workspace

    def materialize(self, samples: slice) -> Tensor:
        """The (n, …) gradients of these samples, in any layout. The caller may overwrite them."""
        raise NotImplementedError

    @property
    def working_entries(self) -> int:
        """The memory that `materialize` takes for each sample."""
        return self.view.entries

    def sum(self, weights: Tensor | None = None) -> Tensor | None:
        """Σₙ wₙ gₙ."""
        return None

    def squares(self) -> Tensor | None:
        """Σₙ gₙ²."""
        return None

    def norms(self) -> Tensor | None:
        """(N,) ‖gₙ‖²."""
        return None

    def project(
        self, outputs: Tensor | None, inputs: Tensor | None, offset: Tensor | None = None
    ) -> "Factored | None":
        """Uᵀ gₙ V, for (G, O, O') `outputs` U and (G, I, I') `inputs` V. `None` is the identity.

        Args:
            offset: (G, I') is added to each projected input. It is the row of V for a bias.
        """
        return None

    def joined(self, others: Sequence["Factored"]) -> "Factored | None":
        """The sum with other uses of the same kind and view, as one use with all their rows."""
        return None

    @property
    def has_one_row(self) -> bool:
        """Whether each sample has one row, so that `squared` applies."""
        return False

    def squared(self, squared_cotangents: Tensor) -> "Factored":
        """gₙ² summed over cotangents, from the sum of their squares, as (s aᵀ)² = s² (a²)ᵀ."""
        raise NotImplementedError


class OnDemand(Factored):
    """Gradients that a function makes for some samples at a time.

    Args:
        scratch: The entries that `compute` takes for each sample, beside its result.
    """

    def __init__(
        self,
        view: StridedView,
        workspace: Workspace,
        compute: Callable[[slice], Tensor],
        scratch: int = 0,
    ) -> None:
        super().__init__(view, workspace)
        self._compute, self._scratch = compute, scratch

    def materialize(self, samples: slice) -> Tensor:
        return self._compute(samples)

    @property
    def working_entries(self) -> int:
        return self.view.entries + self._scratch


class Dense(Factored):
    """(N, …) gradients that are small enough to be held, as those of a norm's scale are."""

    def __init__(self, view: StridedView, workspace: Workspace, gradients: Tensor) -> None:
        super().__init__(view, workspace)
        self.rows = gradients.reshape(len(gradients), -1)

    def materialize(self, samples: slice) -> Tensor:
        return self.rows[samples].clone()

    def sum(self, weights: Tensor | None = None) -> Tensor:
        return self.rows.sum(0) if weights is None else weights @ self.rows

    def squares(self) -> Tensor:
        return summed_squares(self.rows)

    def norms(self) -> Tensor:
        return squared_norms(self.rows)


class Bias(Dense):
    """gₙ = Σₜ sₙₜ, for (N, T, O) cotangents s."""

    role = "bias"

    def __init__(
        self, view: StridedView, workspace: Workspace, cotangents: Tensor, anchor: int | None
    ) -> None:
        self.view, self.workspace = view, workspace
        self.cotangents, self.anchor = cotangents[:, :, None], anchor

    @cached_property
    def rows(self) -> Tensor:  # type: ignore[override]
        return self.cotangents[:, 0, 0] if self.has_one_row else self.cotangents[:, :, 0].sum(1)

    @property
    def has_one_row(self) -> bool:
        return self.cotangents.shape[1] == 1

    def squared(self, squared_cotangents: Tensor) -> Factored:
        return Dense(self.view, self.workspace, squared_cotangents)
