"""Reads one column of a CSV or TSV table."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from camber.base.errors import CamberError

_DELIMITERS = ",\t;|"
_HEADER_LINES = 20  # spreadsheets put titles and empty rows above the header

Row = tuple[int, list[str]]  # the line on which a row starts, and its cells


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


def starts_with_header(content: str, field: str) -> bool:
    """Whether the first line names several columns, one of them exactly `field`."""
    first = content.lstrip().partition("\n")[0][:1000]
    rows = (next(csv.reader([first], delimiter=delimiter)) for delimiter in _DELIMITERS)
    return any(len(cells) > 1 and field in cells for cells in rows)


def read_column(content: str, field: str, path: Path) -> list[tuple[int, str]]:
    """The cells under the heading `field`, each with the line on which its row starts."""
    limit = csv.field_size_limit(2**31 - 1)  # the default would refuse a long document
    try:
        header = _find_header(content, field, path)
        rows = _body(content, header, path)
    finally:
        csv.field_size_limit(limit)
    columns, width = _matches(header.cells, field), len(header.cells)
    if len(columns) > 1:
        raise CamberError(f"{path} has several columns named {field!r}. Rename all but one.")
    for line, cells in rows:
        if len(cells) <= columns[0] or any(cell.strip() for cell in cells[width:]):
            raise CamberError(
                f"{path}, line {line}, has {len(cells)} cells where the header has {width}. Put "
                f"a text that holds {header.delimiter!r} or a line break in double quotes, and "
                "remove lines that are not rows."
            )
    # Tables that were joined repeat their header.
    return [(line, cells[columns[0]]) for line, cells in rows if cells != header.cells]


def _matches(cells: list[str], field: str) -> list[int]:
    """The columns with this very name, or else with it in another case or between spaces."""
    return [i for i, cell in enumerate(cells) if cell == field] or [
        i for i, cell in enumerate(cells) if cell.strip(' "').casefold() == field.casefold()
    ]


def _find_header(content: str, field: str, path: Path) -> _Header:
    """The first line that names the column. The delimiter is the one that makes it do so."""
    delimiters = _DELIMITERS if path.suffix.lower() == ".csv" else "\t" + _DELIMITERS
    splits = [
        _Header(number, next(csv.reader([line], delimiter=delimiter)), delimiter)
        for number, line in enumerate(islice(io.StringIO(content), _HEADER_LINES), 1)
        for delimiter in delimiters
    ]
    headers = [split for split in splits if _matches(split.cells, field)]
    if headers:
        return min(headers, key=lambda header: (header.line, -len(header.cells)))
    filled = [split for split in splits if split.cells] or splits
    first = min(filled, key=lambda split: (split.line, -len(split.cells)))
    raise CamberError(
        f"{path} has no column {field!r}: its first row is {[c[:30] for c in first.cells[:10]]}. "
        "Choose a column with --field, or add a header row."
    )


def _body(content: str, header: _Header, path: Path) -> list[Row]:
    """The rows below the header that are not empty."""

    def rows(**options: Any) -> Iterator[Row]:
        lines = islice(io.StringIO(content), header.line, None)
        is_spaced = len(header.cells) > 1 and all(c.startswith(" ") for c in header.cells[1:])
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True, **options
        )
        line = header.line + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise CamberError(
                f"{path}, line {line}, has a misplaced quote ({error}). Put the whole cell in "
                "double quotes, and double each quote within it."
            ) from error

    if header.delimiter != "\t":
        return list(rows())
    # Many TSV files do not quote, and a quote in them is just a character. Such a file has all
    # its cells on every line, but read with quoting it fails or has its lines joined.
    literal = list(rows(quoting=csv.QUOTE_NONE))
    is_complete = all(len(cells) == len(header.cells) for _, cells in literal)
    try:
        quoted = list(rows())
    except CamberError:
        if is_complete:
            return literal
        raise
    has_joined_lines = len(header.cells) > 1 and len(quoted) < len(literal)
    return literal if is_complete and has_joined_lines else quoted
