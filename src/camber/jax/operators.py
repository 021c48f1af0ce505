"""Curvature matrices that are known by their products."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import jax
import jax.numpy as jnp

from camber.base.errors import InvalidArgument
from camber.jax import products
from camber.jax.objective import Objective, passes_of
from camber.jax.trees import ravel
from camber.linalg.operator import Operator

# Vectors are multiplied in blocks of this many, and the rest one by one. Two compiled programs then
# serve any number of vectors.
_WIDTH = 8


class _Curvature(Operator):
    """An operator over an objective's parameters that also takes pytrees shaped like them."""

    def __init__(
        self, objective: Objective, curvature: products.Curvature, *, penalised: bool = False
    ) -> None:
        self._passes = passes = passes_of(objective)
        passes.require_parameters()
        layout = passes.layout
        shape = (layout.size, layout.size)
        super().__init__(shape, passes.dtype, passes.device, jnp, symmetric=True, rows=layout)
        self._options: dict[str, Any] = {"curvature": curvature, "penalised": penalised}
        self._progress, self._memory = passes.progress, passes.memory

    @property
    def product_eps(self) -> float:
        """That of the coarsest parameter type, in which a half-precision model is run."""
        return max(float(jnp.finfo(leaf.dtype).eps) for leaf in self._passes.params)

    def _matmat(self, V: jax.Array) -> jax.Array:
        count = V.shape[1]
        blocked = count - count % _WIDTH
        edges = [*range(_WIDTH, blocked + 1, _WIDTH), *range(blocked + 1, count + 1)][:-1]
        blocks = jnp.split(V, edges, axis=1) if edges else [V]
        return jnp.hstack(
            [self._passes.total(products.multiply, block, **self._options) for block in blocks]
        )

    def _minibatches(self) -> Iterator[Operator]:
        for passes in self._passes.by_batch():
            part = copy(self)
            part._passes = passes
            yield part

    def __matmul__(self, other: Any) -> Any:
        leaves, structure = jax.tree.flatten(other)
        if isinstance(other, Operator) or structure != self._passes.structure:
            return super().__matmul__(other)
        layout = self._passes.layout
        shapes, expected = [jnp.shape(leaf) for leaf in leaves], list(layout.shapes.values())
        if shapes == expected:
            product = super().__matmul__(ravel(leaves))
            return jax.tree.unflatten(structure, layout.unflatten(product).values())
        if leaves[0] is other:  # params is one bare array, and these are flat vectors
            return super().__matmul__(other)
        raise InvalidArgument(f"The pytree has shapes {shapes}; the parameters have {expected}.")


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
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective, products.gauss_newton)
        self._passes.warn_if_linear()


class EmpiricalFisher(_Curvature):
    """The objective's reduction of gₙgₙᵀ. The samples must not affect each other."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective, products.empirical_fisher)
        self._passes.require_independent("EmpiricalFisher")
