"""Results and Kronecker operators in files."""

from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from operator import methodcaller
from os import PathLike
from typing import Any

from camber.base import storage
from camber.base.errors import InvalidArgument
from camber.base.storage import Codec
from camber.linalg.kronecker import KroneckerInverse, KroneckerOperator
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run
from camber.linalg.kronecker.factor import Factor
from camber.linalg.kronecker.root import Root
from camber.linalg.layout import Array, Layout
from camber.linalg.results import Density, Eigenpairs, Estimate, Solution


def save(path: str | PathLike[str], result: Any) -> None:
    """Write a result to a safetensors file, atomically and without pickle.

    Args:
        path: The file. One that exists is replaced once the new one is complete.
        result: An array, the result of an algorithm or of `collect`, a Kronecker operator or its
            inverse, a `Laplace` posterior, or dicts, lists and tuples of those and of plain
            numbers and strings.
    """
    if not isinstance(path, str | PathLike):
        raise InvalidArgument(f"The path comes first in save, not a {type(path).__name__}.")
    storage.write(path, result, _CODECS)


def load(path: str | PathLike[str]) -> Any:
    """Read what `save` wrote. Nothing in the file is executed.

    Arrays return in their own library and dtype: PyTorch's on the CPU, JAX's on its default
    device. A truncated, foreign or newer file is refused.
    """
    return storage.read(path, _CODECS)


def map_arrays(result: Any, function: Callable[[Array], Array]) -> Any:
    """A copy of what `save` takes, with `function(array)` in place of each array."""
    return storage.map_arrays(result, function, _CODECS)


def _posterior(**fields: Any) -> Any:
    """A posterior is of a higher layer, which is loaded only for a file that holds one."""
    return import_module("camber").Laplace.from_fields(**fields)


def _stored(factor: Factor) -> Array | Root:
    root = factor.unchanged_root()
    return factor.array if root is None else Root(root.rows, root.weight)  # not a subclass


def _kronecker_fields(K: KroneckerOperator) -> dict[str, Any]:
    blocks = [
        {
            "run": asdict(part.run),
            "bias": part.bias and asdict(part.bias),
            "arrangement": part.arrangement and asdict(part.arrangement),
            "output": _stored(part.output),
            "input": part.input and _stored(part.input),
            "eigenvalues": part.eigenvalues,
            # Refitted eigenvalues belong to these very bases, and another decomposition may
            # choose others where a factor has a repeated eigenvalue.
            "bases": None if part.eigenvalues is None else [side.eigen for side in part.sides],
        }
        for part in K.parts
    ]
    return {"shapes": K.layout.shapes, "blocks": blocks}


def _kronecker(shapes: dict[str, Any], blocks: list[dict[str, Any]]) -> KroneckerOperator:
    parts = []
    for block in blocks:
        part = KroneckerBlock(
            Run(**block["run"]),
            block["output"],
            block["input"],
            arrangement=block["arrangement"] and Arrangement(**block["arrangement"]),
            bias=block["bias"] and Run(**block["bias"]),
        )
        parts.append(
            part if block["eigenvalues"] is None else part.with_eigenvalues(block["eigenvalues"])
        )
    K = KroneckerOperator(Layout(shapes), parts)
    for part, block in zip(K.parts, blocks, strict=True):
        for side, decomposition in zip(part.sides, block["bases"] or (), strict=False):
            side.eigen = decomposition
    return K


# The tags and the names of the fields are the file format. They never change.
_CODECS = {
    "eigenpairs": Codec(Eigenpairs, vars, Eigenpairs),
    "estimate": Codec(Estimate, vars, Estimate),
    "density": Codec(Density, vars, Density),
    "solution": Codec(Solution, vars, Solution),
    "root": Codec(Root, vars, Root),
    "kronecker": Codec(KroneckerOperator, _kronecker_fields, _kronecker),
    "inverse": Codec(KroneckerInverse, KroneckerInverse.fields, KroneckerInverse.from_fields),
    "laplace": Codec("camber.laplace.laplace.Laplace", methodcaller("fields"), _posterior),
}
