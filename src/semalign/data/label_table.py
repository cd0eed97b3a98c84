"""A CSV of path, label and domain, as spreadsheets save it."""

import csv
import io
import unicodedata
from pathlib import Path
from typing import NamedTuple

from semalign import limits
from semalign.data.listing import clean_path
from semalign.errors import SemAlignError
from semalign.files import read_text

ONE_DOMAIN = "all"
_MISSING = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "-", "?")


class Entry(NamedTuple):
    path: str
    class_name: str  # empty: unlabeled
    domain: str


def clean_name(text: str) -> str:
    """One spelling of a name: macOS decomposes accents, and spreadsheets pad cells."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def check_spellings(names: set[str], kind: str, where: Path) -> None:
    seen: dict[str, str] = {}
    for name in sorted(names):
        if (other := seen.setdefault(name.casefold(), name)) != name:
            raise SemAlignError(f"{where} has {kind} '{other}' and '{name}'. Spell them alike, or rename one.")


def read_label_table(path: Path) -> list[Entry]:
    text = read_text(path, limits.LIST_BYTES)
    header_line = text.lstrip().partition("\n")[0]
    reader = csv.reader(
        io.StringIO(text), delimiter=max(",;\t|", key=header_line.count), skipinitialspace=True, strict=True
    )
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise SemAlignError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from None
    header = [clean_name(cell).lower() for cell in rows[0][1]] if rows else []
    if header.count("path") != 1 or header.count("label") != 1 or header.count("domain") > 1:
        raise SemAlignError(
            f"The first row of {path} must name the columns path, label and, if wanted, domain, once each. "
            f"It is {header_line[:80]!r}."
        )
    entries: dict[str, Entry] = {}
    for line, row in rows[1:]:
        where = f"{path}, line {line}"
        if any(cell.strip() for cell in row[len(header) :]):
            raise SemAlignError(f"{where} has more cells than the header. Put quotes around text with a comma.")
        cells = dict(zip(header, row, strict=False))
        domain = clean_name(cells.get("domain", "")) if "domain" in header else ONE_DOMAIN
        entry = Entry(clean_path(cells.get("path", "")), clean_name(cells.get("label", "")), domain)
        if not entry.path or not entry.domain:
            raise SemAlignError(f"{where} has no {'domain' if entry.path else 'path'}. Fill it in, or delete the row.")
        if any(unicodedata.category(char) == "Cc" for char in "".join(entry)):
            raise SemAlignError(f"{where} has a control character, in {tuple(entry)}. Remove it.")
        if entry.class_name in _MISSING:
            raise SemAlignError(f"{where}: is '{entry.class_name}' a class? Leave an unlabeled image's label blank.")
        if entries.setdefault(entry.path, entry) != entry:
            raise SemAlignError(f"{where} lists {entry.path} again, with another label or domain. Keep one row.")
    if not entries:
        raise SemAlignError(f"{path} has no rows below its header. List the images there.")
    return list(entries.values())
