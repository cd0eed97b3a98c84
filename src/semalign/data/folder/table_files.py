"""Read the rows of a CSV file, or of an Excel or OpenDocument workbook, as the text that a spreadsheet would show."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from semalign.errors import SemAlignError, first_line
from semalign.utils import limits
from semalign.utils.files import read_bytes, read_text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

Row = tuple[int, list[str]]  # the line number, from 1, and the cells


def candidate_tables(path: Path) -> Iterator[Iterator[Row]]:
    """Yield each way to read the file as a table, the most likely first. The caller takes the first with a header.

    Args:
        path: A workbook, which gives one candidate for each sheet, or a text file, which gives one for each
            delimiter (comma, semicolon, tab and bar).

    Yields:
        An iterator over the rows that are not empty. It raises `SemAlignError` when it reaches invalid CSV.

    Raises:
        SemAlignError: The file cannot be opened or decoded, or is too large.
    """
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        for rows in _read_sheets(path):
            yield _non_empty(enumerate(rows, start=1))
        return
    text = read_text(path, limits.LIST_BYTES)
    for delimiter in sorted(",;\t|", key=text[:10_000].count, reverse=True):
        yield _non_empty(_csv_rows(text, delimiter, path))


def all_text(path: Path) -> str:
    """Return all the text of a table, a list or a JSON file, for a search that needs no columns."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return "\n".join("\t".join(row) for rows in _read_sheets(path) for row in rows)
    return read_text(path, limits.LIST_BYTES)


def _csv_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise SemAlignError(
            f"{path}, line {reader.line_num}, is not valid CSV: {error}. Look for a stray quote on or above that line."
        ) from None


def _non_empty(rows: Iterator[Row]) -> Iterator[Row]:
    return ((line, cells) for line, cells in rows if any(map(str.strip, cells)))


def _read_sheets(path: Path) -> Iterator[list[list[str]]]:
    """Yield each sheet of a workbook as a list of rows."""
    content = io.BytesIO(read_bytes(path, limits.LIST_BYTES))
    is_excel = path.suffix.lower() != ".ods"  # calamine reports merged cells only for Excel's formats
    try:
        workbook = CalamineWorkbook.from_filelike(content)
        if not is_excel and _has_merged_rows(content):
            raise SemAlignError(
                f"{path} has cells that are merged over rows, which cannot be read from an .ods file. "
                "Save it as .xlsx, or unmerge the cells and fill in each row."
            )
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=is_excel)
            rows = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
            if is_excel:
                for (top, column), (bottom, _) in sheet.merged_cell_ranges:
                    _fill_down(rows[top : bottom + 1], column)
            yield rows
    except (CalamineError, zipfile.BadZipFile, KeyError) as error:
        raise SemAlignError(
            f"{path} is not a workbook, or is damaged: {first_line(error)}. Save it again as .xlsx or .csv."
        ) from None


def _has_merged_rows(opendocument: io.BytesIO) -> bool:
    with zipfile.ZipFile(opendocument) as archive:
        return bool(re.search(rb':number-rows-spanned="(?!1")', archive.read("content.xml")))


def _fill_down(rows: list[list[str]], column: int) -> None:
    """Copy a merged cell into each of its rows. Only the first stores it, which would leave the others unlabeled."""
    for row in rows[1:]:
        if column < len(row) and any(map(str.strip, row)):
            row[column] = rows[0][column]


def _cell_text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
