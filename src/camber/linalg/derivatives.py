"""Keeps autograd's gradients through operators and algorithms, or refuses them by name.

An array is *tracked* if a derivative may be taken through it: a PyTorch tensor that requires grad
or carries a forward-mode tangent, or a JAX tracer. The algorithms iterate on untracked values, and
connect their result to the tracked inputs afterwards, with the functions here.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

from array_api_compat import array_namespace, is_torch_array

from camber.base.errors import CamberError, InvalidArgument
from camber.linalg.arrays import convert, detached, finite_scalar
from camber.linalg.layout import Array

LinearMap = Callable[[Array], Array]
Scalar = Any  # a float, or a tracked 0-d array


def is_tracked(value: Any) -> bool:
    """Whether operations on `value` are being recorded for differentiation."""
    if is_torch_array(value):
        torch = sys.modules["torch"]
        if value.requires_grad and torch.is_grad_enabled():
            return True
        return torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    return _is_tracer(value)


def _is_tracer(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def constant(value: Any) -> Any:
    """The same values, with no derivative in either framework."""
    return sys.modules["jax"].lax.stop_gradient(value) if _is_tracer(value) else detached(value)


def require_library(name: str, array: Array, xp: Any) -> None:
    """Refuses a tracked array that would lose its gradient by conversion to the library `xp`."""
    if is_tracked(array) and array_namespace(array) is not xp:
        raise InvalidArgument(
            f"{name} is being differentiated, but the operator belongs to another array library, "
            "which cannot pass the gradient on. Detach it, or use one library for both."
        )


def require_not_traced(label: str, *values: Any) -> None:
    """Refuses JAX tracers in an algorithm whose steps depend on the values."""
    if any(map(_is_tracer, values)):
        raise CamberError(
            f"{label} cannot run under jax.grad or jax.jit, as its steps depend on the values. "
            "Call it outside, or apply jax.lax.stop_gradient to its inputs."
        )


def scalar(name: str, value: Any, xp: Any, dtype: Any, device: Any) -> Scalar:
    """A finite real number as a float, or as a 0-d array of the given kind if it is tracked."""
    number = finite_scalar(name, constant(value))
    if not is_tracked(value):
        return number
    require_library(name, value, xp)
    # The sum is a copy, so an optimizer's later update of `value` does not change the operator.
    return convert(value, xp, dtype, device) + 0


def is_exactly(value: Scalar, number: float) -> bool:
    """Whether a scalar is this plain number. An array never is, as it may need a gradient."""
    return isinstance(value, int | float) and value == number


def with_gradient_of(value: Array, expression: Array) -> Array:
    """`value`, with the derivatives of an `expression` that equals it up to rounding."""
    return value + (expression - constant(expression))


def with_derivative(value: Array, source: Array, jvp: LinearMap, vjp: LinearMap) -> Array:
    """A PyTorch tensor `value` that was computed from the detached `source`, connected to it again.

    Args:
        jvp: Multiplies a change of `source` by the Jacobian.
        vjp: Multiplies a gradient for `value` by the Jacobian's transpose.
    """
    return value + _zero_function().apply(source, detached(value), jvp, vjp)


def differentiable_product(multiply: LinearMap, transposed: LinearMap, V: Array) -> Array:
    """`multiply(V)`, with derivatives of any order in V, for products that take no tracked array.

    Args:
        transposed: The product with the transposed matrix.
    """
    product = multiply(detached(V))
    if not is_tracked(V):
        return product
    jvp = partial(differentiable_product, multiply, transposed)
    return with_derivative(product, V, jvp, partial(differentiable_product, transposed, multiply))


def refusing_gradient(value: Array, source: Array, message: str) -> Array:
    """`value`, made to raise `message` if it is differentiated in what `source` depends on."""

    def refuse(_: Array) -> NoReturn:
        raise CamberError(message)

    return with_derivative(value, source, refuse, refuse)


def first_order_only(value: Array, label: str) -> Array:
    """A tracked PyTorch tensor whose graph is right for first derivatives, and for no others."""

    def vjp(gradient: Array) -> Array:
        # Under create_graph=True the gradient may be used as it is, but not differentiated.
        if not is_tracked(value):
            return gradient
        message = f"{label} has first derivatives only. For higher ones, work with to_dense()."
        return refusing_gradient(gradient, value, message)

    return with_derivative(detached(value), value, lambda tangent: tangent, vjp)


@cache
def _zero_function() -> Any:
    """An autograd function whose value is zero, and whose derivative is given by two maps.

    It is defined on first use, because this package must not import PyTorch.
    """
    torch: Any = sys.modules["torch"]

    class Zero(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(source: Array, like: Array, jvp: LinearMap, vjp: LinearMap) -> Array:
            return torch.zeros_like(like)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple, output: Array) -> None:
            ctx.forward_map, ctx.backward_map = inputs[2:]

        @staticmethod
        def backward(ctx: Any, gradient: Array) -> tuple:
            return ctx.backward_map(gradient), None, None, None

        @staticmethod
        def jvp(ctx: Any, tangent: Array, *_: Any) -> Array:
            return ctx.forward_map(tangent)

    return Zero
