"""DATASET.MORE_LABELS: labels that lie over those of the folders or the table, and that a run keeps by content.

A label follows its image through any rename or move, and outlives the table that gave it. The newest word on an image
wins: a later table, a row that was edited since it was read, or a change to the image's own folder or row.
"""

import base64
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from semalign.data.dataset import LABELS_FILE, ExtraLabel, ExtraLabels, LabelsByPath
from semalign.data.duplicates.identities import Identities, signatures_by_digest
from semalign.data.duplicates.search import match_duplicates
from semalign.data.folder.contents import FolderContents, read_contents
from semalign.data.folder.label_names import ImageEntry, says_unlabeled
from semalign.data.folder.label_table import (
    CONTENT_ID_COLUMN,
    MARKED_DIGITS,
    FilledRow,
    as_on_disk,
    division_in,
    filled_labels,
    marked_digest,
)
from semalign.data.folder.table_columns import NO_COLUMN
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, join_names, unknown_name
from semalign.utils.fingerprints import locate
from semalign.utils.log import logger


def read_contents_to_relabel(request: DataRequest) -> FolderContents:
    """As `read_contents`, where the labels that a run keeps count as their tables would."""
    root = Path(request.root).expanduser().absolute()
    kept = [ExtraLabels.read(Path(name), root) for name in request.more_labels if Path(name).name == LABELS_FILE]
    request = replace(request, more_labels=[*request.more_labels, *(table for each in kept for table in each.tables)])
    return read_contents(request, {given.path for each in kept for given in each.labels})


