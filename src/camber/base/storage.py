"""Nested values in a safetensors file. Nothing in a file is ever executed.

The arrays are the file's tensors. Its metadata holds `format` ("camber"), `version`, and
`content`: a JSON tree that says how the arrays and plain values fit together. A tree too long
for the metadata is stored as a tensor of bytes named `content`.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from array_api_compat import is_jax_array, is_torch_array
from safetensors import SafetensorError, safe_open

from camber.base.errors import CamberError, InvalidArgument
from camber.base.files import replace_file

VERSION = 3

_LONGEST_TREE = 2**24  # in the metadata: safetensors refuses a header of more than 100 MB

_CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
}  # fmt: skip
_NAMES = {code: name for name, code in _CODES.items()}


class Codec(NamedTuple):
    """How a class is stored: as a dict of values that can be stored themselves.

    Its `kind` is the class or, so that it need not be imported, its full name.
    """

    kind: type | str
    to_fields: Callable[[Any], dict[str, Any]]
    from_fields: Callable[..., Any]


def write(
    path: str | os.PathLike[str], value: Any, codecs: Mapping[str, Codec] | None = None
) -> None:
    """Store a value. The path holds the old file or the whole new one, whatever happens."""
    content, arrays = _contents(value, codecs or {})
    # A file says the oldest format that can describe it, so that older versions can read it.
    metadata = {"format": "camber", "version": "2", "content": content}
    if len(content) > _LONGEST_TREE:
        metadata = {"format": "camber", "version": "3"}
        arrays["content"] = np.frombuffer(content.encode(), dtype=np.uint8)
    header: dict[str, Any] = {"__metadata__": metadata}
    # The widest types come first, so that every tensor is aligned.
    order, offset = sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize), 0
    for key, array in order:
        end = offset + math.prod(array.shape) * array.dtype.itemsize
        code, shape = _CODES[_dtype_name(array)], list(array.shape)
        header[key] = {"dtype": code, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def write_file(file: BinaryIO) -> None:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in order:
            file.write(_bytes(array).data)

    try:
        replace_file(Path(os.path.realpath(path)), write_file, _metadata)
    except OSError as error:
        raise CamberError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    except SafetensorError as error:
        raise CamberError(
            f"A safetensors file cannot hold these {len(arrays):,} arrays ({error}). Stack them "
            "into fewer."
        ) from error


def _contents(value: Any, codecs: Mapping[str, Codec]) -> tuple[str, dict[str, Any]]:
    """A value's JSON tree, and its arrays by key. It refuses what `read` could not rebuild."""
    found: dict[int, tuple[str, Any]] = {}
    try:
        content = json.dumps(_encode(value, found, codecs), allow_nan=False)
        arrays = dict(found.values())
        _decode(json.loads(content), lambda key, library: arrays[key], codecs)
    except RecursionError as error:
        raise InvalidArgument("The value contains itself, or is nested too deeply.") from error
    except (TypeError, ValueError) as error:
        if isinstance(error, CamberError):
            raise
        raise InvalidArgument(f"The value could not be loaded again ({error}).") from error
    return content, arrays


def map_arrays(value: Any, function: Callable[[Any], Any], codecs: Mapping[str, Codec]) -> Any:
    """A copy of a value that can be stored, with `function(array)` in place of each array."""
    found: dict[int, tuple[str, Any]] = {}
    tree = _encode(value, found, codecs)
    arrays = {key: function(array) for key, array in found.values()}
    return _decode(tree, lambda key, library: arrays[key], codecs)


def _metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """A file's metadata, after the safetensors library has checked its header and its length."""
    with safe_open(os.fspath(path), framework="numpy") as checked:
        return checked.metadata() or {}


def read(path: str | os.PathLike[str], codecs: Mapping[str, Codec] | None = None) -> Any:
    """The value that `write` stored."""
    try:
        with open(path, "rb") as file:
            metadata = _metadata(path)
            _check_format(path, metadata)
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))

            @cache  # an array that was stored once for several places is shared again
            def fetch(key: str, library: str) -> Any:
                start, end = header[key]["data_offsets"]
                file.seek(8 + length + start)
                data = np.fromfile(file, dtype=np.uint8, count=end - start)
                return _array(data, _NAMES[header[key]["dtype"]], header[key]["shape"], library)

            content = metadata.get("content") or fetch("content", "numpy").tobytes()
            return _decode(json.loads(content), fetch, codecs or {})
    except OSError as error:
        raise CamberError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise CamberError(
            f"{path} is truncated, or is not a safetensors file ({error}). Only what camber.save "
            "wrote can be loaded; save or copy it again."
        ) from error
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise CamberError(f"{path} is damaged ({error!r}). Save or copy it again.") from error


