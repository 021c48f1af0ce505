"""The `outputs` of a prediction."""

from numbers import Integral
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from camber.base.errors import InvalidArgument
from camber.linalg.arrays import to_numpy


def places_of(outputs: Any, shape: tuple[int, ...], axis: int) -> dict[int, np.ndarray]:
    """The chosen places on the `axis`; or, with a tuple, on each axis after the samples'.

    The last axis comes first. A single number gives a 0-d array, which drops its axis.
    """
    indices = dict(enumerate(outputs, 1)) if isinstance(outputs, tuple) else {axis: outputs}
    if len(shape) < 2 or max(indices, default=0) >= len(shape):
        raise InvalidArgument(
            f"outputs={outputs!r} does not fit an output of shape {shape}. A tuple "
            "has one index for each axis after that of the samples."
        )
    found = {}
    for dim in sorted(indices, reverse=True):
        size, index = shape[dim], indices[dim]
        try:
            places = np.arange(size)[to_numpy(index) if is_array_api_obj(index) else index]
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidArgument(
                f"outputs does not fit an axis of size {size}: {error}"
            ) from error
        if places.ndim > 1 or not places.size:
            raise InvalidArgument("Each index in outputs must be a number, a slice or a full list.")
        found[dim] = np.array(places)
    return found


def axis_after(outputs: Any, axis: int, ndim: int) -> int | None:
    """Where the classes are in the `ndim` axes that a choice leaves, if they still are there."""

    def is_one(index: Any) -> bool:
        return isinstance(index, Integral) or getattr(index, "ndim", 1) == 0

    if not isinstance(outputs, tuple):
        return None if outputs is not None and is_one(outputs) else axis
    dropped = [dim for dim, index in enumerate(outputs, 1) if is_one(index)]
    axis %= ndim + len(dropped)
    return None if axis in dropped else axis - sum(dim < axis for dim in dropped)
