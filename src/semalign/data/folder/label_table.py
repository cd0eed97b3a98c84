"""Read label tables, of which there are two kinds.

- The main table (`--table`, DATASET.TABLE) lists a dataset's images with their labels, and optionally their domains,
  splits and groups. `read_label_table` reads it.
- A table of extra labels (`--labels`, DATASET.MORE_LABELS) only labels images that the dataset already has. It is
  often a review table that `suggest` or `audit` wrote and a person filled in. `read_labeled_rows` reads it.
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
    Table,
    columns_called,
    find_header,
    open_table,
)
from semalign.data.folder.table_splits import TableSplits, read_splits
from semalign.data.images.listing import clean_path
from semalign.errors import SemAlignError, count_of, join_names
from semalign.utils.log import logger

CONTENT_ID_COLUMN = "content"  # the column of a review table that holds each row's `content_id`
DIGEST_PREFIX_LENGTH = 12  # the number of characters of an image's digest that its `content_id` holds

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class LabeledRow(NamedTuple):
    """A row of a table of extra labels.

    Attributes:
        path: The image's path, as the table spells it.
        label: The label, which is not empty.
        content_id: The row's cell in `CONTENT_ID_COLUMN`, or an empty string if the table has no such column.
    """

    path: str
    label: str
    content_id: str


def read_label_table(
    path: Path, column_names: Sequence[str] = (), *, group: str = AUTO, literal: bool = False
) -> list[ImageEntry]:
    """Read a dataset's main table, and log how its columns were interpreted.

    Args:
        path: A CSV file or a workbook.
        column_names: DATASET.COLUMNS: the columns of the path, the label, and optionally the domain and the split.
            If it is empty, the columns are detected by their names.
        group: DATASET.GROUP: the name of the group column, `auto` or `none`.
        literal: DATASET.LITERAL_LABELS: take labels as they are written, so that `-1` and `1.0` are classes.

    Returns:
        One entry for each distinct path, in the table's order. Placeholders such as `n/a` are still there as labels.

    Raises:
        SemAlignError: The table cannot be read, its columns are ambiguous, or a row is incomplete or contradicts
            another.
    """
    table, columns = open_table(path, column_names)
    _check_rows(table)
    paths = list(map(clean_path, table.column(columns["path"])))
    labels = _as_names(table.column(columns["label"]), literal=literal)
    domains = [ONE_DOMAIN] * len(paths)
    if "domain" in columns:
        domains = _as_names(table.column(columns["domain"]), literal=literal)

    missing_labels = {""} if literal else set(filter(is_blank, set(labels)))
    has_label = [label not in missing_labels for label in labels]
    splits = read_splits(table, columns, has_label, detect=len(column_names) < len(ROLES))
    for index in splits.unlabeled_rows:
        labels[index] = ""
    if not column_names and _are_split_names(set(domains)):  # a column such as `source` may hold train and test
        split_names = list(map(_stricter_split, splits.names, map(split_named, domains)))
        splits = splits._replace(names=split_names, columns=[*splits.columns, columns["domain"]])
        domains = [ONE_DOMAIN] * len(paths)
    groups = read_groups(table, group, {*columns.values(), *splits.columns}, paths, labels, domains)

    entries: dict[str, ImageEntry] = {}
    for index, entry in enumerate(map(ImageEntry, paths, labels, domains, splits.names, groups.names, groups.possible)):
        if not entry.path or not entry.domain:
            missing = "domain" if entry.path else "path"
            raise SemAlignError(f"{table.locate_row(index)} has no {missing}. Fill it in, or delete the row.")
        texts = entry.path, entry.class_name, entry.domain
        if _CONTROL_CHARACTER.search("".join(texts)):
            raise SemAlignError(
                f"{table.locate_row(index)} has a control character in its path, label or domain: {texts}. Remove it."
            )
        first = entries.setdefault(entry.path, entry)
        if first[:-1] != entry[:-1]:  # the last field, `possible_groups`, may differ
            raise SemAlignError(
                f"{table.locate_row(index)} lists {entry.path} again, with a different label, domain or split. "
                "Keep only one row for that image."
            )
    _log_columns(table, columns, splits, groups, list(entries.values()))
    return list(entries.values())


def read_labeled_rows(path: Path, column_names: Sequence[str] = ()) -> list[LabeledRow]:
    """Read a table of extra labels, and return the rows whose label is filled in.

    Args:
        path: A CSV file or a workbook.
        column_names: DATASET.COLUMNS. It is used only if the path and label columns cannot be detected.
    """
    table, columns = _open_extra_labels(path, column_names)
    paths = map(clean_path, table.column(columns["path"]))
    labels = _as_names(table.column(columns["label"]), literal=False)
    id_columns = columns_called(table.header, CONTENT_ID_COLUMN)
    content_ids = table.column(id_columns[0]) if id_columns else [""] * len(labels)
    return [row for row in map(LabeledRow, paths, labels, content_ids) if row.label]


def find_evaluation_and_grouped_paths(path: Path, column_names: Sequence[str] = ()) -> tuple[set[str], set[str]]:
    """Return the paths that a table of extra labels puts in val or test, and those that it puts in a group."""
    table, columns = _open_extra_labels(path, column_names)
    paths = list(map(clean_path, table.column(columns["path"])))
    labels = table.column(columns["label"])
    try:
        splits = read_splits(table, columns, [False] * len(paths), detect=True)
    except SemAlignError as error:
        cause = str(error).partition("\n")[0]  # the second line offers DATASET.COLUMNS, which would not help here
        raise SemAlignError(f"{cause}\nIf the column does not mark validation or test images, delete it.") from None
    groups = read_groups(table, AUTO, {*columns.values(), *splits.columns}, paths, labels, [ONE_DOMAIN] * len(paths))
    for_evaluation = {image for image, split in zip(paths, splits.names, strict=True) if split in ("val", "test")}
    grouped = {image for image, group in zip(paths, groups.names, strict=True) if group}
    return for_evaluation, grouped


def header_of(path: Path) -> list[str]:
    """Return a table's column names in lower case, or an empty list if no path and label columns are detected."""
    try:
        header, _, _ = find_header(path)
    except SemAlignError:
        return []
    return [cell.strip().casefold() for cell in header]


