"""Arrays on a mesh. Whatever the types of its axes, the compiler partitions camber's kernels."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from camber.jax.trees import PyTree, is_traced
from camber.linalg.kronecker import KroneckerOperator


def _explicit_mesh(tree: PyTree) -> Any:
    """A mesh under which the arrays' shardings are part of their types, or `None`."""
    meshes = [
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)
    ]
    meshes.append(jax.sharding.get_abstract_mesh())
    return next((m for m in meshes if not m.empty and AxisType.Explicit in m.axis_types), None)


def automatically(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls a function that was traced without shardings. Use it under `jit`.

    On a mesh with explicit axes, the results are replicated.
    """
    if (mesh := _explicit_mesh(arguments)) is None:
        return function(*arguments)
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.sharding.auto_axes(function, out_sharding=everywhere)(*arguments)


def without_typed_shardings() -> AbstractContextManager[Any]:
    """A context to trace in, in which the axes of the current mesh are automatic."""
    if (mesh := _explicit_mesh(())) is None:
        return nullcontext()
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    return jax.sharding.use_abstract_mesh(automatic)


@jax.jit
def _replicated(array: jax.Array) -> jax.Array:
    return automatically(lambda x: x, array)


def untyped(array: Any) -> Any:
    """The array in a form that may be sliced and joined in any way."""
    is_split = isinstance(array, jax.Array) and any(jax.typeof(array).sharding.spec)
    return _replicated(array) if is_split else array


def device_of(tree: PyTree) -> Any:
    """Where flat vectors go: the arrays' device, or their whole mesh. `None` under `jit`."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not is_traced(x)]
    for array in arrays:
        if isinstance(array.sharding, NamedSharding):
            return NamedSharding(array.sharding.mesh, PartitionSpec())
    return min(arrays[0].devices(), key=lambda device: device.id) if arrays else None


def replicated(value: Any, device: Any) -> Any:
    """An array, a list or a dict of them, or a Kronecker operator, whole on each device of a mesh.

    Code that knows nothing of shardings can then reshape and join it. Anything else is kept.
    """
    if not isinstance(device, NamedSharding):
        return value
    if isinstance(value, Mapping):  # As a pytree, it would be sorted.
        return {name: replicated(own, device) for name, own in value.items()}
    is_ours = isinstance(value, jax.Array | list | KroneckerOperator) and all(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    )
    return jax.device_put(value, device) if is_ours else value


def sharded_like(array: jax.Array, parameter: jax.Array) -> jax.Array:
    """A result of a parameter's shape, split over the mesh as the parameter is."""
    if is_traced((array, parameter)):
        sharding = jax.typeof(parameter).sharding
        return jax.sharding.reshard(array, sharding) if any(sharding.spec) else array
    is_on_mesh = isinstance(parameter.sharding, NamedSharding)
    return jax.device_put(array, parameter.sharding) if is_on_mesh else array
