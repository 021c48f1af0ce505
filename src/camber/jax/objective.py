"""The objective: a model, a loss and data."""

import secrets
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import CamberError, InvalidArgument, require_choice, require_count
from camber.base.memory import free_bytes
from camber.jax.data import Data, is_one_batch
from camber.jax.meshes import device_of, untyped
from camber.jax.model import Batch, Functions
from camber.jax.passes import ONCE, Passes, joined
from camber.jax.trees import PyTree, is_traced, is_under_jit, named_leaves, result_type, snapshot
from camber.linalg.layout import Layout

_ARRAYS = (jax.Array, np.ndarray)


class Objective:
    """The loss of all the data, as if it were one batch.

    Building it reads the data and traces the functions. It keeps the parameters, and whatever the
    functions close over, as they are at that moment. Objectives whose traces differ only in such
    values share their compiled code, so a training loop can build a new one in each step. It
    may be built under `jit`, from traced parameters, data and state.

    Args:
        apply: `(params, inputs) -> output`, a pure function of a whole batch.
        loss: `(output, targets) -> (N,)`, one value per sample. With `None`, the objective serves
            only what reads the output: `Jacobian`, `ntk` and a posterior's `predict`.
        params: A pytree of real floating-point arrays.
        data: One batch or an iterable of batches. A batch is a pair `(inputs, targets)` of pytrees
            with the samples on axis 0, or a mapping or an array, which serves as both.
        state: A pytree that is not differentiated, such as batch statistics or frozen weights.
            With it, the call is `apply(params, state, inputs)`.
        weight: `(targets) -> (N,)`, each sample's number of terms, such as its tokens that count.
            A mean is then over these: the sum of the losses divided by the sum of the weights.
        penalty: `(params) -> scalar`, added once. It enters `Loss`, `Gradient`, `Hessian` and the
            summed `DiagHessian`.
        reduction: Whether the objective is the mean of the samples' losses or their sum.
        single_batch: Whether `data` is one batch, where its form does not tell.
        micro_batch: The most samples to run at once. A batch is split only if its samples are
            proved not to affect each other.
        memory: The bytes for the work on one micro-batch, and likewise for keeping the data.
            Default: a quarter of the free memory for each.
        seed: An integer or a JAX key, which fixes the Monte-Carlo samples. By default each
            objective takes a seed of its own from the operating system, and keeps it. Under `jit`
            it must be given.
        progress: Whether to show bars. Default: on a terminal or in a notebook, after two seconds.
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        loss: Callable[[Any, Any], jax.Array] | None,
        params: PyTree,
        data: Any,
        *,
        state: PyTree = None,
        weight: Callable[[Any], jax.Array] | None = None,
        penalty: Callable[[PyTree], jax.Array] | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        single_batch: bool | None = None,
        micro_batch: int | None = None,
        memory: float | None = None,
        seed: int | jax.Array | None = None,
        progress: bool | None = None,
    ) -> None:
        given = {"apply": apply, "loss": loss, "weight": weight, "penalty": penalty}
        for name, function in given.items():
            if not callable(function) and (function is not None or name == "apply"):
                raise InvalidArgument(
                    f"{name} must be a function, not a {type(function).__name__}."
                )
        if memory is not None and not (isinstance(memory, Real) and 1 <= memory < float("inf")):
            raise InvalidArgument(f"memory must be a positive number of bytes, not {memory!r}.")
        loss = _no_loss if loss is None else loss
        require_choice("reduction", reduction, ("mean", "sum"))
        if weight is not None and reduction == "sum":
            raise InvalidArgument('weight sets what a mean divides by. It needs reduction="mean".')
        require_count("micro_batch", micro_batch, optional=True)
        key, named, structure = _key(seed), named_leaves(params), jax.tree.structure(params)
        leaves = list(named.values())
        device = device_of(leaves)
        budget = int(memory or free_bytes(device) // 4)
        state = jax.tree.map(lambda x: snapshot(x) if isinstance(x, _ARRAYS) else x, state)

        functions = partial(Functions, params=jax.tree.unflatten(structure, leaves))
        traced, counted, places = functions(apply, loss, state=state), [], []
        if single_batch is None:
            single_batch = is_one_batch(
                data, lambda batch: functions(apply, loss, state=state).model(batch)
            )

        def visit(batch: Batch) -> None:
            traced.model(batch)
            places.append(device_of((leaves, batch)))
            if weight is not None:
                counted.append(_counts(weight, batch, result_type(leaves)))

        batches = Data([data] if single_batch else data, budget, visit)
        weights = joined(counted) if counted else None
        traced_penalty = None
        if penalty is not None:
            # As a model of one sample, a penalty can be given to every kernel.
            traced_penalty = functions(partial(_scalar, penalty), lambda value, _: value)
            traced_penalty.model(ONCE)
        self._passes = Passes(
            functions=traced.scaled(None if weights is None else _scale(weights)),
            penalty=traced_penalty,
            params=leaves,
            structure=structure,
            layout=Layout({name: leaf.shape for name, leaf in named.items()}),
            data=batches,
            divisor=batches.samples if reduction == "mean" else 1,
            micro_batch=micro_batch,
            memory=None if memory is None else budget,
            budget=budget,
            device=places[0],
            key=key,
            progress=progress,
            weights=weights,
        )
        self._options: dict[str, Any] = {
            "state": state,
            "weight": weight,
            "reduction": reduction,
            "micro_batch": micro_batch,
            "memory": memory,
            "progress": progress,
        }

    def __repr__(self) -> str:
        samples, size = self._passes.data.samples, self._passes.layout.size
        return f"<Objective: {samples:,} samples, {size:,} parameters>"


def _no_loss(output: Any, targets: Any) -> jax.Array:
    return jnp.zeros(len(jax.tree.leaves(targets)[0]))


def passes_of(objective: Objective, *, reads_loss: bool = True) -> Passes:
    """The objective's passes, once its losses are known to be finite if they are to be read."""
    if not isinstance(objective, Objective):
        kind = type(objective)
        raise InvalidArgument(
            f"Expected a camber.jax.Objective, not a {kind.__module__}.{kind.__name__}."
        )
    if reads_loss and objective._passes.functions.loss is _no_loss:
        raise InvalidArgument("This needs a loss, and the objective was built with loss=None.")
    if reads_loss and not is_under_jit():
        _ = objective._passes.losses
    return objective._passes