def is_review_table(path: Path) -> bool:
    """Return whether `suggest` or `audit` wrote this table. It then lists only a few images, not a whole dataset."""
    return {"number", "guess", "probability"} <= set(header_of(path))


def content_id(path: str, digest: str) -> str:
    """Return the id that a review table stores beside a path, so that a label finds its image after a rename.

    The id is a checksum of the path, followed by the start of the digest of the image's bytes.
    """
    return f"{_path_checksum(path)}{digest[:DIGEST_PREFIX_LENGTH]}"


def digest_prefix_in(row: LabeledRow, path: str) -> str:
    """Return the start of the digest in a row's content id.

    The result is empty if the row has no id, or if the id was not written for `path`: a person has then edited the
    path, and means that image.
    """
    checksum = _path_checksum(path)
    return row.content_id.removeprefix(checksum) if row.content_id.startswith(checksum) else ""


def path_on_disk(root: Path, path: str) -> str:
    """Return the spelling of a table's path that exists under `root`, or the path unchanged if none does.

    An accented letter can be one Unicode character or two, and a table need not agree with the disk.
    """
    if path.isascii():
        return path
    spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return next((spelling for spelling in spellings if (root / spelling).exists()), path)


def _check_rows(table: Table) -> None:
    if not table.rows:
        raise SemAlignError(f"{table.path} has no rows below its header. Add a row for each image.")
    width = len(table.header)
    for index, (_, cells) in enumerate(table.rows):
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise SemAlignError(
                f"{table.locate_row(index)} has more cells than the header. "
                "If a cell contains a comma, put it in double quotes."
            )


def _as_names(cells: list[str], *, literal: bool) -> list[str]:
    """Normalise a column of labels or domains.

    A column of integers with a gap in it is saved as floats, so `1.0` and `1.0e+00` are read as the class `1`.
    """
    names = {cell: clean_name(cell) for cell in set(cells)}
    numbers = {cell: whole_number(name) for cell, name in names.items() if DECIMAL.fullmatch(name)}
    if not literal and all(numbers.values()):
        names |= numbers
    return [names[cell] for cell in cells]


def _are_split_names(domains: set[str]) -> bool:
    splits = set(map(split_named, domains))
    return None not in splits and "train" in splits


def _stricter_split(first: SplitName | None, second: SplitName | None) -> SplitName | None:
    """Return the split that keeps an image further from training."""
    return max(first, second, key=[None, "train", "val", "test"].index)


def _log_columns(
    table: Table, columns: dict[str, int], splits: TableSplits, groups: Groups, entries: list[ImageEntry]
) -> None:
    def named(indices: Sequence[int]) -> str:
        names = join_names((f"'{table.name(column)}'" for column in indices), 20)
        return f"the column {names}" if len(indices) == 1 else f"the columns {names}"

    if splits.columns:
        counts = Counter(entry.split_name or "train" for entry in entries)
        sizes = ", ".join(f"{counts[split]:,} {split}" for split in ("train", "val", "test") if counts[split])
        logger.info(f"Read the splits from {named(splits.columns)}: {sizes}.")
    if splits.unlabeled_rows:
        rows = count_of(len(splits.unlabeled_rows), "row")
        logger.info(f"Ignored any label in {rows} whose split is 'unlabeled'.")
    if groups.columns:
        logger.info(describe_groups(entries, named(groups.columns)))
    for column, reason in groups.rejected.items():
        logger.info(
            f"Took no groups from {named([column])}, because it {reason}. To use it anyway, name it in DATASET.GROUP."
        )
    used = {*columns.values(), *splits.columns, *groups.columns}
    if unused := [column for column in range(len(table.header)) if column not in used and table.name(column)]:
        logger.info(f"Ignored {named(unused)} of {table.path.name}.")


def _open_extra_labels(path: Path, column_names: Sequence[str]) -> tuple[Table, dict[str, int]]:
    """Detect the path and label columns first: `column_names` describes the main table, which may differ."""
    try:
        return open_table(path, roles=("path", "label"))
    except SemAlignError:
        if not column_names:
            raise
        return open_table(path, column_names[:2])


def _path_checksum(path: str) -> str:
    return f"id-{zlib.crc32(path.encode(errors='surrogatepass')):08x}-"
