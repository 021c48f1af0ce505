"""Where each named tensor is in a flat vector."""

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from array_api_compat import array_namespace

from camber.base.errors import InvalidArgument
from camber.linalg.space import Space

Array = Any


class Layout:
    """Names and shapes, in the order of the flat vector.

    Args:
        shapes: The shape of each tensor.
        resolve: Returns the parameter names that a module or a tensor of the model stands for.
    """

    def __init__(
        self,
        shapes: Mapping[str, Iterable[int]],
        resolve: Callable[[Any], list[str] | None] | None = None,
    ) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.resolve = resolve
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.slices[name] = slice(self.size, self.size + math.prod(shape))
            self.size = self.slices[name].stop

    @property
    def space(self) -> Space:
        return Space(self.size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and list(self.shapes.items()) == list(other.shapes.items())

    def __getstate__(self) -> dict[str, Any]:
        # `resolve` refers to the model, which must not be pickled with every result.
        return {**vars(self), "resolve": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self  # it never changes, and a copy would lose `resolve`

    def select(self, selector: Any) -> "Layout":
        """The part for some names, glob patterns, modules or tensors, in this layout's order."""
        chosen = set(self._names(selector))
        if not chosen:
            raise InvalidArgument("The selection of parameters is empty.")
        return Layout({n: s for n, s in self.shapes.items() if n in chosen}, self.resolve)

    def _names(self, selector: Any) -> list[str]:
        if isinstance(selector, str) and selector in self.shapes:
            return [selector]
        resolved = self.resolve(selector) if self.resolve else None
        if isinstance(selector, str):
            resolved = [n for n in self.shapes if fnmatchcase(n, selector)] + (resolved or [])
        if resolved is None and isinstance(selector, Iterable) and not hasattr(selector, "shape"):
            return [name for item in selector for name in self._names(item)]
        names = [name for name in resolved or [] if name in self.shapes]
        if not names:
            what = (
                repr(selector) if isinstance(selector, str) else f"This {type(selector).__name__}"
            )
            known = ", ".join(list(self.shapes)[:8]) + (", …" if len(self.shapes) > 8 else "")
            raise InvalidArgument(f"{what} matches no parameter. The names are: {known}")
        return names

    def require_shapes(self, tensors: Mapping[str, Array]) -> None:
        """Refuses a dict that has not exactly these names and shapes."""
        if set(tensors) != set(self.shapes):
            missing, extra = set(self.shapes) - set(tensors), set(tensors) - set(self.shapes)
            raise InvalidArgument(
                f"The dict must hold exactly the operator's parameters. Missing: {sorted(missing)}."
                f" Unknown: {sorted(extra)}."
            )
        for name, shape in self.shapes.items():
            if tuple(tensors[name].shape) != shape:
                raise InvalidArgument(
                    f"{name} has shape {tuple(tensors[name].shape)}, not {shape}."
                )

    def flatten(self, tensors: Mapping[str, Array]) -> Array:
        """A dict with exactly these names and shapes as one (P,) vector."""
        self.require_shapes(tensors)
        xp = array_namespace(*tensors.values())
        return xp.concat([xp.reshape(tensors[name], (-1,)) for name in self.shapes])

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """A (P,) vector as a dict."""
        xp = array_namespace(vector)
        return {n: xp.reshape(vector[self.slices[n]], shape) for n, shape in self.shapes.items()}
