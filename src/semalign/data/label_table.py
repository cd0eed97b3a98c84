"""A table of path, label and domain, as people and spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from bs4 import UnicodeDammit

from semalign import limits
from semalign.data.listing import clean_path
from semalign.data.names import ONE_DOMAIN, Entry, clean_name, part_named, words_of
from semalign.data.workbook import WORKBOOK_SUFFIXES, read_sheets
from semalign.errors import SemAlignError, some
from semalign.files import read_bytes

Row = tuple[int, list[str]]  # its line, and its cells

# After a byte-order mark, in this order. Detectors that go by statistics misread short tables, even in UTF-8.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_HEADER_WITHIN = 50  # rows
_DECIMAL = re.compile(r"-?\d{1,15}([.,]\d+|([.,]\d+)?[eE][+-]\d\d)")
_ROLES = ("path", "label", "domain")
NO_COLUMN = "none"
# Without spaces and case. A later line counts only where no column has a name of an earlier one.
_HEADERS = {
    "path": [
        "path",
        "filepath imagepath imgpath relativepath fullpath paths",
        "filename imagefile imagefilename imagename imgname fname file files filenames",
        "image img images picture photo",
        "imageid name id",
    ],
    "label": [
        "label labels labelname labelid class classes classname classlabel classid category categoryname categoryid",
        "target groundtruth gt annotation tag species breed diagnosis",
        "y",
    ],
    "domain": [
        "domain",
        "domains domainname domainid site siteid source hospital center centre environment env",
        "camera scanner device location style",
    ],
    "part": ["split set subset partition part phase usage dataset"],
}


def read_label_table(path: Path, column_names: Sequence[str] = (), *, literal: bool = False) -> list[Entry]:
    """`column_names` are those of the path, the label, the domain and the part; else the usual ones are sought."""
    columns, header, rows = _find_table(path, column_names)
    cells = {role: [_cell(row, at) for _, row in rows] for role, at in columns.items()}
    labels = _as_names(cells["label"], literal)
    domains = _as_names(cells.get("domain", [ONE_DOMAIN] * len(rows)), literal)
    parts = list(map(part_named, cells["part"])) if "part" in cells else [None] * len(rows)

    entries: dict[str, Entry] = {}
    for (line, row), *values in zip(rows, map(clean_path, cells["path"]), labels, domains, parts, strict=True):
        entry, where = Entry(*values), f"{path}, line {line}"
        if row == header:  # tables that were joined end to end
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            raise SemAlignError(f"{where} has more cells than the header. Put quotes around text with a comma.")
        if not entry.path or not entry.domain:
            raise SemAlignError(f"{where} has no {'domain' if entry.path else 'path'}. Fill it in, or delete the row.")
        if re.search(r"[\x00-\x1f\x7f-\x9f]", "".join(entry[:3])):
            raise SemAlignError(f"{where} has a control character, in {entry[:3]}. Remove it.")
        if "part" in cells and not entry.part and entry.class_name:
            raise SemAlignError(f"{where} is in no part. Write train, val or test under '{header[columns['part']]}'.")
        if entries.setdefault(entry.path, entry) != entry:
            raise SemAlignError(
                f"{where} lists {entry.path} again, with another label or domain. An image takes one: keep one row."
            )
    if not entries:
        raise SemAlignError(f"{path} has no rows below its header. List the images there.")
    return list(entries.values())


def header_of(path: Path) -> list[str]:
    return [cell.strip().casefold() for cell in _find_table(path, ())[1]]


def filled_labels(path: Path) -> list[tuple[str, str]]:
    """The path and the label of each row that has a label, whatever else the table holds."""
    columns, header, rows = _find_table(path, ())
    paths, labels = ([_cell(row, columns[role]) for _, row in rows if row != header] for role in ("path", "label"))
    return [pair for pair in zip(map(clean_path, paths), _as_names(labels, False), strict=True) if pair[1]]


def _cell(row: list[str], at: int) -> str:
    return row[at] if at < len(row) else ""


def _find_table(path: Path, column_names: Sequence[str]) -> tuple[dict[str, int], list[str], list[Row]]:
    """The place of each column, the header, and the rows below it. Titles above it are passed over."""
    first_row = None
    for rows in _readings(path):
        for _, header in itertools.islice(rows, _HEADER_WITHIN):
            first_row = first_row or header
            places = _named_places(header, column_names) if column_names else _usual_places(header)
            if places["path"] and places["label"]:
                below = list(rows)
                return _choose_columns(places, header, below, path, named=len(column_names)), header, below
    raise SemAlignError(
        f"A row of {path} must name the columns {some(column_names or _ROLES)}; the first is "
        f"{','.join(first_row or [])[:80]!r}.\nAdd such a row, or name yours in DATASET.COLUMNS."
    )


def _readings(path: Path) -> Iterator[Iterator[Row]]:
    """Each sheet of a workbook, or a text under each separator: the right one has the header."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        yield from (_filled(enumerate(rows, start=1)) for rows in read_sheets(path))
        return
    decoded = UnicodeDammit(read_bytes(path, limits.LIST_BYTES), user_encodings=_ENCODINGS)
    text = decoded.unicode_markup or ""
    if decoded.original_encoding in _ENCODINGS[1:] and (garbled := re.search(r"[^\x00-\x7f]{3,}", text)):
        raise SemAlignError(f"{path} has {garbled[0][:20]!r}, so it is in another code page. Save it as UTF-8.")
    for separator in sorted(",;\t|", key=text[:10_000].count, reverse=True):
        yield _filled(_csv_rows(text, separator, path))


