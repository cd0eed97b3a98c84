"""Finding a table's header, and its columns of path, label and domain.

The columns of a table that reserve rows for validation or testing: `split`, `Usage`, `is_valid` and the like.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from semalign.data.folder.label_names import (
    SplitName,
    clean_name,
    is_blank,
    says_unlabeled,
    split_named,
    splits_mentioned,
    words_of,
)
from semalign.data.folder.table_files import Row, possible_readings
from semalign.errors import SemAlignError, join_names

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

# Names of columns, from those that always hold a split to those that do only if they have a reserved row.
_ALWAYS_SPLITS = re.compile(r".*(split|partition)s?|split(name|id|type)|train(val)?test")
_OFTEN_SPLITS = {"split", "partition", "set", "subset", "part", "phase", "usage", "dataset"}
_SOMETIMES_SPLITS = {"fold", "stage", "mode", "purpose", "role", "use", "cohort"}
_QUALIFIERS = {"public", "private", "id", "ood", "iid", "internal", "external", "final", "hidden", "a", "b"}
_NEGATIONS = {"no", "not", "non", "without", "exclude", "excluded"}
_FOR_TRAINING = {"trainval", "trainvalid", "trainvalidation", "labeled", "labelled"}
_FLAG_FILLERS = {"is", "in", "for", "use", "used", "as", "only", "flag", "sample", "ood", "public", "private"}
_TRUE = re.compile(r"true|t|yes|y|x|1([.,]0+)?", re.IGNORECASE)
_FALSE = re.compile(r"false|f|no|n|0([.,]0+)?", re.IGNORECASE)
_MOST_VALIDATION = 0.8  # of the rows; beyond it, `is_valid` more probably means that an image is usable
_SAMPLE_ROWS = 20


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
        f"A row of {path} must name the columns {join_names(column_names or _USUAL_NAMES)}; the first is "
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


class SplitColumns(NamedTuple):
    parts: list[SplitName | None]  # for each row
    columns: list[int]  # those that were read
    unlabeled_rows: list[int]  # those whose split is called `unlabeled`, whatever their label


def read_splits(table: Table, columns: Mapping[str, int], has_label: Sequence[bool], *, search: bool) -> SplitColumns:
    """Read the split column that the user named, or with `search` every column that reserves rows."""
    if search:
        others = [at for at in range(len(table.header)) if at not in columns.values()]
        flags = [at for at in others if _is_flag_column(table, at)]
        texts = [at for at in others if at not in flags and _is_split_column(table, at)]
    else:
        named = [columns["split"]] if "split" in columns else []
        flags = [at for at in named if _is_flag_column(table, at)]
        texts = [at for at in named if at not in flags]

    readings = {at: _read_names(table, columns, at, has_label) for at in texts}
    texts = [at for at in texts if {"val", "test"} & set(readings[at])] or texts[:1]
    for at in texts[1:]:
        if readings[at] != readings[texts[0]]:
            raise SemAlignError(
                f"In {table.path}, {table.name(texts[0])!r} or {table.name(at)!r} could be the split.\n"
                f"Name one as the fourth column, as in {table.columns_setting({**columns, 'split': texts[0]})}."
            )
    parts: list[SplitName | None] = readings[texts[0]] if texts else [None] * len(table.rows)
    # `is_train` comes last: a row that it rules out is a test row only if no other column says which it is.
    for at in sorted(flags, key=lambda at: _flagged_part(table.name(at)) == "train"):
        part, is_set = _flagged_part(table.name(at)), _read_flags(table, columns, at, is_named=not search)
        for index, (before, flag) in enumerate(zip(parts, is_set, strict=True)):
            if part == "train":
                parts[index] = before if before in ("val", "test") else "train" if flag else "test"
            else:
                parts[index] = part if flag and before != "test" else before or "train"
    if search and not {"val", "test"} & set(parts):
        parts = [None] * len(parts)
    cells = table.column(texts[0]) if texts else []
    unlabeled = set(filter(says_unlabeled, set(cells)))
    return SplitColumns(parts, sorted(texts + flags), [index for index, cell in enumerate(cells) if cell in unlabeled])


def _part_in(cell: str) -> SplitName | None:
    """`PublicTest`, `ood_test` and `id_val` are understood; `train_test` and `not_test` are not."""
    words, parts = words_of(cell), splits_mentioned(cell)
    if "".join(words) in _FOR_TRAINING:
        return "train"
    if _NEGATIONS.intersection(words) or ("train" in parts and len(parts) > 1):
        return None
    return "test" if "test" in parts else next(iter(parts), None)


def _plainly_names_a_part(cell: str) -> bool:
    """`test` and `ood_test` do. `test tube` does not, nor `dev` and `evaluation`, which are also phases of a study."""
    core = "".join(word for word in words_of(cell) if word not in _QUALIFIERS)
    return bool(re.fullmatch(r"(public|private)?(train(ing)?|val(id|idation)?|test(ing)?|h[oe]ldout)(set|data)?", core))


def _is_split_column(table: Table, at: int) -> bool:
    """The less a column's name says, the more its values must."""
    words = words_of(table.name(at))
    if _ALWAYS_SPLITS.fullmatch("".join(words)):
        return True
    is_often = bool(_OFTEN_SPLITS.intersection(words))
    is_sometimes = bool(_SOMETIMES_SPLITS.intersection(words) or _flagged_part(table.name(at)))
    first_cells = Table(table.path, table.header, table.rows[:_SAMPLE_ROWS]).column(at)
    if not (is_often or is_sometimes or any(map(_part_in, first_cells))):
        return False
    values = {cell for cell in set(table.column(at)) if not is_blank(cell)}
    parts = set(map(_part_in, values))
    plain_parts = {_part_in(cell) for cell in values if _plainly_names_a_part(cell)}
    if (_has_both_sides(parts) and (is_often or None not in parts)) or _has_both_sides(plain_parts):
        return True
    if is_often:
        is_coded = words in (["set"], ["subset"]) and len(values) > 1 and values <= {*"0123", "query", "gallery"}
        return is_coded or bool(plain_parts)
    return is_sometimes and bool(plain_parts - {"train"})