class Relabeling:
    """Reads DATASET.MORE_LABELS in order. `by_path` then has the labels in force, and `to_keep` what a run stores.

    Of a run's labels file, the rows that have been added to its tables or changed there since count too. `kept` lies
    under all that, and its tables are not read again: their paths may be those of another root.
    """

    def __init__(
        self,
        contents: FolderContents,
        identities: Identities,
        request: DataRequest,
        classes: Collection[str],
        kept: ExtraLabels | None = None,
    ) -> None:
        self._contents, self._identities, self._request = contents, identities, request
        self._classes = {name.casefold(): name for name in classes}
        self._files: dict[str, list[ImageEntry]] = defaultdict(list)  # by image
        for entry in contents.entries if request.more_labels or kept else ():
            self._files[identities.image(entry.path)].append(entry)
        self._paths = {entry.path for files in self._files.values() for entry in files}
        self._of_images: dict[str, ExtraLabel] = {}
        self._of_absent_images: dict[str, ExtraLabel] = {}  # by digest; they may come back
        self._tables: dict[str, LabelsByPath] = {}

        if kept:
            self._take_kept(kept)
        for name in request.more_labels:
            file = Path(locate(name, str(contents.root))).absolute()
            if file.name == LABELS_FILE:
                stored = ExtraLabels.read(file, contents.root)
                self._take_kept(stored)
                for table in filter(Path.is_file, map(Path, stored.tables)):
                    self._take_table(table, read_before=stored.tables[str(table)])
            elif not file.exists() and file.name in (Path(table).name for table in self._tables):
                logger.warning(f"{name} is not there, so the labels that the run has kept of it are used.")
            else:
                self._take_table(file, read_before=None)
        self.by_path = {
            entry.path: self._class_named(given.label, f"The label that the run has kept for {given.path}")
            for image, given in self._of_images.items()
            for entry in self._files[image]
        }
        self.to_keep = ExtraLabels([*self._of_absent_images.values(), *self._of_images.values()], self._tables)

    @property
    def entries(self) -> list[ImageEntry]:
        labels = self.by_path
        return [e._replace(class_name=labels[e.path]) if e.path in labels else e for e in self._contents.entries]

    def _take_kept(self, kept: ExtraLabels) -> None:
        images, outdated = self._images_of(kept.labels), []
        for given in kept.labels:
            if given.digest not in images:
                self._of_absent_images[given.digest] = given
            for image in images.get(given.digest, ()):
                now, then = set(self._own_labels(image)), set(given.replaces)
                if now <= then and bool(now) == bool(then):
                    self._of_images[image] = given
                elif now != {given.label}:
                    outdated.append(self._files[image][0].path)
        logger.info(f"The run keeps {len(self._of_images):,} labels that it was given earlier.")
        if outdated:
            logger.info(
                f"The folders or the table have relabeled these since, and that wins: {join_names(outdated, 3)}."
            )
        self._tables |= kept.tables

    def _images_of(self, labels: list[ExtraLabel]) -> dict[str, set[str]]:
        """By a label's digest, the images here that it is of: the files with those bytes, or else their copies."""
        digests, images = self._contents.digests, defaultdict(set)
        for path in self._paths:
            images[digests[path]].add(self._identities.image(path))
        found = {given.digest: images[given.digest] for given in labels if given.digest in images}
        absent = {g.digest: base64.b64decode(g.signature) for g in labels if g.signature and g.digest not in found}
        if absent and self._request.separate_copies is True:
            copies = match_duplicates(absent, signatures_by_digest(self._contents.root, digests, self._request))
            found |= {digest: set().union(*(images[each] for each in theirs)) for digest, theirs in copies.items()}
        return found

    def _take_table(self, table: Path, read_before: LabelsByPath | None) -> None:
        """A blank cell says nothing, and `unlabeled` takes a label away."""
        rows, root = filled_labels(table, self._request.columns), self._contents.root
        labels: dict[str, tuple[str, str]] = {}  # a path and its label, by image
        paths: dict[str, str] = {}  # by the path as it is written
        for row in rows:
            written, label, _ = row
            if read_before and read_before.get(written) == label:
                continue
            path = paths[written] = self._path_of(row, table)
            name = self._class_named(label, str(table))
            first, first_name = labels.setdefault(self._identities.image(path), (path, name))
            if first_name != name:
                copy = "" if first == path else f" and its copy {first!r}"
                raise SemAlignError(f"{table} gives {written!r}{copy} two labels. An image takes one: keep one row.")
        if paths and not self._request.uses_legacy_split:  # such a run was begun by a release that took any table
            self._refuse_division(table, paths)
        if not rows and read_before is None:
            logger.warning(f"{table} has no label filled in. Was it saved under another name?")
        digests = {path: self._contents.digests[path] for path, _ in labels.values()}
        signatures = signatures_by_digest(root, digests, self._request)
        for image, (path, name) in labels.items():
            signature = base64.b64encode(signatures.get(digests[path], b"")).decode()
            self._of_images[image] = ExtraLabel(path, digests[path], name, self._own_labels(image), signature)
        self._tables[str(table)] = {row.path: row.label for row in rows}

    def _path_of(self, row: FilledRow, table: Path) -> str:
        """An answer to `suggest` or `audit` goes to the image that was shown, whatever that is called now."""
        root, digests = self._contents.root, self._contents.digests
        path = as_on_disk(root, row.path if row.path in self._paths else _unmarked(row.path))
        shown = marked_digest(row, row.path) or marked_digest(row, _unmarked(row.path))
        if shown and not digests.get(path, "").startswith(shown):
            if shown in self._paths_by_digest:
                return self._paths_by_digest[shown]
            if digests.get(path):
                raise SemAlignError(
                    f"{path} has changed since {table} was written, so its label may be meant for another picture.\n"
                    f"Delete that row; or, if the label still holds, empty the row's cell under '{CONTENT_ID_COLUMN}'."
                )
        if path not in self._paths or not digests[path]:
            raise SemAlignError(f"{table} labels {row.path!r}, which is no image of {root}. Delete that row.")
        return path

    @cached_property
    def _paths_by_digest(self) -> dict[str, str]:
        return {self._contents.digests[path][:MARKED_DIGITS]: path for path in sorted(self._paths)}

    def _refuse_division(self, table: Path, paths: Mapping[str, str]) -> None:
        """Only labels are taken from the table, so any split or groups in it must be the dataset's already."""
        reserved, grouped = division_in(table, self._request.columns)
        if self._request.group.casefold() == NO_COLUMN:
            grouped = set()
        entries = {entry.path: entry for entry in self._contents.entries} if reserved or grouped else {}
        for written in filter(paths.__contains__, sorted(reserved | grouped)):
            entry = entries[paths[written]]
            is_scored = entry.split_name in ("val", "test") or entry.domain in self._request.target_domains
            loses_its_split = written in reserved and not is_scored
            if loses_its_split or (written in grouped and not entry.group):
                what = "reserves it for scoring" if loses_its_split else "puts it in a group"
                raise SemAlignError(
                    f"{table} labels {written!r} and {what}, but --labels and DATASET.MORE_LABELS give labels alone.\n"
                    "Give the table to --table or DATASET.TABLE, which honour that; or delete that column."
                )

    def _own_labels(self, image: str) -> list[str]:
        return sorted({entry.class_name for entry in self._files[image]} - {""})

    def _class_named(self, label: str, where: str) -> str:
        known: Mapping[str, str] = self._classes
        if name := known.get(label.casefold()) or known.get(_unmarked(label).casefold()):
            return name
        if not label or says_unlabeled(label):
            return ""
        raise SemAlignError(
            f"{where}: {unknown_name('class', label, sorted(known.values()))}\n"
            "Correct it in the table. For a new class, name all classes with --classes or DATASET.CLASSES."
        )


def _unmarked(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell.removeprefix("'")