def variant(objective: Objective, params: PyTree, data: Any, **changes: Any) -> Objective:
    """The same functions and options, but for the penalty, on other parameters and data."""
    functions = objective._passes.functions
    options = {"loss": functions.loss, **objective._options, **changes}
    return Objective(functions.apply, params=params, data=data, **options)


def on_inputs(objective: Objective) -> Callable[..., Objective]:
    """Makes an objective without a loss for one batch, on the same model. It holds no data."""
    passes = objective._passes
    options = {**objective._options, "weight": None, "single_batch": True, "seed": passes.key}
    params = jax.tree.unflatten(passes.structure, passes.params)
    return partial(Objective, passes.functions.apply, None, params, **options)


def _counts(weight: Callable[[Any], jax.Array], batch: Batch, dtype: Any) -> jax.Array:
    counts = jnp.asarray(weight(batch.targets))
    if counts.shape != (batch.size,):
        raise CamberError(
            f"weight(targets) must return one value per sample, of shape ({batch.size},), but it "
            f"returned shape {counts.shape}. Sum a mask over its other axes."
        )
    return untyped(counts).astype(dtype)


def _scale(weights: jax.Array) -> jax.Array:
    """What makes the mean of the samples' losses a mean over their terms."""
    total = weights.sum()
    if not is_traced(total) and not (0 < total < jnp.inf and weights.min() >= 0):
        raise CamberError("The weights must be finite and at least 0, and not all zero.")
    return len(weights) / total


def _key(seed: Any) -> jax.Array | None:
    if seed is None and is_under_jit():
        return None
    if seed is None:
        return jax.random.fold_in(jax.random.key(secrets.randbits(31)), secrets.randbits(31))
    if isinstance(seed, Integral):
        return jax.random.key(int(seed))
    shape, dtype = getattr(seed, "shape", None), getattr(seed, "dtype", float)
    if shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.clone(seed)
    if shape == () and jnp.issubdtype(dtype, jnp.integer):
        return jax.random.key(seed)
    if shape == (2,) and dtype == jnp.uint32:
        return jax.random.wrap_key_data(seed)
    raise InvalidArgument(f"seed must be None, an integer or one JAX key, not {seed!r}.")


def _scalar(penalty: Callable[[PyTree], jax.Array], params: PyTree, inputs: None) -> jax.Array:
    value = jnp.asarray(penalty(params))
    if value.shape != ():
        raise CamberError(f"penalty must return a scalar, not shape {value.shape}.")
    return value
