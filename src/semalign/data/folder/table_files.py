"""The rows of a CSV file or a workbook, however it was saved.

The sheets of an Excel or OpenDocument workbook, as the text that a spreadsheet shows.
"""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit
from python_calamine import CalamineError, CalamineWorkbook

from semalign.errors import SemAlignError, first_line
from semalign.utils import limits
from semalign.utils.files import read_bytes

Row = tuple[int, list[str]]  # its line, and its cells

# After a byte-order mark, in this order. Detectors that go by statistics misread short tables, even in UTF-8.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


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


def read_sheets(path: Path) -> Iterator[list[list[str]]]:
    content = io.BytesIO(read_bytes(path, limits.LIST_BYTES))
    is_excel = path.suffix.lower() != ".ods"  # calamine tells of merged cells in Excel's formats alone
    try:
        workbook = CalamineWorkbook.from_filelike(content)
        if not is_excel and _merges_rows(content):
            raise SemAlignError(f"{path} has cells that are merged over rows. Save it as .xlsx, or fill in each row.")
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=is_excel)
            rows = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
            for (top, column), (bottom, _) in sheet.merged_cell_ranges if is_excel else ():
                _fill_down(rows[top : bottom + 1], column)
            yield rows
    except (CalamineError, zipfile.BadZipFile, KeyError) as error:
        raise SemAlignError(f"{path} is not a workbook that opens: {first_line(error)}. Save it again.") from None


def _merges_rows(opendocument: io.BytesIO) -> bool:
    with zipfile.ZipFile(opendocument) as archive:
        return bool(re.search(rb':number-rows-spanned="(?!1")', archive.read("content.xml")))


def _fill_down(rows: list[list[str]], column: int) -> None:
    """A merged cell is stored in its first row alone, which would leave the other rows' images unlabeled."""
    for row in rows[1:]:
        if column < len(row) and any(map(str.strip, row)):
            row[column] = rows[0][column]


def _cell_text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
