"""Read the columns of a table that assign its rows to train, val or test.

Such a column holds either names (`split`, `Usage`) or a boolean flag (`is_valid`, `holdout`). `read_splits` finds and
reads both kinds.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from semalign.data.folder.label_names import (
    SplitName,
    is_blank,
    means_unlabeled,
    split_named,
    splits_mentioned,
    words_of,
)
from semalign.data.folder.table_columns import Table
from semalign.errors import SemAlignError

# Names of split columns, from those that always hold a split to those that do only if they have a val or test row.
_ALWAYS_SPLITS = re.compile(r".*(split|partition)s?|split(name|id|type)|train(val)?test")
_OFTEN_SPLITS = {"split", "partition", "set", "subset", "part", "phase", "usage", "dataset"}
_SOMETIMES_SPLITS = {"fold", "stage", "mode", "purpose", "role", "use", "cohort"}
_SAMPLE_ROWS = 20  # a column with any other name is examined only if one of its first rows mentions a split
# Words in the cells of a split column.
_QUALIFIERS = {"public", "private", "id", "ood", "iid", "internal", "external", "final", "hidden", "a", "b"}
_NEGATIONS = {"no", "not", "non", "without", "exclude", "excluded"}
_TRAIN_SYNONYMS = {"trainval", "trainvalid", "trainvalidation", "labeled", "labelled"}
# The names and cells of flag columns.
_FLAG_FILLERS = {"is", "in", "for", "use", "used", "as", "only", "flag", "sample", "ood", "public", "private"}
_TRUE = re.compile(r"true|t|yes|y|x|1([.,]0+)?", re.IGNORECASE)
_FALSE = re.compile(r"false|f|no|n|0([.,]0+)?", re.IGNORECASE)
_MAX_VAL_FRACTION = 0.8  # if `is_valid` is true for more of the rows, it probably means that an image is usable


class TableSplits(NamedTuple):
    """The splits that a table assigns to its rows.

    Attributes:
        names: Each row's split, or None if the table assigns it none.
        columns: The indices of the columns that were read.
        unlabeled_rows: The indices of the rows whose split is called `unlabeled`. Their labels are to be ignored.
    """

    names: list[SplitName | None]
    columns: list[int]
    unlabeled_rows: list[int]


def read_splits(table: Table, columns: Mapping[str, int], has_label: Sequence[bool], *, detect: bool) -> TableSplits:
    """Read which split each row of a table is in.

    Args:
        table: The table.
        columns: The index of the column for each role, from `open_table`.
        has_label: Whether each row has a label. Beside train rows, only an unlabeled row may have a blank split.
        detect: Look for split columns among all those that have no other role. If it is False, only the column
            `columns["split"]` is read, if there is one.

    Raises:
        SemAlignError: A split column has a value that is not understood, or two split columns disagree. The first
            line of the message gives the cause, and the second the DATASET.COLUMNS override that resolves it.
    """
    if detect:
        candidates = [column for column in range(len(table.header)) if column not in columns.values()]
    else:
        candidates = [columns["split"]] if "split" in columns else []
    flag_columns = [column for column in candidates if _is_flag_column(table, column)]
    name_columns = [column for column in candidates if column not in flag_columns]
    if detect:
        name_columns = [column for column in name_columns if _is_split_column(table, column)]

    splits_in = {column: _read_split_names(table, columns, column, has_label) for column in name_columns}
    # A column that says only `train` gives way to one that has val or test rows.
    name_columns = [column for column in name_columns if {"val", "test"} & set(splits_in[column])] or name_columns[:1]
    splits: list[SplitName | None] = [None] * len(table.rows)
    unlabeled_rows: list[int] = []
    if name_columns:
        first, *others = name_columns
        for other in others:
            if splits_in[other] != splits_in[first]:
                raise SemAlignError(
                    f"In {table.path}, the columns {table.name(first)!r} and {table.name(other)!r} both look like "
                    "the split, but they disagree.\nChoose one by naming it after the path, label and domain, as in "
                    f"{table.columns_setting({**columns, 'split': first})}."
                )
        splits = splits_in[first]
        cells = table.column(first)
        unlabeled = set(filter(means_unlabeled, set(cells)))
        unlabeled_rows = [index for index, cell in enumerate(cells) if cell in unlabeled]

    # `is_train` comes last: where it is false, the row is a test row only if no other column says that it is val.
    for column in sorted(flag_columns, key=lambda column: _flagged_split(table.name(column)) == "train"):
        flagged = _flagged_split(table.name(column))
        flags = _read_flags(table, columns, column, is_named=not detect)
        splits = [_apply_flag(split, flagged, flag) for split, flag in zip(splits, flags, strict=True)]
    if detect and not {"val", "test"} & set(splits):
        splits = [None] * len(splits)
    return TableSplits(splits, sorted(name_columns + flag_columns), unlabeled_rows)


def _split_in(cell: str) -> SplitName | None:
    """Return the split that a cell means. `PublicTest` and `id_val` mean one; `train_test` and `not_test` do not."""
    words, splits = words_of(cell), splits_mentioned(cell)
    if "".join(words) in _TRAIN_SYNONYMS:
        return "train"
    if _NEGATIONS.intersection(words) or ("train" in splits and len(splits) > 1):
        return None
    return "test" if "test" in splits else next(iter(splits), None)


def _clearly_names_a_split(cell: str) -> bool:
    """Return whether a cell can only be a split, as `test` and `ood_test` can.

    `test tube` is not one, and `dev` and `evaluation` are also phases of a study.
    """
    core = "".join(word for word in words_of(cell) if word not in _QUALIFIERS)
    return bool(re.fullmatch(r"(public|private)?(train(ing)?|val(id|idation)?|test(ing)?|h[oe]ldout)(set|data)?", core))


def _is_split_column(table: Table, column: int) -> bool:
    """Return whether a column holds the names of splits. The vaguer its name is, the clearer its values must be."""
    words = words_of(table.name(column))
    if _ALWAYS_SPLITS.fullmatch("".join(words)):
        return True
    is_often = bool(_OFTEN_SPLITS.intersection(words))
    is_sometimes = bool(_SOMETIMES_SPLITS.intersection(words) or _flagged_split(table.name(column)))
    first_cells = Table(table.path, table.header, table.rows[:_SAMPLE_ROWS]).column(column)
    if not (is_often or is_sometimes or any(map(_split_in, first_cells))):
        return False
    values = {cell for cell in set(table.column(column)) if not is_blank(cell)}
    splits = set(map(_split_in, values))
    clear_splits = {_split_in(cell) for cell in values if _clearly_names_a_split(cell)}
    if _has_train_and_evaluation(clear_splits):
        return True
    if _has_train_and_evaluation(splits) and (is_often or None not in splits):
        return True
    if is_often:
        is_coded = words in (["set"], ["subset"]) and len(values) > 1 and values <= {*"0123", "query", "gallery"}
        return is_coded or bool(clear_splits)
    return is_sometimes and bool(clear_splits - {"train"})


def _has_train_and_evaluation(splits: set[SplitName | None]) -> bool:
    return "train" in splits and bool(splits & {"val", "test"})


def _read_split_names(
    table: Table, columns: Mapping[str, int], column: int, has_label: Sequence[bool]
) -> list[SplitName | None]:
    """Return each row's split from a column of names such as `train` and `test`."""
    cells = table.column(column)
    meanings = {cell: _split_in(cell) for cell in set(cells)}
    blanks = set(filter(is_blank, meanings))
    unlabeled = set(filter(means_unlabeled, meanings))
    if "train" not in meanings.values():  # only the val and test rows are marked
        meanings |= dict.fromkeys(blanks - unlabeled, "train")
    for index, cell in enumerate(cells):
        if meanings[cell] or cell in unlabeled:
            continue
        if cell not in blanks:
            raise _bad_split_cell(table, columns, column, index, f"the unknown split {cell[:40]!r}")
        if has_label[index]:
            raise _bad_split_cell(table, columns, column, index, "a label but no split")
    return [meanings[cell] for cell in cells]


