"""The few things that the array API leaves to each library."""

import math
from numbers import Real
from typing import Any

import numpy as np
from array_api_compat import (
    array_namespace,
    device as own_device,
    is_array_api_obj,
    is_torch_array,
    is_torch_namespace,
    to_device,
)

from camber.base.errors import InvalidArgument
from camber.linalg.layout import Array


def itemsize(dtype: Any) -> int:
    """Bytes of one entry."""
    size = getattr(dtype, "itemsize", None)
    return size if isinstance(size, int) else np.dtype(dtype).itemsize


def working_dtype(xp: Any, dtype: Any) -> Any:
    """The type that sums are kept in: float32 at least."""
    return dtype if itemsize(dtype) >= 4 else xp.float32


def epsilon(xp: Any, dtype: Any) -> float:
    """The relative spacing of a floating-point type."""
    return 2.0**-7 if "bfloat16" in str(dtype) else float(xp.finfo(dtype).eps)


def detached(array: Array) -> Array:
    """The values of an array, outside any autograd graph."""
    return array.detach() if is_torch_array(array) else array


def to_numpy(array: Array) -> np.ndarray:
    """An array of any library on the host, with half precision widened."""
    if is_torch_array(array):
        array = array.detach().cpu()
        return (array.float() if "bfloat16" in str(array.dtype) else array).numpy()
    array = np.asarray(array)
    return array.astype(np.float32) if "bfloat16" in str(array.dtype) else array


def device(array: Array) -> Any:
    """Where new arrays go that meet this one. On a JAX mesh they are replicated.

    JAX gives the array's own sharding as its device, which fits no array of another shape.
    """
    place: Any = own_device(array)
    return type(place)(place.mesh, type(place.spec)()) if hasattr(place, "spec") else place


def convert(array: Array, xp: Any, dtype: Any, device: Any) -> Array:
    """A real array of any library in the given one. It is copied only if it has to be."""
    if "complex" in str(array.dtype):
        raise InvalidArgument("Complex numbers are not supported. Pass a real array.")
    if isinstance(array, np.generic) or array_namespace(array) is not xp:
        return xp.asarray(np.array(to_numpy(array)), dtype=dtype, device=device)
    if array.dtype != dtype:
        array = xp.astype(array, dtype)
    # A JAX array may be a tracer, which has no device; JAX moves its operands itself.
    return to_device(array, device) if is_torch_namespace(xp) and device is not None else array


def as_scalar(value: object) -> float | None:
    """A real number, also in a 0-d array, as a float. Anything else gives `None`."""
    array: Any = value
    in_array = is_array_api_obj(value) and array.ndim == 0 and "complex" not in str(array.dtype)
    return float(detached(value)) if in_array or isinstance(value, Real) else None


def finite_scalar(name: str, value: object) -> float:
    number = as_scalar(value)
    if number is None or not math.isfinite(number):
        raise InvalidArgument(f"{name} must be a finite real number, not {value!r}.")
    return number
