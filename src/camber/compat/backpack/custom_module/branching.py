"""Branches that share an input."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from camber.base.errors import InvalidArgument


class Branches(nn.Module):
    """The outputs of all children for one input."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)

    def forward(self, input: Tensor) -> tuple[Any, ...]:
        named = self.named_modules(remove_duplicate=False)  # One module may be several branches.
        return tuple(branch(input) for name, branch in named if name and "." not in name)


class SumModule(nn.Module):
    """The sum of tensors of one shape."""

    def forward(self, *input: Tensor) -> Tensor:
        shapes = [tuple(term.shape) for term in input]
        if len(set(shapes)) != 1:
            raise InvalidArgument(f"SumModule adds tensors of one shape, not {shapes}.")
        return sum(input[1:], input[0])


class Parallel(nn.Module):
    """Feeds one input to several branches and merges their outputs.

    Args:
        *args: The branches, or one ordered dict of them.
        merge_module: It is called with all outputs. Default: their sum.
    """

    def __init__(self, *args: Any, merge_module: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = Branches(*args)
        self.merge = SumModule() if merge_module is None else merge_module

    def forward(self, input: Tensor) -> Tensor:
        return self.merge(*self.branch(input))
