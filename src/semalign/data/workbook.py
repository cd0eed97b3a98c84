"""The sheets of an Excel or OpenDocument workbook, as the text that a spreadsheet shows."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from semalign import limits
from semalign.errors import SemAlignError, first_line
from semalign.files import read_bytes

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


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
