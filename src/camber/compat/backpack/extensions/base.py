"""What all extensions share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import index
from typing import Any

from torch import nn

from camber.base.errors import InvalidArgument, require_count
from camber.compat.backpack.backward_pass import BackwardPass
from camber.quantities.reducer import Reducer

Conclusion = Callable[[], dict[str, Any]]
"""Gives the results by parameter name, once the pass has fed its reducers."""


class BackpropExtension(ABC):
    """The base of the extensions.

    Attributes:
        savefield: The attribute of each parameter that gets the result.
    """

    keeps_graph = False

    def __init__(
        self,
        savefield: str,
        *,
        subsampling: Sequence[int] | None = None,
        mc_samples: int | None = None,
    ) -> None:
        require_count("mc_samples", mc_samples, optional=True)
        self.savefield, self._mc_samples = savefield, mc_samples
        self._subsampling = None if subsampling is None else [index(i) for i in subsampling]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.savefield}>"

    @abstractmethod
    def start(self, found: BackwardPass) -> Conclusion:
        """Asks the pass for what this extension needs."""

    def get_subsampling(self) -> list[int] | None:
        """The chosen samples, or `None` for all."""
        return self._subsampling

    def get_num_mc_samples(self) -> int | None:
        """The draws for each sample, or `None` for an exact extension."""
        return self._mc_samples

    def set_module_extension(self, module: type, extension: Any, overwrite: bool = False) -> None:
        """Accepts a rule for a layer type and never calls it, as every layer works without one."""
        if not (isinstance(module, type) and issubclass(module, nn.Module)):
            raise InvalidArgument(f"module must be a subclass of nn.Module, not {module!r}.")

    def _indices(self, samples: int) -> list[int] | None:
        if self._subsampling is None:
            return None
        if not all(-samples <= i < samples for i in self._subsampling):
            raise InvalidArgument(
                f"subsampling is {self._subsampling}, but the batch has {samples} samples."
            )
        return [i % samples for i in self._subsampling]


def reduced(found: BackwardPass, reducer: Reducer) -> Conclusion:
    """The result of one of the engine's reducers, as it is."""
    found.request(reducer)
    return lambda: reducer.finalize(found.counts)
