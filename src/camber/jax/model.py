"""The user's two functions, as one value that compiled code is cached by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from camber.base.errors import CamberError
from camber.jax.trees import Leaves, PyTree, is_real, widen


class Batch(NamedTuple):
    """Pytrees whose arrays all have the samples on axis 0, and the samples' places in the data."""

    inputs: PyTree
    targets: PyTree
    positions: Any

    @property
    def size(self) -> int:
        return self.positions.shape[0]

    def take(self, rows: Any) -> "Batch":
        return jax.tree.map(lambda array: array[rows], self)


def each_sample(function: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
    """The stacked values of `function` on batches of one sample, along an axis named "samples"."""
    return jax.vmap(lambda sample: function(sample.take(None)), axis_name="samples")(batch)


@dataclass(frozen=True)
class Model:
    """`apply` and `loss` as functions of a list of leaves."""

    apply: Callable[[PyTree, Any], Any]
    loss: Callable[[Any, Any], jax.Array]
    structure: Any

    def output(self, params: Leaves, batch: Batch) -> PyTree:
        return self.apply(self.structure.unflatten(params), batch.inputs)

    def output_losses(self, output: PyTree, batch: Batch) -> jax.Array:
        """The (N,) losses of an output."""
        losses = self.loss(output, batch.targets)
        shape = getattr(losses, "shape", None)
        squeezed = batch.size == 1 and shape == ()
        if shape != (batch.size,) and not squeezed:
            what = type(losses).__name__ if shape is None else f"shape {shape}"
            raise CamberError(
                f"loss(output, target) must return one value per sample, of shape ({batch.size},), "
                f"but it returned {what}. Sum over the other axes, and leave the mean over samples "
                "to camber."
            )
        if not is_real(losses):
            raise CamberError(f"The loss is of type {losses.dtype}. Return a real float.")
        return widen(losses.reshape(-1))

    def losses(self, params: Leaves, batch: Batch) -> jax.Array:
        return self.output_losses(self.output(params, batch), batch)

    def total(self, params: Leaves, batch: Batch) -> jax.Array:
        return self.losses(params, batch).sum()

    def sample_gradients(self, params: Leaves, batch: Batch) -> Leaves:
        """The gₙ of samples that do not affect each other, each leaf (N, …)."""
        return widen(each_sample(lambda sample: jax.grad(self.total)(params, sample), batch))

    def split(self, params: Leaves, batch: Batch) -> tuple[PyTree, Any, Any]:
        """The output, and the products of its cotangents with Jᵀ and with the loss Hessian."""
        output, pull = jax.vjp(lambda point: self.output(point, batch), params)
        if not all(map(is_real, jax.tree.leaves(output))):
            raise CamberError(
                "The GGN is split at the output, and apply returns arrays that are not real "
                "floats. Return only what the loss is differentiated by."
            )
        _, curve = jax.vjp(jax.grad(lambda at: self.output_losses(at, batch).sum()), output)
        return output, lambda cotangent: pull(cotangent)[0], lambda tangent: curve(tangent)[0]
