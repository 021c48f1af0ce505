"""Reads plain text and JSON Lines, as editors on any system save them."""

import codecs
import json
import re
from pathlib import Path

from camber.base.errors import CamberError
from camber.cli.arguments import FIELD

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_END = re.compile(r"\r*\n|\r")  # not `splitlines`: JSON strings may hold U+2028 and its kin


def read_texts(path: Path, field: str | None = None) -> list[tuple[int, str]]:
    """The texts of a file that are not blank, each with the number of its line.

    A file is JSON Lines if `field` is given, its extension says so, or it starts like an object.
    """
    lines = [
        (number, line.lstrip("\ufeff").rstrip())  # joined files have marks in the middle
        for number, line in enumerate(_LINE_END.split(_decode(path).rstrip("\x1a")), 1)
    ]
    lines = [(number, line) for number, line in lines if line]
    is_json = field is not None or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if is_json or (lines and re.match(r'\s*\{\s*"', lines[0][1])):
        key = FIELD if field is None else field
        lines = [(n, _text_of(line, key, f"{path}, line {n}")) for n, line in lines]
    texts = [(number, text) for number, text in lines if text.strip()]
    if not texts:
        raise CamberError(f"{path} holds no text.")
    return texts


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise CamberError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8")
    if b"\0" in raw and encoding == "utf-8":
        raise CamberError(
            f"{path} holds zero bytes: it is compressed, not text, or UTF-16 without a byte-order "
            "mark. Save it as plain UTF-8."
        )
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(raw[: error.start].decode(encoding, "replace")))
        raise CamberError(
            f"{path}, line {line}, is not valid {encoding.upper()} (byte {raw[error.start]:#04x}). "
            "Save the file as UTF-8."
        ) from error


def _text_of(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise CamberError(
            f"{place}, is not JSON: {error.msg} (column {error.colno}). JSON Lines has one whole "
            "object on each line."
        ) from error
    if isinstance(record, dict):
        if field not in record:
            raise CamberError(
                f"{place}, has no key {field!r}, only {list(record)}. Choose one with --field."
            )
        record, place = record[field], f"{place}, key {field!r}"
    if not isinstance(record, str):
        raise CamberError(
            f"{place}, holds {json.dumps(record)[:40]}, which is not text. Each line must be like "
            f'{{"{field}": "..."}}.'
        )
    if re.search("[\ud800-\udfff]", record):
        raise CamberError(f"{place}, holds half of a surrogate pair, which is not text. Remove it.")
    return record
