"""Preconditioning with Kronecker factors, and KFAC as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from camber.base.errors import InvalidArgument, require_count
from camber.base.float32 import in_full_float32
from camber.base.quantities import KFAC, KFLR
from camber.jax.collection import collect
from camber.jax.kronecker.eigenbasis import decomposed, to_matrices
from camber.jax.meshes import sharded_like, untyped
from camber.jax.objective import Objective, passes_of, variant
from camber.jax.trees import Leaves, PyTree, is_under_jit
from camber.linalg.kronecker import KroneckerOperator

_DEFAULT = KFAC()


class KFACState(NamedTuple):
    """It holds only arrays, so any checkpointing library can store it.

    Attributes:
        count: The number of updates so far.
        key: The data of the key from which each update's Monte-Carlo samples follow.
        factors: The moving averages of the Kronecker factors.
        decomposed: The factors at the last refresh, with their eigenvalues and eigenvectors.
    """

    count: jax.Array  # type: ignore[assignment]
    key: jax.Array
    factors: Leaves
    decomposed: Leaves


def kfac(
    objective: Objective,
    damping: Any = 1e-2,
    *,
    curvature: KFAC | KFLR = _DEFAULT,
    decay: float = 0.95,
    every: int = 10,
) -> Any:
    """An optax transformation that multiplies gradients by (K + damping · I)⁻¹.

    K is a moving average of Kronecker factors (Martens and Grosse 2015). Chain it in front of a
    momentum and a learning rate. Its `update(gradients, state, params, batch=batch)` takes the
    factors of that batch, and `model_state=` for an objective with `state`. It works under `jit`.

    Args:
        objective: On an example batch. It gives the functions, the options and the seed.
        damping: A positive number, or a schedule: a function of the number of updates.
        curvature: `KFAC()` or `KFLR()`, with any of their options.
        decay: The weight of the past in the moving average. Until that is reached, all batches so
            far have equal weights.
        every: The factors are decomposed in each of the first `every` updates, and then once in
            that many.
    """
    import optax  # It is optional.

    if not isinstance(curvature, KFAC | KFLR):
        raise InvalidArgument(
            f"curvature must be camber.KFAC() or camber.KFLR(), not {curvature!r}."
        )
    if not callable(damping) and not 0 < damping < float("inf"):
        raise InvalidArgument(f"damping must be positive, not {damping!r}.")
    if not 0 <= decay <= 1:
        raise InvalidArgument(f"decay must lie between 0 and 1, not {decay!r}.")
    require_count("every", every)
    passes = passes_of(objective)
    example = jax.eval_shape(lambda: collect(objective, curvature))
    with_bases = jax.eval_shape(decomposed, example)
    plain, full = jax.tree.structure(example), jax.tree.structure(with_bases)

    def init(params: PyTree) -> KFACState:
        zeros = (
            [jnp.zeros(x.shape, x.dtype) for x in jax.tree.leaves(K)] for K in (example, with_bases)
        )
        key = jax.random.key_data(passes.key_for(getattr(curvature, "samples", 1)))
        return KFACState(jnp.zeros((), jnp.int32), key, *zeros)

    @in_full_float32
    def update(
        updates: PyTree,
        state: KFACState,
        params: PyTree = None,
        *,
        batch: Any = None,
        model_state: PyTree = None,
        **others: Any,
    ) -> tuple[PyTree, KFACState]:
        needs_state = passes.functions.state is not None
        if params is None or batch is None or needs_state != (model_state is not None):
            more = ", model_state=…" if needs_state else ""
            raise InvalidArgument(f"Call update(gradients, state, params, batch=batch{more}).")
        seed = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.count)
        current = variant(objective, params, batch, single_batch=True, state=model_state, seed=seed)
        new, structure = jax.tree.flatten(collect(current, curvature))
        if (structure, jax.tree.structure(updates)) != (plain, passes.structure):
            raise InvalidArgument(
                "The parameters, or the way in which this batch uses them, differ from those of "
                "the objective that kfac was given."
            )
        past = jnp.minimum(decay, state.count / (state.count + 1)).astype(passes.dtype)
        factors = [past * a + (1 - past) * b for a, b in zip(state.factors, new, strict=True)]
        held = jax.lax.cond(
            (state.count < every) | (state.count % every == 0),
            lambda: jax.tree.leaves(decomposed(jax.tree.unflatten(plain, factors))),
            lambda: state.decomposed,
        )
        shift = damping(state.count) if callable(damping) else damping
        solved = precondition(jax.tree.unflatten(full, held), updates, shift)
        return solved, KFACState(optax.safe_increment(state.count), state.key, factors, held)

    return optax.GradientTransformationExtraArgs(init, update)


@in_full_float32
def precondition(K: KroneckerOperator, vector: PyTree, damping: Any) -> PyTree:
    """(K + damping · I)⁻¹ times a pytree like the parameters, as such a pytree.

    Unlike `K.inverse`, it works under `jit`, and so cannot refuse a singular matrix.
    """
    if not isinstance(K, KroneckerOperator):
        raise InvalidArgument(f"K must be the result of a Kronecker quantity, not {K!r}.")
    gradients, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, vector))
    # JAX sorts the keys of a dict by dotted path, which may not be the order of the parameters.
    is_named = isinstance(vector, dict) and vector.keys() == K.layout.shapes.keys()
    gradients = [jnp.asarray(vector[name]) for name in K.layout.shapes] if is_named else gradients
    shapes, expected = [x.shape for x in gradients], list(K.layout.shapes.values())
    if shapes != expected:
        raise InvalidArgument(f"The pytree has shapes {shapes}; the parameters have {expected}.")
    # Under `jit` the eigenvectors are traced, and must not stay in the caller's operator.
    K = decomposed(jax.tree.map(lambda x: x, K) if is_under_jit() else K)
    whole = [untyped(x).astype(K.dtype) for x in gradients]
    results = {
        name: jnp.zeros(x.size, K.dtype) for name, x in zip(K.layout.shapes, whole, strict=True)
    }
    for block in K.parts:
        rotated = block.to_eigenbasis(to_matrices(K, block, whole, ()))
        solved = block.from_eigenbasis(rotated / (block.spectrum() + damping)).astype(K.dtype)
        for run, part in zip(block.runs, block.from_matrices(solved), strict=True):
            results[run.name] = results[run.name].at[run.start : run.stop].set(part)
    pairs = zip(results.values(), gradients, strict=True)
    leaves = [sharded_like(x.reshape(like.shape).astype(like.dtype), like) for x, like in pairs]
    if is_named:
        return dict(zip(results, leaves, strict=True))
    return jax.tree.unflatten(structure, leaves)