def _csv_rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise SemAlignError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from None


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(cell.strip() for cell in row[1]))


def _named_places(header: list[str], column_names: Sequence[str]) -> dict[str, list[int]]:
    """A column of parts is sought even so: passed over, it would have the test rows trained on."""
    names, places = [clean_name(cell).casefold() for cell in header], {"part": _usual_places(header)["part"]}
    for role, wanted in zip(_HEADERS, column_names, strict=False):
        places[role] = [at for at, name in enumerate(names) if name == clean_name(wanted).casefold()]
        if not places[role] and (role, wanted) != ("domain", "domain") and wanted != NO_COLUMN:
            return {"path": [], "label": []}
    named = {at for role in _ROLES for at in places.get(role, ())}
    return places | {"part": [at for at in places["part"] if at not in named]}


def _usual_places(header: list[str]) -> dict[str, list[int]]:
    names = ["".join(words_of(cell)) for cell in header]

    def places(usual_names: str) -> list[int]:
        return [at for usual in usual_names.split() for at, name in enumerate(names) if name == usual]

    return {role: next(filter(None, map(places, ranks)), []) for role, ranks in _HEADERS.items()}


def _choose_columns(
    places: dict[str, list[int]], header: list[str], rows: list[Row], path: Path, *, named: int
) -> dict[str, int]:
    """The user has named the columns of the first `named` roles."""

    def column(at: int) -> list[str]:
        return [_cell(row, at).strip() for _, row in rows]

    def says_the_same(first: int, other: int) -> bool:
        pairs = set(zip(column(first), column(other), strict=True))
        return len(pairs) == len(set(column(first))) == len(set(column(other)))

    def is_named(at: int, name: str) -> bool:
        return header[at].strip().casefold() == name

    if len(labels := places["label"]) > 1 and is_named(labels[0], "label"):  # as with a number beside each name
        places["label"] = [labels[0], *(at for at in labels[1:] if not says_the_same(labels[0], at))]
    if not named:
        # A source or a location with a value for nearly every image is no domain.
        few = max(10, len(rows) // 2)
        places["domain"] = [at for at in places["domain"] if is_named(at, "domain") or len(set(column(at))) <= few]
    if named < len(_HEADERS):
        places["part"] = [at for at in places["part"] if len(set(map(part_named, set(column(at)))) - {None}) > 1]
    for role, found in places.items():
        if len(found) > 1:
            roles = _HEADERS if role == "part" else _ROLES
            example = [header[places[each][0]].strip() if places.get(each) else NO_COLUMN for each in roles]
            raise SemAlignError(
                f"In {path}, {' or '.join(repr(header[at].strip()) for at in found)} could be the {role}.\n"
                f'Name the columns of the {", ".join(roles)}, as in DATASET.COLUMNS "{example}".'
            )
    return {role: found[0] for role, found in places.items() if found}


def _as_names(cells: list[str], literal: bool) -> list[str]:
    """A column of whole numbers with a gap in it is saved as 1.0 or 1.0e+00, which is the class 1."""
    names = {cell: clean_name(cell) for cell in set(cells)}
    numbers = {cell: float(name.replace(",", ".")) for cell, name in names.items() if _DECIMAL.fullmatch(name)}
    if not literal and all(number.is_integer() for number in numbers.values()):
        names |= {cell: str(int(number)) for cell, number in numbers.items()}
    return [names[cell] for cell in cells]


def as_on_disk(root: Path, path: str) -> str:
    """An accent can be one character or two, and a table need not agree with the disk."""
    if path.isascii():
        return path
    spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return next((spelling for spelling in spellings if (root / spelling).exists()), path)
