"""Reads the texts of a file: plain lines, a CSV or TSV table, a JSON array or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from camber.base.errors import CamberError
from camber.cli.arguments import FIELD
from camber.cli.table import read_column, starts_with_header

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_LINE_END = re.compile(r"\r*\n|\r")  # not `splitlines`: JSON strings may hold U+2028 and its kin
_VISIBLE = re.compile(r"\S")


class Text(NamedTuple):
    """One text, with where a person finds it in the file: `"line 3"`, or `"item 3"` of an array."""

    place: str
    text: str


def read_texts(path: Path, field: str | None = None) -> list[Text]:
    """The texts of a file that are not blank, in order.

    Args:
        field: The column or key that holds them. If it is given, the file is not plain text.
    """
    content, suffix = _decode(path), path.suffix.lower()
    name = FIELD if field is None else field
    starts_like_json = re.match(r'\s*(\[\s*)?\{\s*"', content) or (
        field is not None and re.match(r'\s*(\[\s*"|"[^\n]*"\s*\{)', content)
    )
    if not content.strip():
        texts = []
    elif suffix in _JSON_SUFFIXES or (starts_like_json and suffix not in _TABLE_SUFFIXES):
        texts = [
            Text(place, _text_of(record, name, f"{path}, {place}"))
            for place, record in _json_records(content, path)
        ]
    elif suffix in _TABLE_SUFFIXES or field is not None or starts_with_header(content, name):
        texts = [Text(f"line {line}", cell) for line, cell in read_column(content, name, path)]
    else:
        lines = enumerate(content.split("\n"), 1)
        texts = [Text(f"line {number}", line.rstrip()) for number, line in lines]
    texts = [found for found in texts if found.text.strip()]
    if not texts:
        raise CamberError(f"{path} holds no text.")
    return texts


def _decode(path: Path) -> str:
    """The file's characters, with "\\n" for every kind of line end."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise CamberError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = json.detect_encoding(raw)  # UTF-8, UTF-16 or UTF-32; it never guesses a code page
    if "\0" in raw.decode(encoding, "replace"):
        raise CamberError(
            f"{path} holds zero bytes: it is compressed, or not a text file. Save it as UTF-8."
        )
    try:
        content = raw.decode(encoding)
    except UnicodeDecodeError as error:
        before, byte = error.object[: error.start], error.object[error.start]
        line = len(_LINE_END.split(before.decode(encoding, "replace")))
        raise CamberError(
            f"{path}, line {line}, is not valid {error.encoding.upper()} (byte {byte:#04x}). "
            "Save the file as UTF-8."
        ) from error
    # Files that were joined have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
    return "\n".join(line.lstrip("\ufeff") for line in _LINE_END.split(content.rstrip("\x1a")))


def _json_records(content: str, path: Path) -> Iterator[tuple[str, Any]]:
    """The items of a file that is one array, or else its values one after the other."""
    decoder, line, counted = json.JSONDecoder(), 1, 0
    first = found = _VISIBLE.search(content)
    while found:
        start = found.start()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise CamberError(
                f"{path}, line {error.lineno}, is not JSON: {error.msg} (column {error.colno})."
            ) from error
        is_first, found = found is first, _VISIBLE.search(content, end)
        if is_first and not found and isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            line, counted = line + content.count("\n", counted, start), start
            yield f"line {line}", value


def _text_of(record: Any, field: str, place: str) -> str:
    if isinstance(record, dict):
        if field not in record:
            raise CamberError(
                f"{place}, has no key {field!r}, only {list(record)}. Choose one with --field."
            )
        record, place = record[field], f"{place}, key {field!r}"
    if not isinstance(record, str):
        raise CamberError(
            f"{place}, holds {json.dumps(record)[:40]}, which is not text. Each record must be "
            f'like {{"{field}": "..."}}.'
        )
    if re.search("[\ud800-\udfff]", record):
        raise CamberError(f"{place}, holds half of a surrogate pair, which is not text. Remove it.")
    return record
