"""DATASET.MORE_LABELS: tables whose labels lie over those of the folders, as `suggest` and `audit` write them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from semalign.data.label_table import as_on_disk, filled_labels, header_of
from semalign.data.names import Entry, says_unlabeled
from semalign.errors import SemAlignError, unknown
from semalign.fingerprints import locate
from semalign.log import logger


def is_for_review(table: Path) -> bool:
    """Whether `suggest` or `audit` wrote it. Such a table lists a few images, so it cannot stand for the folders."""
    return {"number", "guess", "probability"} <= set(header_of(table))


def read_more_labels(
    tables: Sequence[str], root: Path, entries: Sequence[Entry], classes: Collection[str]
) -> dict[str, str]:
    """By path, the last table's label. A blank cell says nothing, and `unlabeled` takes a label away."""
    paths, labels = {entry.path for entry in entries}, dict[str, str]()
    known = {name.casefold(): name for name in classes}
    for table in tables:
        of_table: dict[str, str] = {}
        for written, label in filled_labels(Path(locate(table, str(root)))):
            path = as_on_disk(root, written if written in paths else _unmarked(written))
            if path not in paths:
                raise SemAlignError(f"{table} labels {written!r}, which is no image of {root}. Delete that row.")
            name = _class_named(label, known, table)
            if of_table.setdefault(path, name) != name:
                raise SemAlignError(f"{table} gives {written!r} two labels. An image takes one: keep one row.")
        if not of_table:
            logger.warning(f"{table} has no label filled in. Was it saved under another name?")
        labels |= of_table
    return labels


def _class_named(label: str, known: Mapping[str, str], table: str) -> str:
    if name := known.get(label.casefold()) or known.get(_unmarked(label).casefold()):
        return name
    if says_unlabeled(label):
        return ""
    raise SemAlignError(
        f"{table}: {unknown('class', label, sorted(known.values()))}\n"
        "Correct it, or leave it blank. For a new class, name all classes with --classes or DATASET.CLASSES."
    )


def _unmarked(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell.removeprefix("'")