def _has_both_sides(parts: set[SplitName | None]) -> bool:
    return "train" in parts and bool(parts & {"val", "test"})


def _read_names(table: Table, columns: Mapping[str, int], at: int, has_label: Sequence[bool]) -> list[SplitName | None]:
    cells = table.column(at)
    meanings = {cell: _part_in(cell) for cell in set(cells)}
    blanks = set(filter(is_blank, meanings))
    unlabeled = set(filter(says_unlabeled, meanings))
    if "train" not in meanings.values():  # only the reserved rows are marked
        meanings |= dict.fromkeys(blanks - unlabeled, "train")
    for index, cell in enumerate(cells):
        if not meanings[cell] and cell not in unlabeled and (has_label[index] or cell not in blanks):
            problem = "is in no part" if cell in blanks else f"has {cell[:40]!r}, which is no known split"
            raise _not_understood(table, columns, at, f"{table.where(index)} {problem}. Write train, val or test")
    return [meanings[cell] for cell in cells]


def _flagged_part(column_name: str) -> SplitName | None:
    """The part that a column such as `is_valid`, `in_test_set` or `holdout` is about."""
    name = "".join(word for word in words_of(column_name) if word not in _FLAG_FILLERS).removeprefix("is")
    name = re.sub(r"(set|split|image|img|data)$", "", name)
    return "test" if name == "reserved" else split_named(name)


def _is_flag_column(table: Table, at: int) -> bool:
    """`test` may hold the name of a medical test, and `val` a value; `is_test` and `holdout` are always flags."""
    name = table.name(at)
    if not _flagged_part(name):
        return False
    values = [cell for cell in set(table.column(at)) if not is_blank(cell)]
    if any(map(_plainly_names_a_part, values)):
        return False
    is_boolean = all(_TRUE.fullmatch(cell) or _FALSE.fullmatch(cell) for cell in values)
    is_partly_boolean = any(cell.casefold() in ("true", "false", "yes", "no") for cell in values)
    return bool(values) and (is_boolean or is_partly_boolean or name.casefold().startswith(("is", "hold", "held")))


def _read_flags(table: Table, columns: Mapping[str, int], at: int, *, is_named: bool) -> list[bool]:
    cells = table.column(at)
    counts = Counter(cells)
    true = set(filter(_TRUE.fullmatch, counts))
    for cell in counts:
        if not (cell in true or _FALSE.fullmatch(cell) or is_blank(cell)):
            problem = f"{table.where(cells.index(cell))} has {cell[:40]!r}. Write True or False"
            raise _not_understood(table, columns, at, problem)
    share = sum(counts[cell] for cell in true) / len(cells)
    if not is_named and "".join(words_of(table.name(at))) in ("valid", "isvalid") and _MOST_VALIDATION < share < 1:
        raise SemAlignError(
            f"In {table.path}, {table.name(at)!r} is true for {share:.0%} of the rows. If it marks validation images, "
            f"add {table.columns_setting({**columns, 'split': at})}.\n"
            f"If it marks usable ones, delete the other rows, or add {table.columns_setting(columns)} to use them all."
        )
    return [cell in true for cell in cells]


def _not_understood(table: Table, columns: Mapping[str, int], at: int, problem: str) -> SemAlignError:
    without_split = {role: column for role, column in columns.items() if role != "split"}
    return SemAlignError(
        f"{problem} under {table.name(at)!r}.\n"
        f"If that column reserves no rows, add {table.columns_setting(without_split)}."
    )
