"""Operators. Any object with `size` and `apply` is one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Operator:
    """A symmetric matrix with `size` rows, known by its products.

    The solvers hand `apply` float32 vectors, unless a subclass sets the attribute `dtype`.
    """

    def __init__(self, size: Any) -> None:
        self.size = size

    def apply(self, vec: Tensor) -> Tensor:
        """The product with a (P,) vector."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(vec).")


class LambdaOperator(Operator):
    """An operator whose product is the function `apply_fn`."""

    def __init__(self, apply_fn: Callable[[Tensor], Tensor], size: Any) -> None:
        super().__init__(size)
        self.apply_fn = apply_fn

    def apply(self, vec: Tensor) -> Tensor:
        return self.apply_fn(vec)
