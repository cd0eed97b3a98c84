"""A table of images with their labels, and perhaps their domains, splits and groups.

The tables of DATASET.MORE_LABELS: a person's answers to `suggest` or `audit`, or any other labels by path.
"""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from semalign.config.option import AUTO
from semalign.data.dataset import ONE_DOMAIN
from semalign.data.folder.groups import Groups, describe_groups, read_groups
from semalign.data.folder.label_names import (
    DECIMAL,
    ImageEntry,
    SplitName,
    clean_name,
    is_blank,
    split_named,
    whole_number,
)
from semalign.data.folder.table_columns import (
    ROLES,
    SplitColumns,
    Table,
    columns_called,
    find_header,
    open_table,
    read_splits,
)
from semalign.data.images.listing import clean_path
from semalign.errors import SemAlignError, first_line, join_names
from semalign.utils.log import logger

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")

CONTENT_ID_COLUMN, MARKED_DIGITS = "content", 12


def read_label_table(
    path: Path, column_names: Sequence[str] = (), *, group: str = AUTO, literal: bool = False
) -> list[ImageEntry]:
    """`column_names` is DATASET.COLUMNS, and `group` is DATASET.GROUP. The log says how the columns were read."""
    table, columns = open_table(path, column_names)
    if not table.rows:
        raise SemAlignError(f"{path} has no rows below its header. List the images there.")
    for index, (_, row) in enumerate(table.rows):
        if len(row) > len(table.header) and any(map(str.strip, row[len(table.header) :])):
            raise SemAlignError(
                f"{table.where(index)} has more cells than the header. Put quotes around text with a comma."
            )
    paths = list(map(clean_path, table.column(columns["path"])))
    labels = as_names(table.column(columns["label"]), literal)
    domains = as_names(table.column(columns["domain"]), literal) if "domain" in columns else [ONE_DOMAIN] * len(paths)

    no_label = {""} if literal else set(filter(is_blank, set(labels)))
    has_label = [label not in no_label for label in labels]
    splits = read_splits(table, columns, has_label, search=len(column_names) < len(ROLES))
    for index in splits.unlabeled_rows:
        labels[index] = ""
    if not column_names and _are_splits(set(domains)):
        parts = list(map(_more_reserved, splits.parts, map(split_named, domains)))
        splits = splits._replace(parts=parts, columns=[*splits.columns, columns["domain"]])
        domains = [ONE_DOMAIN] * len(paths)
    groups = read_groups(table, group, {*columns.values(), *splits.columns}, paths, labels, domains)

    entries: dict[str, ImageEntry] = {}
    for index, entry in enumerate(map(ImageEntry, paths, labels, domains, splits.parts, groups.names, groups.possible)):
        if not entry.path or not entry.domain:
            missing = "domain" if entry.path else "path"
            raise SemAlignError(f"{table.where(index)} has no {missing}. Fill it in, or delete the row.")
        if _CONTROL_CHARACTER.search("".join(entry[:3])):
            raise SemAlignError(f"{table.where(index)} has a control character, in {entry[:3]}. Remove it.")
        if entries.setdefault(entry.path, entry)[:-1] != entry[:-1]:  # its possible groups may differ
            raise SemAlignError(
                f"{table.where(index)} lists {entry.path} again, with another label, domain or split. "
                "An image takes one: keep one row."
            )
    _report_columns(table, columns, splits, groups, list(entries.values()))
    return list(entries.values())


def as_on_disk(root: Path, path: str) -> str:
    """An accent can be one character or two, and a table need not agree with the disk."""
    if path.isascii():
        return path
    spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return next((spelling for spelling in spellings if (root / spelling).exists()), path)


def as_names(cells: list[str], literal: bool) -> list[str]:
    """A column of whole numbers with a gap in it is saved as 1.0 or 1.0e+00, which is the class 1."""
    names = {cell: clean_name(cell) for cell in set(cells)}
    numbers = {cell: whole_number(name) for cell, name in names.items() if DECIMAL.fullmatch(name)}
    if not literal and all(numbers.values()):
        names |= numbers
    return [names[cell] for cell in cells]


def _are_splits(domains: set[str]) -> bool:
    parts = set(map(split_named, domains))
    return None not in parts and "train" in parts


def _more_reserved(first: SplitName | None, second: SplitName | None) -> SplitName | None:
    return max(first, second, key=[None, "train", "val", "test"].index)


def _report_columns(
    table: Table, columns: dict[str, int], splits: SplitColumns, groups: Groups, entries: list[ImageEntry]
) -> None:
    def quoted(places: Sequence[int]) -> str:
        return join_names((f"'{table.name(at)}'" for at in places), 20)

    if splits.columns:
        counts = Counter(entry.split_name or "train" for entry in entries)
        sizes = ", ".join(f"{counts[part]:,} {part}" for part in ("train", "val", "test") if counts[part])
        logger.info(f"Splits, from the table's {quoted(splits.columns)}: {sizes}.")
    if splits.unlabeled_rows:
        logger.info(f"Rows whose split says unlabeled, and which get no label: {len(splits.unlabeled_rows):,}.")
    if groups.columns:
        logger.info(describe_groups(entries, f"the table's {quoted(groups.columns)}"))
    for at, reason in groups.rejected.items():
        logger.info(f"The column {quoted([at])} gives no groups, because it {reason}. DATASET.GROUP can name it.")
    known = {*columns.values(), *splits.columns, *groups.columns}
    if others := [at for at in range(len(table.header)) if at not in known and table.name(at)]:
        logger.info(f"Columns of {table.path.name} that are not read: {quoted(others)}.")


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


def is_review_table(path: Path) -> bool:
    """Whether `suggest` or `audit` wrote it. Such a table lists a few images, so it cannot stand for the folders."""
    return {"number", "guess", "probability"} <= set(header_of(path))


def filled_labels(path: Path, column_names: Sequence[str] = ()) -> list[FilledRow]:
    """The rows that have a label. `column_names` serve where the usual names do not."""
    table, columns = _open_labels(path, column_names)
    paths, labels = map(clean_path, table.column(columns["path"])), as_names(table.column(columns["label"]), False)
    marks = next(map(table.column, columns_called(table.header, CONTENT_ID_COLUMN)), [""] * len(labels))
    return [row for row in map(FilledRow, paths, labels, marks) if row.label]


def content_id(path: str, digest: str) -> str:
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