def _check_format(path: object, metadata: dict[str, str]) -> None:
    if metadata.get("format") != "camber":
        raise CamberError(
            f"{path} is a safetensors file, but camber.save did not write it. "
            "Read it with the safetensors library."
        )
    if int(metadata["version"]) > VERSION:
        raise CamberError(
            f"{path} has format {metadata['version']}, which is newer than format {VERSION} of "
            "this camber. Upgrade camber."
        )


def _encode(value: Any, arrays: dict[int, tuple[str, Any]], codecs: Mapping[str, Codec]) -> Any:
    """A value as a JSON tree. Each array is added to `arrays` under its id, with its key."""

    def nested(item: Any) -> Any:
        return _encode(item, arrays, codecs)

    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "text": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if library := _library(value):
        if _dtype_name(value) not in _CODES:
            raise InvalidArgument(f"Arrays of {value.dtype} cannot be saved. Use a real type.")
        if hasattr(value, "device_mesh"):
            raise InvalidArgument(
                "A sharded tensor cannot be saved here. Use torch.distributed.checkpoint, or save "
                "its full_tensor() on one rank."
            )
        if isinstance(value, np.ma.MaskedArray):
            raise InvalidArgument("A masked array would lose its mask. Save .data and .mask.")
        key, _ = arrays.setdefault(id(value), (str(len(arrays)), value))
        return {"type": "array", "library": library, "key": key}
    for tag, codec in codecs.items():
        if codec.kind in (type(value), f"{type(value).__module__}.{type(value).__qualname__}"):
            fields = {name: nested(field) for name, field in codec.to_fields(value).items()}
            return {"type": tag, "fields": fields}
    if isinstance(value, Mapping):
        return {"type": "dict", "items": [[nested(k), nested(v)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {"type": kind, "items": [nested(item) for item in value]}
    raise InvalidArgument(
        f"A {type(value).__name__} cannot be saved. Save arrays, results, Kronecker operators, or "
        "dicts, lists and tuples of those; for another operator, its to_dense() or its eigh."
    )


def _decode(node: Any, fetch: Callable[[str, str], Any], codecs: Mapping[str, Codec]) -> Any:
    def nested(item: Any) -> Any:
        return _decode(item, fetch, codecs)

    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "float":
            return float(node["text"])
        case "array":
            return fetch(node["key"], node["library"])
        case "dict":
            return {nested(key): nested(item) for key, item in node["items"]}
        case "list":
            return [nested(item) for item in node["items"]]
        case "tuple":
            return tuple(nested(item) for item in node["items"])
        case tag if tag in codecs:
            return codecs[tag].from_fields(**{k: nested(v) for k, v in node["fields"].items()})
    raise CamberError(
        f"The file holds a value of type {node['type']!r}, which is not expected here. Check the "
        "path, or upgrade camber if a newer one wrote it."
    )


def _library(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        return "numpy"
    return "torch" if is_torch_array(value) else "jax" if is_jax_array(value) else None


def _dtype_name(array: Any) -> str:
    return getattr(array.dtype, "name", str(array.dtype).removeprefix("torch."))


def _bytes(array: Any) -> np.ndarray:
    """The entries of an array as little-endian bytes, in row-major order."""
    if is_torch_array(array):
        array = array.detach().cpu().to_dense().resolve_neg()
        if _dtype_name(array) == "bfloat16":  # which NumPy lacks
            array = array.view(import_module("torch").int16)
        array = array.numpy()
    array = np.asarray(array)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _array(data: np.ndarray, dtype: str, shape: list[int], library: str) -> Any:
    if library == "torch":
        torch = _require("torch")
        plain = data.view("int16" if dtype == "bfloat16" else dtype).reshape(shape)
        return torch.from_numpy(plain).view(getattr(torch, dtype))
    array = data.view(_require("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)
    if library == "numpy":
        return array.reshape(shape)
    if library != "jax":
        raise ValueError(f"unknown array library {library}")
    result = _require("jax.numpy").asarray(array.reshape(shape))
    if result.dtype != array.dtype:
        raise CamberError(
            f"The file holds JAX arrays of {dtype}, which JAX would cut to 32 bits. First call "
            'jax.config.update("jax_enable_x64", True).'
        )
    return result


def _require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise CamberError(f"The file holds arrays that need {package}. Install it.") from error
