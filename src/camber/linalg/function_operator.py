"""A user's own product as an operator."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj, is_torch_array

from camber.base.autocast import callers_autocast
from camber.base.errors import CamberError, InvalidArgument, require_count
from camber.linalg.arrays import convert, detached, device as device_of, epsilon
from camber.linalg.derivatives import (
    first_order_only,
    is_tracked,
    require_library,
    with_derivative,
)
from camber.linalg.layout import Array
from camber.linalg.operator import Operator

Function = Callable[[Array], Array]


class FunctionOperator(Operator):
    """An operator whose products are functions, on arrays of the same kind as `like`."""

    def __init__(
        self,
        matvec: Function,
        shape: tuple[int, int],
        like: Array,
        *,
        symmetric: bool = True,
        matmat: Function | None = None,
        rmatvec: Function | None = None,
    ) -> None:
        xp = array_namespace(like)
        super().__init__(shape, like.dtype, device_of(like), xp, symmetric=symmetric)
        self._matvec, self._batched, self._rmatvec = matvec, matmat, rmatvec
        self._returned_eps = 0.0

    @property
    def product_eps(self) -> float:
        # Under autocast, for example, the function returns a coarser type than it is given.
        return max(super().product_eps, self._returned_eps)

    def _matmat(self, V: Array) -> Array:
        if is_torch_array(V) and is_tracked(V):
            return _differentiable(self._matmat, self._rmatmat, V)
        if self._batched is not None and V.shape[1] > 1:
            return self._call(self._batched, V, (self.shape[0], V.shape[1]))
        return self._by_column(self._matvec, V, self.shape[0])

    def _with_graph(self) -> Operator:
        return self

    def _rmatmat(self, U: Array) -> Array:
        if self.symmetric or self._rmatvec is None:
            return super()._rmatmat(U)
        if is_torch_array(U) and is_tracked(U):
            return _differentiable(self._rmatmat, self._matmat, U)
        return self._by_column(self._rmatvec, U, self.shape[1])

    def _by_column(self, function: Function, V: Array, size: int) -> Array:
        products = (self._call(function, V[:, i], (size,)) for i in range(V.shape[1]))
        # Each is copied at once, as the function may write its next product to the same buffer.
        return self.xp.concat([self.xp.stack([product]) for product in products]).T

    def _call(self, function: Function, argument: Array, shape: tuple[int, ...]) -> Array:
        # A contiguous copy: the function may take views of its argument, or overwrite it.
        argument = self.xp.stack([argument])[0]
        with callers_autocast():
            result = function(argument)
        if not is_array_api_obj(result) or tuple(result.shape) != shape:
            found = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else type(result)
            raise CamberError(f"The function must return an array of shape {shape}, not {found}.")
        require_library("The function's result", result, self.xp)
        if "float" in str(result.dtype):
            rounding = epsilon(array_namespace(result), result.dtype)
            self._returned_eps = max(self._returned_eps, rounding)
        return convert(result, self.xp, self.dtype, self.device)

    def _describe(self) -> str:
        return f"as_operator({getattr(self._matvec, '__name__', '…')})"


def _differentiable(multiply: Function, transposed: Function, V: Array) -> Array:
    """A product whose gradient in V comes from the transpose.

    Autograd cannot be trusted to follow the user's function: one that calls `autograd.grad` or
    NumPy drops the gradient of some or all of its terms.
    """
    product = multiply(detached(V))
    connected = with_derivative(product, V, multiply, transposed)
    if not is_tracked(product):
        return connected
    # The function reads other tensors that require grad, and their gradient has lost sight of V.
    return first_order_only(connected, "The product of a function that reads trainable tensors")


def as_operator(
    matvec: Function,
    size: int | tuple[int, int],
    *,
    dtype: Any = None,
    device: Any = None,
    symmetric: bool = True,
    matmat: Function | None = None,
    rmatvec: Function | None = None,
) -> Operator:
    """An operator from a function that multiplies by it.

    Args:
        matvec: Takes one flat (P,) vector and returns the product.
        size: P, or the numbers of rows and columns.
        dtype: It decides the library: `torch.float32`, `numpy.float32` or `jax.numpy.float32`.
            Default: PyTorch's default type if PyTorch is loaded, else that of JAX or NumPy.
        device: Where the vectors are. A JAX device makes it a JAX operator.
        symmetric: Whether it equals its transpose. Most algorithms need that.
        matmat: Multiplies a (P, k) matrix, where that is faster than k calls of `matvec`.
        rmatvec: Multiplies by the transpose, for an operator that is not symmetric. In PyTorch
            the gradient of `A @ v` in v needs it too.
    """
    if not callable(matvec):
        raise InvalidArgument(
            f"matvec must be a function, not a {type(matvec).__name__}. The algorithms take a "
            "dense matrix as it is."
        )
    rows, columns = size if isinstance(size, tuple) and len(size) == 2 else (size, size)
    require_count("size", rows)
    require_count("size", columns)
    if symmetric and rows != columns:
        raise InvalidArgument(f"A {rows} × {columns} operator needs symmetric=False.")
    like = _empty(dtype, device)
    if "float" not in str(like.dtype):
        raise InvalidArgument(f"dtype must be a real floating-point type, not {dtype}.")
    return FunctionOperator(
        matvec, (rows, columns), like, symmetric=symmetric, matmat=matmat, rmatvec=rmatvec
    )


def _empty(dtype: Any, device: Any) -> Array:
    """An empty array of the library that a dtype and a device stand for."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    on_jax = jax is not None and (
        isinstance(device, jax.Device) or type(dtype) is type(jax.numpy.float32)
    )
    if torch is not None and not on_jax and (dtype is None or isinstance(dtype, torch.dtype)):
        return torch.empty(0, dtype=dtype, device=device)
    if jax is not None and (on_jax or dtype is None):
        return jax.numpy.empty(0, dtype=dtype, device=device)
    return np.empty(0, dtype=dtype, device=device)
