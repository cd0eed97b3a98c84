"""A table of images with their labels, and perhaps their domains, splits and groups."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from semalign.config.option import AUTO
from semalign.data.columns import ROLES, Table, open_table
from semalign.data.groups import Groups, describe_groups, read_groups
from semalign.data.listing import clean_path
from semalign.data.names import DECIMAL, ONE_DOMAIN, Entry, Part, clean_name, is_blank, part_named, whole_number
from semalign.data.split_columns import Splits, read_splits
from semalign.errors import SemAlignError, some
from semalign.log import logger

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def read_label_table(
    path: Path, column_names: Sequence[str] = (), *, group: str = AUTO, literal: bool = False
) -> list[Entry]:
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
        parts = list(map(_more_reserved, splits.parts, map(part_named, domains)))
        splits = splits._replace(parts=parts, columns=[*splits.columns, columns["domain"]])
        domains = [ONE_DOMAIN] * len(paths)
    groups = read_groups(table, group, {*columns.values(), *splits.columns}, paths, labels, domains)

    entries: dict[str, Entry] = {}
    for index, entry in enumerate(map(Entry, paths, labels, domains, splits.parts, groups.names, groups.possible)):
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
    parts = set(map(part_named, domains))
    return None not in parts and "train" in parts


def _more_reserved(first: Part | None, second: Part | None) -> Part | None:
    return max(first, second, key=[None, "train", "val", "test"].index)


def _report_columns(
    table: Table, columns: dict[str, int], splits: Splits, groups: Groups, entries: list[Entry]
) -> None:
    def quoted(places: Sequence[int]) -> str:
        return some((f"'{table.name(at)}'" for at in places), 20)

    if splits.columns:
        counts = Counter(entry.part or "train" for entry in entries)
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
