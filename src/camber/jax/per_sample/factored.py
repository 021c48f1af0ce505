"""Per-sample gradients of one site, and what is computed from them without forming them.

There is a gradient for each of K cotangents and N samples. It is G matrices of shape O × I.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from camber.jax.per_sample.views import Site
from camber.jax.trees import Leaves
from camber.linalg.kronecker.block import Run

Array = jax.Array


class Spread(NamedTuple):
    """The mean of some gradients, `anchor + offset`, and their sum of squares around it.

    The anchor is near the gradients. Differences from it are accurate even if the mean is much
    larger than the spread, where differences from a rounded mean would not be.
    """

    anchor: Array
    offset: Array
    squares: Array


@dataclass(frozen=True)
class Factored:
    """Subclasses give `matrices`, and override what they can do faster."""

    site: Site = field(metadata={"static": True})

    def matrices(self) -> Array:
        """(K, N, G, O, I), the gradients themselves."""
        raise NotImplementedError

    def sum(self, weights: Array) -> Array:
        """(G, O, I) Σ w g, for (K, N) weights."""
        return jnp.tensordot(weights, self.matrices(), 2)

    def squares(self, weights: Array, other: Any = None) -> Array:
        """(G, O, I) Σ w g ⊙ g'. The `other` gradients g' have the same inputs. Default: g."""
        first = self.matrices()
        second = first if other is None else other.matrices()
        return (weights[..., None, None, None] * first * second).sum((0, 1))

    def norms(self, metric: Array | None = None) -> Array:
        """(K, N) Σ m ⊙ g², for a (G, O, I) `metric` m. Default: the squared norms."""
        squares = self.matrices() ** 2
        return (squares if metric is None else squares * metric).sum((2, 3, 4))

    def pairs(self, metric: Array) -> Array:
        """(N, K, K) Σ m ⊙ g ⊙ g' between each sample's gradients, for a (G, O, I) `metric` m."""
        matrices = self.matrices()
        return jnp.einsum("kngoi,lngoi->nkl", matrices * metric, matrices)

    def spread(self) -> Spread:
        """Over the samples, for K = 1. Each field is (G, O, I)."""
        (gradients,) = self.matrices()
        shifted = gradients - gradients[0]
        offset = shifted.mean(0)
        return Spread(gradients[0], offset, ((shifted - offset) ** 2).sum(0))

    def along(self, directions: Array) -> Array:
        """(Q, K, N), the inner products with (Q, G, O, I) directions."""
        return jnp.einsum("qgoi,kngoi->qkn", directions, self.matrices())

    def inner(self, other: Any) -> Array:
        """(N, K, M, L), the inner products with other gradients of this site, for L and M."""
        return jnp.einsum("kngoi,lmgoi->nkml", self.matrices(), other.matrices())

    def compact(self) -> "Factored":
        """The form in which `inner` is cheaper."""
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Formed(Factored):
    values: Array

    def matrices(self) -> Array:
        return self.values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear(Factored):
    """g = Σₜ sₜ aₜᵀ, for (K, N, T, G, O) cotangents s and (N, T, G, I) inputs a."""

    cotangents: Array
    inputs: Array

    @property
    def _rows(self) -> int:
        return self.inputs.shape[1]

    @property
    def _widths(self) -> tuple[int, int]:
        return self.cotangents.shape[-1], self.inputs.shape[-1]

    def matrices(self) -> Array:
        return jnp.einsum("kntgo,ntgi->kngoi", self.cotangents, self.inputs)

    def sum(self, weights: Array) -> Array:
        return _outer((weights[..., None, None, None] * self.cotangents).sum(0), self.inputs)

    def squares(self, weights: Array, other: Any = None) -> Array:
        if self._rows > 1:
            return super().squares(weights, other)
        cotangents = self.cotangents * (other or self).cotangents
        return Linear(self.site, cotangents, self.inputs**2).sum(weights)

    def norms(self, metric: Array | None = None) -> Array:
        s, a, (outputs, inputs) = self.cotangents, self.inputs, self._widths
        if self._rows == 1 and metric is not None:
            return (s**2 * jnp.einsum("goi,ntgi->ntgo", metric, a**2)).sum((2, 3, 4))
        if self._rows == 1:
            return ((s**2).sum(-1) * (a**2).sum(-1)).sum((2, 3))
        if metric is not None or self._rows * (outputs + inputs) >= outputs * inputs:
            return super().norms(metric)
        # The Gram matrices of a sample's rows are smaller than its gradient (Li et al. 2022).
        both = jnp.einsum("kntgo,knugo->kngtu", s, s) * jnp.einsum("ntgi,nugi->ngtu", a, a)
        return jnp.maximum(both.sum((2, 3, 4)), 0)

    def pairs(self, metric: Array) -> Array:
        if self._rows > 1:
            return super().pairs(metric)
        weighted = self.cotangents * jnp.einsum("goi,ntgi->ntgo", metric, self.inputs**2)
        return jnp.einsum("kntgo,lntgo->nkl", weighted, self.cotangents)

    def spread(self) -> Spread:
        """With u = s − s̄ and v = a − ā, a gradient is s̄āᵀ + uaᵀ + s̄vᵀ."""
        if self._rows > 1:
            return super().spread()
        (s,), a, count = self.cotangents, self.inputs, len(self.inputs)
        s_mean, a_mean = s.mean((0, 1)), a.mean((0, 1))
        u, v, column = s - s_mean, a - a_mean, s_mean[..., None]
        offset = (_outer(u, a) + column * v.sum((0, 1))[:, None]) / count
        squares = _outer(u**2, a**2) + _outer(2 * s_mean * u, a * v)
        squares += column**2 * (v**2).sum((0, 1))[:, None] - count * offset**2
        return Spread(column * a_mean[:, None], offset, jnp.maximum(squares, 0))

    def along(self, directions: Array) -> Array:
        if self._rows > 1:
            return super().along(directions)
        return jnp.einsum("qgoi,kntgo,ntgi->qkn", directions, self.cotangents, self.inputs)

    def inner(self, other: Any) -> Array:
        if not isinstance(other, Linear):
            return super().inner(other)
        inputs = jnp.einsum("ntgi,mugi->gntmu", self.inputs, other.inputs)
        cotangents = jnp.einsum("kntgo,lmugo->gntmukl", self.cotangents, other.cotangents)
        return (inputs[..., None, None] * cotangents).sum((0, 2, 4)).transpose(0, 2, 1, 3)

    def compact(self) -> Factored:
        outputs, inputs = self._widths
        is_cheaper = self._rows == 1 or self._rows**2 * (outputs + inputs) * 8 < outputs * inputs
        return self if is_cheaper else Formed(self.site, self.matrices())


def _outer(cotangents: Array, inputs: Array) -> Array:
    """Σ s aᵀ over samples and rows. It is made as (I, O), as JAX stores most weights."""
    return jnp.einsum("ntgi,ntgo->gio", inputs, cotangents).mT


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookup(Factored):
    """An embedding's gradient, from (K, N, T, 1, O) cotangents and (N, T) indices.

    An index that is out of range adds nothing.
    """

    cotangents: Array
    indices: Array

    def _table(self, rows: Array, indices: Array) -> Array:
        """(1, O, I), the sum of (…, O) rows at their (…) indices."""
        table = jnp.zeros((self.site.shape[2], rows.shape[-1]), rows.dtype)
        return table.at[indices].add(rows, mode="drop").T[None]

    def _gathered(self, matrices: Array) -> Array:
        """(…, N, T, O), what (…, 1, O, I) holds at each index."""
        return jnp.take(matrices[..., 0, :, :].mT, self.indices, -2, mode="fill", fill_value=0)

    def _distinct(self) -> tuple[Array, Array]:
        """(K, N, T, O) each index's sum at its first place in a sample, and (N, T) those places."""
        equal = self.indices[:, :, None] == self.indices[:, None, :]
        is_first = ~jnp.tril(equal, -1).any(2) & (self.indices < self.site.shape[2])
        merging = (equal & is_first[..., None]).astype(self.cotangents.dtype)
        return jnp.einsum("ntu,knuo->knto", merging, self.cotangents[..., 0, :]), is_first

    def matrices(self) -> Array:
        return jax.vmap(jax.vmap(self._table), (0, None))(self.cotangents[..., 0, :], self.indices)

    def sum(self, weights: Array) -> Array:
        rows = (weights[..., None, None] * self.cotangents[..., 0, :]).sum(0)
        return self._table(rows, self.indices)

    def squares(self, weights: Array, other: Any = None) -> Array:
        first = self._distinct()[0]
        second = first if other is None else other._distinct()[0]
        return replace(self, cotangents=(first * second)[..., None, :]).sum(weights)

    def norms(self, metric: Array | None = None) -> Array:
        squares = self._distinct()[0] ** 2
        return (squares if metric is None else squares * self._gathered(metric)).sum((2, 3))

    def pairs(self, metric: Array) -> Array:
        rows = self._distinct()[0]
        return jnp.einsum("knto,lnto->nkl", rows * self._gathered(metric), rows)

    def spread(self) -> Spread:
        (rows,), is_first = self._distinct()
        count, present = len(rows), is_first[..., None].astype(rows.dtype)
        anchor = self._table(rows, self.indices) / count
        absent = count - self._table(present, self.indices)
        gaps = present * (rows - self._gathered(anchor))
        offset = (self._table(gaps, self.indices) - absent * anchor) / count
        squares = self._table(gaps**2, self.indices) + absent * anchor**2 - count * offset**2
        return Spread(anchor, offset, jnp.maximum(squares, 0))

    def along(self, directions: Array) -> Array:
        return jnp.einsum("qnto,knto->qkn", self._gathered(directions), self.cotangents[..., 0, :])

    def inner(self, other: Any) -> Array:
        def of_sample(own: tuple[Array, Array]) -> Array:
            table = jax.vmap(self._table, (0, None))(*own)
            return other.along(table).mT

        return jax.lax.map(of_sample, (self.cotangents[..., 0, :].swapaxes(0, 1), self.indices))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gradients:
    """The gradients of all parameters.

    Attributes:
        shapes: Those of the parameters.
        lead: (K, N).
        dtype: That of all results.
        sites: The gradients at each site. A tied weight has several sites with one run.
    """

    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    lead: tuple[int, ...] = field(metadata={"static": True})
    dtype: Any = field(metadata={"static": True})
    sites: list[Factored]

    def parts(self) -> dict[Run, Factored]:
        """The whole gradient of each run. Those of a tied weight are formed, to be added."""
        parts: dict[Run, Factored] = {}
        for own in self.sites:
            if (run := own.site.run) in parts:
                total = flat(parts[run]) + flat(own)
                own = Formed(Site.plain(run), total[..., None, :, None])
            parts[run] = own
        return parts

    def by_leaf(self, function: Callable[[Any], Array], lead: Sequence[int] = ()) -> Leaves:
        """A (*lead, G, O, I) function of each part, as (*lead, …) arrays like the parameters."""
        return self.assembled([(part.site, function(part)) for part in self.parts().values()], lead)

    def assembled(self, values: Sequence[tuple[Site, Array]], lead: Sequence[int] = ()) -> Leaves:
        """Entries that no site holds are zero."""
        leaves = [jnp.zeros((*lead, *shape), self.dtype) for shape in self.shapes]
        for site, matrices in values:
            run, whole = site.run, leaves[site.name].reshape(*lead, -1)
            own = site.to_flat(matrices)
            if run.length < whole.shape[-1]:
                own = whole.at[..., run.start : run.stop].set(own)
            leaves[site.name] = own.reshape(leaves[site.name].shape)
        return leaves

    def sum_by_leaf(
        self, function: Callable[[Factored], Array], lead: Sequence[int] = ()
    ) -> Leaves:
        """For each parameter, the sum of a (*lead, K, N) function over its parts."""
        sums = [jnp.zeros((*lead, *self.lead), self.dtype)] * len(self.shapes)
        for part in self.parts().values():
            sums[part.site.name] += function(part)
        return sums

    def formed(self) -> Leaves:
        """(K, N, …) for each parameter."""
        return self.by_leaf(lambda part: part.matrices(), self.lead)

    def squares(self, weights: Array, other: "Gradients | None" = None) -> Leaves:
        others = {} if other is None else other.parts()
        return self.by_leaf(lambda part: part.squares(weights, others.get(part.site.run)))

    def along(self, directions: Leaves) -> Leaves:
        """(Q, K, N) for each parameter: the inner products with its (Q, …) directions."""
        count = len(directions[0])

        def of_part(part: Factored) -> Array:
            run, own = part.site.run, directions[part.site.name].reshape(count, -1)
            return part.along(part.site.to_matrices(own[:, run.start : run.stop]))

        return self.sum_by_leaf(of_part, (count,))

    def compact(self) -> "Gradients":
        return replace(self, sites=[part.compact() for part in self.parts().values()])

    def inner(self, other: "Gradients") -> Array:
        """(N, K, M, L). A parameter that the two batches use differently is formed."""
        total = jnp.zeros((*self.lead[::-1], *other.lead[::-1]), self.dtype)
        mine, theirs = ({part.site: part for part in g.parts().values()} for g in (self, other))
        unlike = {site.name for site in mine.keys() ^ theirs.keys()}
        total += sum(part.inner(theirs[s]) for s, part in mine.items() if s.name not in unlike)
        pairs = zip(self.formed(), other.formed(), strict=True) if unlike else ()
        for first, second in (pair for leaf, pair in enumerate(pairs) if leaf in unlike):
            rows, columns = first.reshape(*self.lead, -1), second.reshape(*other.lead, -1)
            total += jnp.einsum("knp,lmp->nkml", rows, columns)
        return total


def flat(part: Factored) -> Array:
    """(K, N, run length)."""
    return part.site.to_flat(part.matrices())
