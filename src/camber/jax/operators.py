"""Curvature matrices that are known by their products."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import InvalidArgument, require_count
from camber.jax import products
from camber.jax.meshes import sharded_like, untyped
from camber.jax.objective import Objective, passes_of
from camber.jax.outputs import by_output, outputs_per_sample
from camber.jax.passes import Passes, joined
from camber.jax.trees import ravel
from camber.linalg.operator import Operator

# Vectors are multiplied in blocks of this many, and the rest one by one. Two compiled programs then
# serve any number of vectors.
_WIDTH = 8


def _in_blocks(product: Callable[[jax.Array], jax.Array], V: jax.Array) -> jax.Array:
    count = V.shape[1]
    blocked = count - count % _WIDTH
    edges = [*range(_WIDTH, blocked + 1, _WIDTH), *range(blocked + 1, count + 1)][:-1]
    return joined([product(block) for block in (jnp.split(V, edges, axis=1) if edges else [V])], 1)


class _OverParameters(Operator):
    """An operator whose columns are the parameters, and which also takes pytrees like them.

    Args:
        rows: Their number, unless it is symmetric.
    """

    def __init__(self, passes: Passes, rows: int | None = None) -> None:
        self._passes, layout = passes, passes.layout
        shape = (layout.size if rows is None else rows, layout.size)
        super().__init__(
            shape, passes.dtype, passes.device, jnp, symmetric=rows is None, columns=layout
        )
        self._progress, self._memory = passes.progress, passes.memory

    @property
    def product_eps(self) -> float:
        return self._passes.eps

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Operator):
            return super().__matmul__(other)
        other, passes = jax.tree.map(untyped, other), self._passes
        leaves, structure = jax.tree.flatten(other)
        if structure != passes.structure:
            return super().__matmul__(other)
        shapes, expected = [jnp.shape(leaf) for leaf in leaves], list(passes.layout.shapes.values())
        if shapes == expected:
            product = super().__matmul__(ravel(leaves))
            if not self.symmetric:
                return product
            parts = passes.layout.unflatten(product).values()
            return jax.tree.unflatten(structure, map(sharded_like, parts, passes.params))
        if leaves[0] is other:  # params is one bare array, and these are flat vectors
            return super().__matmul__(other)
        raise InvalidArgument(f"The pytree has shapes {shapes}; the parameters have {expected}.")


class _Curvature(_OverParameters):
    """A sum over the samples. `options` go to `Passes.total`."""

    def __init__(self, objective: Objective, curvature: products.Curvature, **options: Any) -> None:
        super().__init__(passes_of(objective))
        self._passes.require_parameters()
        self._options = {"curvature": curvature, **options}

    def _product(self, V: jax.Array) -> jax.Array:
        return self._passes.total(products.multiply, V, **self._options)

    def _matmat(self, V: jax.Array) -> jax.Array:
        return _in_blocks(self._product, V)

    def _minibatches(self) -> Iterator[Operator]:
        for passes in self._passes.by_batch():
            part = copy(self)
            part._passes = passes
            yield part


class Hessian(_Curvature):
    """The Hessian of the objective, its penalty included (Pearlmutter 1994).

    `A @ v` takes (P,), (P, k), a dict by dotted path or a pytree like the parameters, and answers
    in the same form. Flat vectors are in the order of `ravel_pytree`.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective, products.hessian, penalised=True)


class GGN(_Curvature):
    """The generalised Gauss-Newton matrix Jᵀ(∇²loss)J (Schraudolph 2002).

    It is split between `apply` and `loss`, so a softmax or a sigmoid belongs into `loss`.

    Args:
        samples: Put this many Monte-Carlo samples for each sample of the data in place of ∇²loss.
            The objective's seed fixes them, so the estimate is one matrix.
    """

    def __init__(self, objective: Objective, samples: int | None = None) -> None:
        require_count("samples", samples, optional=True)
        if samples is None:
            super().__init__(objective, products.gauss_newton)
        else:
            sampled = products.sampled_gauss_newton
            super().__init__(objective, sampled, samples=samples, mode="either")
        self._key = self._passes.key_for(samples)
        self._passes.warn_if_linear()

    def _product(self, V: jax.Array) -> jax.Array:
        if self._key is None:
            return super()._product(V)
        with self._passes.needing_root("A sampled GGN", summed=True):
            return self._passes.total(products.multiply, V, self._key, **self._options)


class EmpiricalFisher(_Curvature):
    """The objective's reduction of gₙgₙᵀ. The samples must not affect each other."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective, products.empirical_fisher)
        self._passes.require_independent("EmpiricalFisher")


class Jacobian(_OverParameters):
    """The Jacobian of `apply`'s output in the parameters.

    Its rows are the samples' flattened outputs, in the order of the data. Where the output is a
    pytree, each sample has its entries of all the leaves in turn.
    """

    def __init__(self, objective: Objective) -> None:
        passes = by_output(objective)
        widths = [
            np.full(batch.size, outputs_per_sample(passes, batch)) for _, batch in passes.data
        ]
        ends = np.cumsum([0, *np.concatenate(widths)])
        super().__init__(passes, int(ends[-1]))
        self._starts = ends[:-1]

    def _matmat(self, V: jax.Array) -> jax.Array:
        def product(block: jax.Array) -> jax.Array:
            return joined([rows for _, rows in self._passes.each(products.jacobian, block)])

        return _in_blocks(product, V).astype(self.dtype)

    def _rmatmat(self, U: jax.Array) -> jax.Array:
        def product(block: jax.Array) -> jax.Array:
            return self._passes.total(products.transposed_jacobian, block, self._starts)

        return _in_blocks(product, U)
