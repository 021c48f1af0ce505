"""From a flat vector to tensors shaped like parameters."""

from collections.abc import Iterable

from torch import Tensor

from camber.base.errors import InvalidArgument


def vector_to_parameter_list(vec: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Cuts a (P,) vector into detached views, one shaped like each parameter."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"vec must be a tensor, not a {type(vec).__name__}.")
    shapes = [parameter.shape for parameter in parameters]
    sizes = [shape.numel() for shape in shapes]
    if vec.numel() != sum(sizes):
        raise InvalidArgument(f"vec has {vec.numel()} entries, and the parameters {sum(sizes)}.")
    return [part.view(shape) for part, shape in zip(vec.detach().split(sizes), shapes, strict=True)]