def _flagged_split(column_name: str) -> SplitName | None:
    """Return the split that a column such as `is_valid`, `in_test_set` or `holdout` would flag."""
    name = "".join(word for word in words_of(column_name) if word not in _FLAG_FILLERS).removeprefix("is")
    name = re.sub(r"(set|split|image|img|data)$", "", name)
    return "test" if name == "reserved" else split_named(name)


def _is_flag_column(table: Table, column: int) -> bool:
    """Return whether a column is a boolean flag for one split.

    `is_test` and `holdout` always are, but `test` may hold the name of a medical test, and `val` a value.
    """
    name = table.name(column)
    if not _flagged_split(name):
        return False
    values = [cell for cell in set(table.column(column)) if not is_blank(cell)]
    if any(map(_clearly_names_a_split, values)):
        return False
    is_boolean = all(_TRUE.fullmatch(cell) or _FALSE.fullmatch(cell) for cell in values)
    is_partly_boolean = any(cell.casefold() in ("true", "false", "yes", "no") for cell in values)
    return bool(values) and (is_boolean or is_partly_boolean or name.casefold().startswith(("is", "hold", "held")))


def _read_flags(table: Table, columns: Mapping[str, int], column: int, *, is_named: bool) -> list[bool]:
    """Return each row's value in a flag column. `is_named` says that DATASET.COLUMNS names it as the split."""
    name, cells = table.name(column), table.column(column)
    counts = Counter(cells)
    true_cells = set(filter(_TRUE.fullmatch, counts))
    for cell in counts:
        if not (cell in true_cells or _FALSE.fullmatch(cell) or is_blank(cell)):
            raise _bad_split_cell(table, columns, column, cells.index(cell), repr(cell[:40]), "True or False")
    fraction = sum(counts[cell] for cell in true_cells) / len(cells)
    if not is_named and "".join(words_of(name)) in ("valid", "isvalid") and _MAX_VAL_FRACTION < fraction < 1:
        raise SemAlignError(
            f"In {table.path}, the column {name!r} is true for {fraction:.0%} of the rows, so it could mean "
            "'usable' and not 'validation'.\n"
            f"If it marks validation images, add {table.columns_setting({**columns, 'split': column})}. If it marks "
            f"usable images, delete the other rows, or add {table.columns_setting(columns)} to use every row."
        )
    return [cell in true_cells for cell in cells]


def _apply_flag(split: SplitName | None, flagged: SplitName | None, is_set: bool) -> SplitName | None:
    """Return a row's split, given its split so far and its value in the flag column for the split `flagged`."""
    if flagged == "train":
        if split in ("val", "test"):
            return split
        return "train" if is_set else "test"
    if is_set and split != "test":
        return flagged
    return split or "train"


def _bad_split_cell(
    table: Table,
    columns: Mapping[str, int],
    column: int,
    row_index: int,
    found: str,
    expected: str = "train, val or test",
) -> SemAlignError:
    without_split = {role: index for role, index in columns.items() if role != "split"}
    return SemAlignError(
        f"{table.locate_row(row_index)} has {found} in the column {table.name(column)!r}. Write {expected} there.\n"
        f"If the column does not mark validation or test images, add {table.columns_setting(without_split)} to "
        "ignore it."
    )
