"""gᵀ (C + δ)⁻¹ g for factored gradients g, which is a weighted sum of squares in C's eigenbasis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from camber.jax.kronecker.eigenbasis import in_bases
from camber.jax.per_sample.factored import Factored, Gradients
from camber.jax.trees import Leaves
from camber.linalg.kronecker import KroneckerOperator


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuadraticForm:
    """The forms for k multiples of δ. A kernel takes it as an argument.

    Attributes:
        blocks: Where the blocks of C lie, or `None` if C is diagonal.
        bases: The two matrices of eigenvectors of each block.
        weights: The reciprocal damped eigenvalues: (k, G, O, I) for each block, or else
            (k, entries) for each parameter.
    """

    blocks: KroneckerOperator | None
    bases: list[Any]
    weights: Leaves

    @staticmethod
    def of(K: KroneckerOperator, damping: Any, multiples: Sequence[float] = (1,)) -> Any:
        factors = jnp.asarray(multiples, K.dtype)[:, None, None, None]
        pairs = zip(K.parts, K.dampings(damping), strict=True)
        weights = [1 / (block.spectrum() + factors * own) for block, own in pairs]
        if K.kind != "diagonal":
            return QuadraticForm(K, [block.eigenbases() for block in K.parts], weights)
        # A diagonal has no shape of its own, so each gradient stays in its factored form.
        rows = {name: [jnp.zeros((len(multiples), 0), K.dtype)] for name in K.layout.shapes}
        for block, own in sorted(zip(K.parts, weights, strict=True), key=lambda x: x[0].run.start):
            rows[block.run.name] += block.from_matrices(own)
        return QuadraticForm(None, [], [jnp.hstack(own) for own in rows.values()])

    @staticmethod
    def of_diagonal(diagonal: Leaves, dampings: Sequence[float], multiples: Sequence[float]) -> Any:
        """For a diagonal and a damping for each parameter."""
        factors = jnp.asarray(multiples, diagonal[0].dtype)[:, None]
        pairs = zip(diagonal, dampings, strict=True)
        return QuadraticForm(None, [], [1 / (x.ravel() + factors * own) for x, own in pairs])

    def _terms(self, gradients: Gradients) -> Iterator[tuple[Factored, jax.Array]]:
        if self.blocks is not None:
            yield from zip(in_bases(self.blocks, gradients, self.bases), self.weights, strict=True)
            return
        for run, part in gradients.parts().items():
            yield part, part.site.to_matrices(self.weights[part.site.name][:, run.start : run.stop])

    def values(self, gradients: Gradients) -> jax.Array:
        """(k, K, N)."""
        zeros = jnp.zeros((len(self.weights[0]), *gradients.lead), gradients.dtype)
        return sum((jax.vmap(part.norms)(own) for part, own in self._terms(gradients)), zeros)

    def pairs(self, gradients: Gradients) -> jax.Array:
        """(N, K, K), the bilinear form between each sample's gradients, for the first multiple."""
        count, samples = gradients.lead
        zeros = jnp.zeros((samples, count, count), gradients.dtype)
        return sum((part.pairs(own[0]) for part, own in self._terms(gradients)), zeros)
