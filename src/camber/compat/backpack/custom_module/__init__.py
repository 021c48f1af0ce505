"""Operations as modules. BackPACK needs them; here plain code works as well."""

from camber.compat.backpack.custom_module import (
    branching,
    pad,
    permute,
    reduce_tuple,
    scale_module,
    slicing,
)

__all__ = ["branching", "pad", "permute", "reduce_tuple", "scale_module", "slicing"]
