"""The rows of a CSV file or a workbook, however it was saved."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from semalign import limits
from semalign.data.workbook import WORKBOOK_SUFFIXES, read_sheets
from semalign.errors import SemAlignError
from semalign.files import read_bytes

Row = tuple[int, list[str]]  # its line, and its cells

# After a byte-order mark, in this order. Detectors that go by statistics misread short tables, even in UTF-8.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


def possible_readings(path: Path) -> Iterator[Iterator[Row]]:
    """The filled rows of each sheet of a workbook, or of a text under each separator, the likeliest first."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        yield from (_filled(enumerate(rows, start=1)) for rows in read_sheets(path))
        return
    decoded = _decode(path)
    text = decoded.unicode_markup or ""
    if decoded.original_encoding in _ENCODINGS[1:] and (garbled := re.search(r"[^\x00-\x7f]{3,}", text)):
        raise SemAlignError(f"{path} has {garbled[0][:20]!r}, so it is in another code page. Save it as UTF-8.")
    for separator in sorted(",;\t|", key=text[:10_000].count, reverse=True):
        yield _filled(_csv_rows(text, separator, path))


def all_text(path: Path) -> str:
    """Everything that a table, a list or a JSON file says, for a search that needs no columns."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return "\n".join("\t".join(row) for rows in read_sheets(path) for row in rows)
    return _decode(path).unicode_markup or ""


def _decode(path: Path) -> UnicodeDammit:
    return UnicodeDammit(read_bytes(path, limits.LIST_BYTES), user_encodings=_ENCODINGS)


def _csv_rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise SemAlignError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from None


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[1])))
