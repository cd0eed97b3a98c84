"""Find a table's header, and the columns of the path, the label and the domain. `open_table` is the entry point."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from semalign.data.folder.label_names import (
    clean_name,
    words_of,
)
from semalign.data.folder.table_files import Row, candidate_tables
from semalign.errors import SemAlignError, join_names

NO_COLUMN = "none"  # in DATASET.COLUMNS and DATASET.GROUP: no column has this role
ROLES = ("path", "label", "domain", "split")  # in the order of DATASET.COLUMNS

Candidates = dict[str, list[int]]  # for each role, the indices of the columns that could have it

_MAX_HEADER_ROW = 50  # titles and notes may come before the header
# Column names in lower case and without spaces. A later line counts only if no column has a name of an earlier one.
_COMMON_NAMES = {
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
}


@dataclass(frozen=True)
class Table:
    """A table's header and the rows below it, as text.

    Attributes:
        path: The file that it was read from.
        header: The column names, as they are written.
        rows: The rows that are not empty, each with its line number.
    """

    path: Path
    header: list[str]
    rows: list[Row]

    def column(self, index: int) -> list[str]:
        """Return a column's cells without surrounding spaces. A row that is too short gives an empty string."""
        return [cells[index].strip() if index < len(cells) else "" for _, cells in self.rows]

    def name(self, index: int) -> str:
        """Return a column's name without surrounding spaces."""
        return self.header[index].strip()

    def locate_row(self, row_index: int) -> str:
        """Return a row's file and line number for an error message, as in "labels.csv, line 7"."""
        return f"{self.path}, line {self.rows[row_index][0]}"

    def columns_setting(self, columns: Mapping[str, int], roles: Sequence[str] = ROLES) -> str:
        """Return the DATASET.COLUMNS override that selects these columns, for an error message to offer."""
        return f'DATASET.COLUMNS "{[self.name(columns[role]) if role in columns else NO_COLUMN for role in roles]}"'


def open_table(
    path: Path, column_names: Sequence[str] = (), roles: Sequence[str] = ROLES
) -> tuple[Table, dict[str, int]]:
    """Read a table, and find the column for each role.

    Args:
        path: A CSV file or a workbook.
        column_names: The names of the columns in the order of `ROLES`. If it is empty, common names are looked for.
        roles: The roles that the caller needs. Columns for the others are ignored, even if they are ambiguous.

    Returns:
        The table, and the index of the column for each role that it has. The path and the label are always there.
        The split is there only if `column_names` names it; otherwise `read_splits` detects it.

    Raises:
        SemAlignError: The table has no header, or two columns could have the same role.
    """
    header, candidates, rows = find_header(path, column_names)
    table = Table(path, header, [row for row in rows if row[1] != header])  # concatenated tables repeat the header
    candidates = {role: found for role, found in candidates.items() if role in roles}
    if not column_names:
        candidates = _drop_unlikely_columns(table, candidates)
    columns = {role: found[0] for role, found in candidates.items() if found}
    for role, found in candidates.items():
        if len(found) > 1:
            needed = ROLES if role == "split" else ROLES[:3]
            names = " or ".join(repr(table.name(column)) for column in found)
            raise SemAlignError(
                f"In {path}, the column {names} could be the {role}.\n"
                f"Choose one by naming the columns in the order {', '.join(needed)}, as in "
                f"{table.columns_setting(columns, needed)}."
            )
    return table, columns


def find_header(path: Path, column_names: Sequence[str] = ()) -> tuple[list[str], Candidates, Iterator[Row]]:
    """Find the first row that names a path column and a label column, trying each sheet or delimiter in turn.

    Returns:
        That row, the columns that could have each role, and the rows below it.

    Raises:
        SemAlignError: The file cannot be read, or has no such row.
    """
    first_row: list[str] = []
    for attempt, rows in enumerate(candidate_tables(path)):
        try:
            for _, header in itertools.islice(rows, _MAX_HEADER_ROW):
                first_row = first_row or header
                candidates = _named_columns(header, column_names) if column_names else _detect_columns(header)
                if candidates.get("path") and candidates.get("label"):
                    return header, candidates, rows
        except SemAlignError:
            if attempt == 0:  # with a less likely delimiter, any quoted cell is invalid CSV
                raise
    found = f"Its first row is {','.join(first_row)[:80]!r}." if first_row else "It is empty."
    if column_names:
        raise SemAlignError(
            f"{path} has no header with the columns that DATASET.COLUMNS names ({join_names(column_names)}). {found}\n"
            "Correct the header or DATASET.COLUMNS, which takes the path, the label, and optionally the domain."
        )
    raise SemAlignError(
        f"{path} has no header that names a path column and a label column. {found}\n"
        "Add the header path,label (or path,label,domain), or name your own path and label columns, as in "
        'DATASET.COLUMNS "[scan,finding]".'
    )


def columns_called(header: list[str], name: str) -> list[int]:
    """Return the indices of the columns that have this name, ignoring case and extra spaces."""
    wanted = clean_name(name).casefold()
    return [column for column, cell in enumerate(header) if clean_name(cell).casefold() == wanted]


def _named_columns(header: list[str], column_names: Sequence[str]) -> Candidates:
    """Return the columns that DATASET.COLUMNS names, or nothing if the header lacks one of them."""
    candidates = {}
    for role, name in zip(ROLES, column_names, strict=False):
        candidates[role] = columns_called(header, name)
        is_optional = (role, name) == ("domain", "domain") or name.casefold() == NO_COLUMN
        if not candidates[role] and not is_optional:
            return {}
    return candidates


def _detect_columns(header: list[str]) -> Candidates:
    """Return for each role the columns that match the first line of `_COMMON_NAMES` that any column matches."""
    names = ["".join(words_of(cell)) for cell in header]

    def matches(line: str) -> list[int]:
        return [column for common in line.split() for column, name in enumerate(names) if name == common]

    return {role: next(filter(None, map(matches, lines)), []) for role, lines in _COMMON_NAMES.items()}


def _drop_unlikely_columns(table: Table, candidates: Candidates) -> Candidates:
    """Drop label columns that only repeat `label`, and domain columns that have too many distinct values."""

    def are_one_to_one(first: int, other: int) -> bool:
        pairs = set(zip(table.column(first), table.column(other), strict=True))
        return len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs})

    def could_be_the_domain(column: int) -> bool:
        """A `source` or a `location` that differs for nearly every image is not a domain."""
        max_domains = max(10, len(table.rows) // 2)
        return table.name(column).casefold() == "domain" or len(set(table.column(column))) <= max_domains

    first, *others = candidates["label"]
    if table.name(first).casefold() == "label":  # such as `label` beside `class_id`
        others = [column for column in others if not are_one_to_one(first, column)]
    domains = list(filter(could_be_the_domain, candidates.get("domain", [])))
    return candidates | {"label": [first, *others], "domain": domains}
