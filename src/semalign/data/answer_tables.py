"""The tables of DATASET.MORE_LABELS: a person's answers to `suggest` or `audit`, or any other labels by path."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from semalign.config.option import AUTO
from semalign.data.columns import ROLES, Table, columns_called, find_header, open_table
from semalign.data.groups import read_groups
from semalign.data.label_table import as_names
from semalign.data.listing import clean_path
from semalign.data.names import ONE_DOMAIN
from semalign.data.split_columns import read_splits
from semalign.errors import SemAlignError, first_line

MARK_COLUMN, MARKED_DIGITS = "content", 12


class FilledRow(NamedTuple):
    path: str
    label: str
    mark: str  # as `mark_of` gave it, or empty


def header_of(path: Path) -> list[str]:
    """The column names in lower case; empty if the table cannot be read by the usual names."""
    try:
        return [cell.strip().casefold() for cell in find_header(path)[0]]
    except SemAlignError:
        return []


def is_for_review(path: Path) -> bool:
    """Whether `suggest` or `audit` wrote it. Such a table lists a few images, so it cannot stand for the folders."""
    return {"number", "guess", "probability"} <= set(header_of(path))


def filled_labels(path: Path, column_names: Sequence[str] = ()) -> list[FilledRow]:
    """The rows that have a label. `column_names` serve where the usual names do not."""
    table, columns = _open_labels(path, column_names)
    paths, labels = map(clean_path, table.column(columns["path"])), as_names(table.column(columns["label"]), False)
    marks = next(map(table.column, columns_called(table.header, MARK_COLUMN)), [""] * len(labels))
    return [row for row in map(FilledRow, paths, labels, marks) if row.label]


def mark_of(path: str, digest: str) -> str:
    """What a table for review holds beside a path, so that an answer finds its image after files were renamed."""
    return f"{_mark_of_path(path)}{digest[:MARKED_DIGITS]}"


def marked_digest(row: FilledRow, path: str) -> str:
    """The start of the digest of the image that the row was written for. Empty if a person has typed its path."""
    start = _mark_of_path(path)
    return row.mark.removeprefix(start) if row.mark.startswith(start) else ""


def division_in(path: Path, column_names: Sequence[str] = ()) -> tuple[set[str], set[str]]:
    """In a table of labels, the paths of the rows that it reserves for scoring, and of those that it puts in groups."""
    table, columns = _open_labels(path, column_names)
    paths, labels = list(map(clean_path, table.column(columns["path"]))), table.column(columns["label"])
    try:
        splits = read_splits(table, columns, [False] * len(paths), search=True)
    except SemAlignError as error:
        raise SemAlignError(f"{first_line(error)}.\nIf that column reserves no rows, delete it.") from None
    groups = read_groups(table, AUTO, {*columns.values(), *splits.columns}, paths, labels, [ONE_DOMAIN] * len(paths))
    reserved = {each for each, part in zip(paths, splits.parts, strict=True) if part in ("val", "test")}
    return reserved, {each for each, group in zip(paths, groups.names, strict=True) if group}


def _open_labels(path: Path, column_names: Sequence[str]) -> tuple[Table, dict[str, int]]:
    try:
        return open_table(path, roles=ROLES[:2])
    except SemAlignError:
        if not column_names:
            raise
        return open_table(path, column_names[:2])


def _mark_of_path(path: str) -> str:
    return f"id-{zlib.crc32(path.encode(errors='surrogatepass')):08x}-"
