"""Kronecker operators whose blocks are dealt out over the ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from camber.base.errors import InvalidArgument
from camber.base.float32 import at_full_precision
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.layout import Layout
from camber.linalg.operator import Operator
from camber.runtime import ranks
from camber.runtime.shards.layout import ShardedLayout


class DealtOperator(Operator):
    """A block-diagonal matrix on sharded vectors. Each rank holds the blocks of some modules.

    All ranks must make the same calls on it.

    Attributes:
        local: The operator of this rank's parameters, or `None` if it has none.
        owners: The rank of each parameter.
    """

    column_layout: ShardedLayout

    def __init__(
        self, local: Any, layout: ShardedLayout, owners: Mapping[str, int], like: Tensor
    ) -> None:
        shape = layout.size, layout.size
        super().__init__(shape, like.dtype, like.device, xp, symmetric=True, rows=layout)
        self.local, self.owners, self._like = local, owners, like
        self._own = [n for n in layout.shapes if owners[n] == ranks.rank(layout.group)]

    def _locally(self, function: Callable[[Any], Any]) -> Any:
        """Its result for `local`. If it raises on one rank, all raise."""
        found = [None]

        def run() -> None:
            found[0] = self.local and function(self.local)

        ranks.together(self.column_layout.group, run)
        return found[0]

    def _to_shards(self, wholes: Mapping[str, Tensor] | None) -> Tensor:
        """This rank's entries of a vector, from the whole tensors of its own parameters."""
        shardings, wholes = self.column_layout.shardings.items(), wholes or {}
        parts = (
            s.scatter(wholes[n] if n in wholes else self._like.new_zeros(s.shape))
            for n, s in shardings
        )
        return torch.cat([part.flatten() for part in parts])

    def _matmat(self, V: Tensor) -> Tensor:
        if V.requires_grad and torch.is_grad_enabled():
            raise InvalidArgument("Products with sharded Kronecker factors are not differentiable.")
        return torch.stack([self._times(vector) for vector in V.T]).T

    def _times(self, vector: Tensor) -> Tensor:
        layout, own = self.column_layout, dict[str, Tensor]()
        for name, shard in layout.split(vector).items():
            whole = layout.shardings[name].gather(shard)
            own |= {name: whole.view(layout.whole.shapes[name])} if name in self._own else {}
        return self._to_shards(self._locally(lambda local: local @ own))


class DealtKronecker(DealtOperator):
    """What `KFAC`, `KFLR` and `EKFAC` give for a sharded model. See `KroneckerOperator`.

    `damping` is a number, or a dict with one for each parameter.
    """

    local: KroneckerOperator | None

    def _with(self, local: Any, kind: Any = None) -> Any:
        return (kind or DealtKronecker)(local, self.column_layout, self.owners, self._like)

    def _own_damping(self, damping: Any) -> Any:
        if isinstance(damping, Mapping) and set(damping) == set(self.column_layout.shapes):
            return {name: damping[name] for name in self._own}
        return damping

    def _sum(self, function: Callable[[Any], Tensor]) -> Tensor:
        own = float(self._locally(function) or 0)
        return self._like.new_tensor(sum(ranks.gather(self.column_layout.group, own)))

    @at_full_precision
    def inverse(self, damping: Any = 0.0, *, factored: bool = False) -> DealtOperator:
        """(K + damping · I)⁻¹. Each rank decomposes its own factors."""
        own = self._own_damping(damping)
        return self._with(self._locally(lambda K: K.inverse(own, factored=factored)), DealtOperator)

    def logdet(self, damping: Any = 0.0) -> Tensor:
        """log det (K + damping · I)."""
        return self._sum(lambda K: K.logdet(self._own_damping(damping)))

    def trace(self) -> Tensor:
        """The exact trace."""
        return self._sum(KroneckerOperator.trace)

    def diagonal(self) -> dict[str, Any]:
        """The exact diagonal, by parameter name."""
        own = self._locally(KroneckerOperator.diagonal)
        return self.column_layout.unflatten(self._to_shards(own))

    def sample(self, damping: Any = 0.0, *, seed: int | None = None) -> dict[str, Any]:
        """One draw from N(0, (K + damping · I)⁻¹), by parameter name."""
        group = self.column_layout.group
        seed = None if seed is None else seed * ranks.world_size(group) + ranks.rank(group)
        own = self._locally(lambda K: K.sample(self._own_damping(damping), seed=seed))
        return self.column_layout.unflatten(self._to_shards(own))

    def moving_average(self, other: "DealtKronecker", decay: float) -> "DealtKronecker":
        """A new operator with factors `decay` · these + (1 − `decay`) · the other's."""
        return self._with(self._locally(lambda K: K.moving_average(other.local, decay)))

    def __mul__(self, factor: Any) -> "DealtKronecker":
        return self._with(self._locally(lambda K: K * factor))

    def _block(self, rows: Layout, columns: Layout) -> Operator:
        if rows != columns or not isinstance(rows, ShardedLayout):
            return super()._block(rows, columns)
        names = [name for name in self._own if name in rows.shapes]
        local = self._locally(lambda K: K.block(names) if names else None)
        return DealtKronecker(local, rows, self.owners, self._like)
