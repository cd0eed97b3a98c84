"""Finding a table's header, and its columns of path, label and domain."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from semalign.data.names import clean_name, words_of
from semalign.data.table_rows import Row, possible_readings
from semalign.errors import SemAlignError, some

NO_COLUMN = "none"
ROLES = ("path", "label", "domain", "split")  # in the order of DATASET.COLUMNS

Candidates = dict[str, list[int]]  # for each role, the columns that could have it

_HEADER_WITHIN = 50  # rows
# Without spaces and case. A later line counts only where no column has a name of an earlier one.
_USUAL_NAMES = {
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
    path: Path
    header: list[str]
    rows: list[Row]

    def column(self, at: int) -> list[str]:
        return [row[at].strip() if at < len(row) else "" for _, row in self.rows]

    def name(self, at: int) -> str:
        return self.header[at].strip()

    def where(self, row_index: int) -> str:
        return f"{self.path}, line {self.rows[row_index][0]}"

    def columns_setting(self, columns: Mapping[str, int], roles: Sequence[str] = ROLES) -> str:
        """The setting that names these columns, for a refusal to offer."""
        return f'DATASET.COLUMNS "{[self.name(columns[role]) if role in columns else NO_COLUMN for role in roles]}"'


def find_header(path: Path, column_names: Sequence[str] = ()) -> tuple[list[str], Candidates, Iterator[Row]]:
    """The first row that names a path and a label, what its columns could be, and the rows below it."""
    first_row = None
    for attempt, rows in enumerate(possible_readings(path)):
        try:
            for _, header in itertools.islice(rows, _HEADER_WITHIN):
                first_row = first_row or header
                candidates = _named_columns(header, column_names) if column_names else _usual_columns(header)
                if candidates.get("path") and candidates.get("label"):
                    return header, candidates, rows
        except SemAlignError:
            if attempt == 0:  # under the less likely separators, any quoted cell is invalid CSV
                raise
    raise SemAlignError(
        f"A row of {path} must name the columns {some(column_names or _USUAL_NAMES)}; the first is "
        f"{','.join(first_row or [])[:80]!r}.\nAdd such a row, or name yours in DATASET.COLUMNS."
    )


def open_table(
    path: Path, column_names: Sequence[str] = (), roles: Sequence[str] = ROLES
) -> tuple[Table, dict[str, int]]:
    """The table, and the column of each of these roles that it has. A split column is included only if it is named."""
    header, candidates, rows = find_header(path, column_names)
    table = Table(path, header, [row for row in rows if row[1] != header])  # tables may be joined end to end
    candidates = {role: found for role, found in candidates.items() if role in roles}
    if not column_names:
        candidates = _without_unlikely(table, candidates)
    columns = {role: found[0] for role, found in candidates.items() if found}
    for role, found in candidates.items():
        if len(found) > 1:
            needed = ROLES if role == "split" else ROLES[:3]
            raise SemAlignError(
                f"In {path}, {' or '.join(repr(table.name(at)) for at in found)} could be the {role}.\n"
                f"Name the columns of the {', '.join(needed)}, as in {table.columns_setting(columns, needed)}."
            )
    return table, columns


def columns_called(header: list[str], name: str) -> list[int]:
    return [at for at, cell in enumerate(header) if clean_name(cell).casefold() == clean_name(name).casefold()]


def _named_columns(header: list[str], column_names: Sequence[str]) -> Candidates:
    """Empty if a named column is missing."""
    candidates = {}
    for role, wanted in zip(ROLES, column_names, strict=False):
        candidates[role] = columns_called(header, wanted)
        if not candidates[role] and (role, wanted) != ("domain", "domain") and wanted.casefold() != NO_COLUMN:
            return {}
    return candidates


def _usual_columns(header: list[str]) -> Candidates:
    names = ["".join(words_of(cell)) for cell in header]

    def matches(usual_names: str) -> list[int]:
        return [at for usual in usual_names.split() for at, name in enumerate(names) if name == usual]

    return {role: next(filter(None, map(matches, ranks)), []) for role, ranks in _USUAL_NAMES.items()}


def _without_unlikely(table: Table, candidates: Candidates) -> Candidates:
    def says_the_same(first: int, other: int) -> bool:
        pairs = set(zip(table.column(first), table.column(other), strict=True))
        return len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs})

    def could_be_the_domain(at: int) -> bool:
        """A source or a location with a value for nearly every image is no domain."""
        return table.name(at).casefold() == "domain" or len(set(table.column(at))) <= max(10, len(table.rows) // 2)

    first, *others = candidates["label"]
    if table.name(first).casefold() == "label":  # as with a number beside each name
        others = [at for at in others if not says_the_same(first, at)]
    domains = list(filter(could_be_the_domain, candidates.get("domain", [])))
    return candidates | {"label": [first, *others], "domain": domains}
