"""Pytrees of parameters as named leaves and as flat vectors."""

import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import InvalidArgument

PyTree = Any
Leaves = list[jax.Array]


def named_leaves(params: PyTree) -> dict[str, jax.Array]:
    """The leaves by dotted path, in the order of `ravel_pytree`."""
    paths = jax.tree.leaves_with_path(params)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InvalidArgument(f"Two parameters have the path {repeated[0]!r}. Rename one.")
    if not names:
        raise InvalidArgument("params holds no array.")
    leaves = {}
    for name, (_, leaf) in zip(names, paths, strict=True):
        kind = getattr(leaf, "dtype", type(leaf).__name__)
        if not isinstance(leaf, float) and not is_real(leaf):
            raise InvalidArgument(
                f"The parameter {name!r} is of type {kind}, not a real floating-point array. "
                "Take it out of params and let the function close over it."
            )
        leaves[name or "params"] = snapshot(leaf)
    return leaves


def is_real(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)


def is_traced(tree: PyTree) -> bool:
    """Whether a leaf has no value yet, as under `jit`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


_staged = jax.jit(lambda: 0)


def is_under_jit() -> bool:
    """Whether operations are being staged, so that even constants give results without values."""
    return is_traced(_staged())


def result_type(params: Leaves) -> Any:
    return jnp.promote_types(jnp.result_type(*params), jnp.float32)


def snapshot(array: Any) -> jax.Array:
    """A copy, which survives both a write to `array` and its donation to a jitted function."""
    if is_traced(array):
        return array
    with jax.ensure_compile_time_eval():
        if isinstance(array, jax.Array):
            return jax.device_put(array, may_alias=False)
        return jax.device_put(
            np.array(array) if isinstance(array, np.ndarray) else jnp.array(array)
        )


def widen(tree: PyTree) -> PyTree:
    """The tree with its half-precision leaves in float32, so that sums over them are accurate."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


def ravel(leaves: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves] or [jnp.zeros(0)])


def unravel(vector: jax.Array, like: Sequence[jax.Array]) -> Leaves:
    """A flat vector in the shapes and types of `like`."""
    parts = jnp.split(vector, list(accumulate(leaf.size for leaf in like))[:-1])
    return [x.reshape(leaf.shape).astype(leaf.dtype) for x, leaf in zip(parts, like, strict=True)]


def checksum(tree: PyTree, start: int = 0) -> int:
    """Of the bits of a tree's arrays and numbers."""
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(leaf) if isinstance(leaf, int | float | np.generic) else leaf
        if isinstance(array, jax.Array | np.ndarray):
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            content = np.asarray(jax.random.key_data(array) if is_key else array)
            start = zlib.crc32(content.tobytes(), start)
    return start


def signature(tree: PyTree) -> tuple[Any, ...]:
    """The structure, shapes and dtypes of a tree, which is all that a trace sees of it."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
