"""Model, loss and data."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from camber.base.errors import CamberError, InvalidArgument, require_choice, require_count
from camber.jax.data import Data
from camber.jax.model import Model
from camber.jax.passes import Passes
from camber.jax.trees import PyTree, named_leaves


class Objective:
    """The loss of all the data, as if it were one batch.

    Compiled code is shared by all objectives with the same `apply` and `loss`, so a new one for
    each step of training compiles nothing.

    Args:
        apply: `(params, inputs) -> output`, a pure function of a whole batch.
        loss: `(output, targets) -> (N,)`, one value per sample.
        params: A pytree of real floating-point arrays. The objective keeps these values.
        data: One batch or an iterable of batches. A batch is a pair `(inputs, targets)` of pytrees
            with the samples on axis 0, or a mapping or an array, which serves as both.
        penalty: `(params) -> scalar`, added once. It enters `Loss`, `Gradient`, `Hessian` and the
            summed `DiagHessian`.
        reduction: Whether the objective is the mean of the samples' losses or their sum.
        single_batch: Whether `data` is one batch, where its form does not tell.
        micro_batch: The largest piece of a batch that is run at once. A batch whose samples
            affect each other is never cut.
        memory: Bytes for the work on one piece, and for keeping the data. Default: a quarter of
            the free memory.
        seed: Fixes Monte-Carlo draws.
        progress: Show a bar. Default: on a terminal or in a notebook, after two seconds.
    """

    def __init__(
        self,
        apply: Callable[[PyTree, Any], Any],
        loss: Callable[[Any, Any], jax.Array],
        params: PyTree,
        data: Any,
        *,
        penalty: Callable[[PyTree], jax.Array] | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        single_batch: bool | None = None,
        micro_batch: int | None = None,
        memory: int | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        require_choice("reduction", reduction, ("mean", "sum"))
        require_count("micro_batch", micro_batch, optional=True)
        require_count("memory", memory, optional=True)
        structure = jax.tree.structure(params)
        model = Model(_function("apply", apply), _function("loss", loss), structure)
        if penalty is not None:
            penalty = _function("penalty", penalty)
        self._passes = Passes(
            model,
            named_leaves(params),
            partial(Data, data, single_batch),
            None if penalty is None else Model(_Penalty(penalty), _as_loss, structure),
            reduction,
            micro_batch,
            memory,
            seed,
            progress,
        )


def passes_of(objective: Objective) -> Passes:
    if not isinstance(objective, Objective):
        kind = type(objective)
        raise InvalidArgument(
            f"Expected a camber.jax.Objective, not a {kind.__module__}.{kind.__name__}."
        )
    return objective._passes


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise InvalidArgument(f"{name} must be a function, not a {type(value).__name__}.")
    return value if isinstance(value, Hashable) else partial(value)


@dataclass(frozen=True)
class _Penalty:
    """A penalty as a model of one sample, so that every kernel applies to it."""

    function: Callable[[PyTree], jax.Array]

    def __call__(self, params: PyTree, inputs: None) -> jax.Array:
        value = jnp.asarray(self.function(params))
        if value.shape != ():
            raise CamberError(f"penalty must return a scalar, not shape {value.shape}.")
        return value


def _as_loss(output: jax.Array, targets: None) -> jax.Array:
    return output
