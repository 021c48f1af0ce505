"""What all extensions share."""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any, Self

from torch import nn

from camber.base.errors import CamberError, InvalidArgument, require_count
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.differentiable import differentiable, refusing
from camber.quantities.reducer import Reducer

Conclusion = Callable[[], dict[str, Any]]
"""Gives the results by parameter name, once the pass has fed its reducers."""


class BackpropExtension:
    """The base of the extensions, for `isinstance`. New extensions cannot be built on it.

    Attributes:
        savefield: The attribute of each parameter that gets the result.
    """

    keeps_graph = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls.start is BackpropExtension.start:
            raise CamberError(
                f"{cls.__name__} would need a rule for each type of layer, and camber calls no "
                "such rules. Compute it from other extensions' results, in an `extension_hook`."
            )
        return super().__new__(cls)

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

    def start(self, found: BackwardPass) -> Conclusion:
        """Asks the pass for what this extension needs."""
        raise NotImplementedError

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        """The `results` once more, computed with differentiable operations.

        A parameter that is left out has a constant result. For a result that cannot be
        differentiated the entry is a string that says why, or a `CamberError` does so for all.
        """
        raise CamberError("camber has no differentiable formula for it.")

    def with_graphs(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        """The results as `create_graph=True` asks for them. See `differentiable`."""
        try:
            if found.variable_cotangents:
                raise CamberError("The `gradient` that backward() was given requires grad.")
            with found.differentiating_twice():
                formulas = self.formulas(found, results)
        except CamberError as error:
            formulas = dict.fromkeys(results, str(error))

        def attach(value: Any, formula: Any) -> Any:
            if isinstance(value, list):
                parts = [formula] * len(value) if isinstance(formula, str) else formula
                return list(map(attach, value, parts))
            if isinstance(formula, str):
                return refusing(value, found, self.savefield, formula)
            return differentiable(value, formula, found, self.savefield)

        return {name: attach(value, formulas.get(name, value)) for name, value in results.items()}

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
