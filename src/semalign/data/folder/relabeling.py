"""Apply extra labels (`--labels`, DATASET.MORE_LABELS), which override those of the folders or the main table.

A run stores its extra labels by image content, so a label follows its image through any rename or move, and outlives
the table that gave it. The most recent label for an image wins, whether it comes from a later table, from a row that
was edited after it was read, or from a change to the image's own folder or row in the main table.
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
from semalign.data.folder.label_names import ImageEntry, means_unlabeled
from semalign.data.folder.label_table import (
    CONTENT_ID_COLUMN,
    DIGEST_PREFIX_LENGTH,
    LabeledRow,
    digest_prefix_in,
    find_evaluation_and_grouped_paths,
    path_on_disk,
    read_labeled_rows,
)
from semalign.data.folder.table_columns import NO_COLUMN
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, count_of, join_names, unknown_name
from semalign.utils.fingerprints import locate
from semalign.utils.log import logger


def read_contents_to_relabel(request: DataRequest) -> FolderContents:
    """List a folder's images as `read_contents` does, taking a run's stored labels into account.

    If the main table omits an image, it is normally skipped when another table lists it. That must not happen to an
    image that has a stored label, nor because of a table that such labels came from.
    """
    root = Path(request.root).expanduser().absolute()
    stored = [ExtraLabels.read(Path(name), root) for name in request.more_labels if Path(name).name == LABELS_FILE]
    tables = [table for each in stored for table in each.tables]
    labeled_paths = {extra.path for each in stored for extra in each.labels}
    return read_contents(replace(request, more_labels=[*request.more_labels, *tables]), labeled_paths)


class Relabeling:
    """The result of applying the files of DATASET.MORE_LABELS to a folder's images, in order.

    Each file is either a table or a run's labels.json. For the latter, the tables that it came from are read again,
    and rows that were added or changed since then apply too. A label applies to all duplicates of its image.

    Args:
        contents: The images, with their original labels.
        identities: Which of the files are duplicates of each other.
        request: The DATASET settings.
        classes: The names of the classes. A label must be one of these, in any case, or `unlabeled`.
        stored: Labels to apply before all the others. Their tables are not read again, because the paths in those
            may be relative to another root.

    Attributes:
        by_path: The extra label of each file that has one. An empty string removes the original label.
        to_store: The labels and tables for a run to store, including the labels of images that are absent.

    Raises:
        SemAlignError: A table names an unknown image or class, gives an image two labels, or has splits or groups
            that would be lost.
    """

    def __init__(
        self,
        contents: FolderContents,
        identities: Identities,
        request: DataRequest,
        classes: Collection[str],
        stored: ExtraLabels | None = None,
    ) -> None:
        self._contents = contents
        self._identities = identities
        self._request = request
        self._classes = {name.casefold(): name for name in classes}
        # In this class, an "image" is an id from `Identities.image`, which is the same for all duplicates.
        self._files_by_image: dict[str, list[ImageEntry]] = defaultdict(list)
        if request.more_labels or stored:
            for entry in contents.entries:
                self._files_by_image[identities.image(entry.path)].append(entry)
        self._paths = {entry.path for files in self._files_by_image.values() for entry in files}
        self._labels_by_image: dict[str, ExtraLabel] = {}
        self._absent_by_digest: dict[str, ExtraLabel] = {}  # these are stored again, as their images may come back
        self._tables: dict[str, LabelsByPath] = {}

        if stored:
            self._apply_stored(stored)
        for name in request.more_labels:
            self._apply_file(name)
        self.by_path = {
            entry.path: self._class_named(extra.label, f"The run's stored label for {extra.path}")
            for image, extra in self._labels_by_image.items()
            for entry in self._files_by_image[image]
        }
        self.to_store = ExtraLabels([*self._absent_by_digest.values(), *self._labels_by_image.values()], self._tables)

    @property
    def entries(self) -> list[ImageEntry]:
        """All the folder's entries, with the extra labels in place of the original ones."""
        labels = self.by_path
        return [e._replace(class_name=labels[e.path]) if e.path in labels else e for e in self._contents.entries]

    def _apply_file(self, name: str) -> None:
        file = Path(locate(name, str(self._contents.root))).absolute()
        if file.name == LABELS_FILE:
            stored = ExtraLabels.read(file, self._contents.root)
            self._apply_stored(stored)
            for table in filter(Path.is_file, map(Path, stored.tables)):
                self._apply_table(table, previous_rows=stored.tables[str(table)])
        elif not file.exists() and file.name in (Path(table).name for table in self._tables):
            logger.warning(f"{name} was not found, so the labels that the run stored from it are used.")
        else:
            self._apply_table(file, previous_rows=None)

    def _apply_stored(self, stored: ExtraLabels) -> None:
        """Apply a run's stored labels, except where an image's original label has changed since."""
        images = self._match_images(stored.labels)
        outdated = []
        for extra in stored.labels:
            if extra.digest not in images:
                self._absent_by_digest[extra.digest] = extra
                continue
            for image in images[extra.digest]:
                current, replaced = set(self._original_labels(image)), set(extra.replaces)
                # Deleting one of several duplicates can remove a label, which is not a change unless none is left.
                is_unchanged = current <= replaced and bool(current) == bool(replaced)
                if is_unchanged:
                    self._labels_by_image[image] = extra
                elif current != {extra.label}:
                    outdated.append(self._files_by_image[image][0].path)
        logger.info(f"Using {count_of(len(self._labels_by_image), 'label')} that the run stored earlier.")
        if outdated:
            logger.info(
                f"Dropped the stored label of {count_of(len(outdated), 'image')} ({join_names(outdated, 3)}) whose "
                "label in the folders or the table has changed since."
            )
        self._tables |= stored.tables

    def _match_images(self, labels: list[ExtraLabel]) -> dict[str, set[str]]:
        """Return each label's images by its digest: the files with the same bytes, or else their near-duplicates."""
        digests = self._contents.digests
        images_by_digest = defaultdict(set)
        for path in self._paths:
            images_by_digest[digests[path]].add(self._identities.image(path))
        found = {extra.digest: images_by_digest[extra.digest] for extra in labels if extra.digest in images_by_digest}
        unmatched = {
            extra.digest: base64.b64decode(extra.signature)
            for extra in labels
            if extra.signature and extra.digest not in found
        }
        if unmatched and self._request.separate_copies is True:
            duplicates = match_duplicates(unmatched, signatures_by_digest(self._contents.root, digests, self._request))
            for digest, matches in duplicates.items():
                found[digest] = set().union(*(images_by_digest[match] for match in matches))
        return found

    def _apply_table(self, table: Path, previous_rows: LabelsByPath | None) -> None:
        """Apply a table's labels, except rows that equal `previous_rows`.

        A blank cell changes nothing, and `unlabeled` removes a label.
        """
        rows = read_labeled_rows(table, self._request.columns)
        labels: dict[str, tuple[str, str]] = {}  # by image: the path of one of its files, and its class
        resolved_paths: dict[str, str] = {}  # by the path as the table spells it
        for row in rows:
            if previous_rows and previous_rows.get(row.path) == row.label:
                continue
            path = resolved_paths[row.path] = self._resolve_path(row, table)
            name = self._class_named(row.label, str(table))
            first_path, first_name = labels.setdefault(self._identities.image(path), (path, name))
            if first_name != name:
                duplicate = "" if first_path == path else f" and its duplicate {first_path!r}"
                raise SemAlignError(
                    f"{table} gives {row.path!r}{duplicate} two labels, {first_name or 'unlabeled'!r} and "
                    f"{name or 'unlabeled'!r}. An image can have only one, so delete one of the rows."
                )
        # A run with the legacy split was started by a release that accepted any table.
        if resolved_paths and not self._request.uses_legacy_split:
            self._refuse_splits_and_groups(table, resolved_paths)
        if not rows and previous_rows is None:
            logger.warning(f"{table} has no label filled in. Was it saved under another name?")
        digests = {path: self._contents.digests[path] for path, _ in labels.values()}
        signatures = signatures_by_digest(self._contents.root, digests, self._request)
        for image, (path, name) in labels.items():
            digest = digests[path]
            signature = base64.b64encode(signatures.get(digest, b"")).decode()
            self._labels_by_image[image] = ExtraLabel(path, digest, name, self._original_labels(image), signature)
        self._tables[str(table)] = {row.path: row.label for row in rows}

    def _resolve_path(self, row: LabeledRow, table: Path) -> str:
        """Return the path of a row's image. In a review table, that is the image that was shown, even if renamed."""
        root, digests = self._contents.root, self._contents.digests
        path = path_on_disk(root, row.path if row.path in self._paths else _unescape(row.path))
        shown_digest = digest_prefix_in(row, row.path) or digest_prefix_in(row, _unescape(row.path))
        if shown_digest and not digests.get(path, "").startswith(shown_digest):
            if shown_digest in self._paths_by_digest_prefix:
                return self._paths_by_digest_prefix[shown_digest]
            if digests.get(path):
                raise SemAlignError(
                    f"{path} has changed since {table} was written, so its label may be meant for another image.\n"
                    f"Delete that row. If the label is still correct, clear the row's '{CONTENT_ID_COLUMN}' cell."
                )
        if path not in self._paths or not digests[path]:
            raise SemAlignError(
                f"{table} labels {row.path!r}, which is not among the dataset's images in {root}.\n"
                "Correct the path, which must start at that folder, or delete the row."
            )
        return path

    @cached_property
    def _paths_by_digest_prefix(self) -> dict[str, str]:
        return {self._contents.digests[path][:DIGEST_PREFIX_LENGTH]: path for path in sorted(self._paths)}

    def _refuse_splits_and_groups(self, table: Path, resolved_paths: Mapping[str, str]) -> None:
        """Refuse splits or groups that the dataset does not already have, since only labels are read from the table."""
        for_evaluation, grouped = find_evaluation_and_grouped_paths(table, self._request.columns)
        if self._request.group.casefold() == NO_COLUMN:
            grouped = set()
        if not (for_evaluation or grouped):
            return
        entries = {entry.path: entry for entry in self._contents.entries}
        for path in sorted((for_evaluation | grouped) & resolved_paths.keys()):
            entry = entries[resolved_paths[path]]
            is_evaluated = entry.split_name in ("val", "test") or entry.domain in self._request.target_domains
            if path in for_evaluation and not is_evaluated:
                lost, column = "marks it as a validation or test image", "split"
            elif path in grouped and not entry.group:
                lost, column = "puts it in a group", "group"
            else:
                continue
            raise SemAlignError(
                f"{table} labels {path!r} and {lost}, but --labels (DATASET.MORE_LABELS) reads only labels.\n"
                f"Give the table to --table, which reads splits and groups too, or delete its {column} column."
            )

    def _original_labels(self, image: str) -> list[str]:
        """Return the labels that the folders or the main table give to an image's files."""
        return sorted({entry.class_name for entry in self._files_by_image[image]} - {""})

    def _class_named(self, label: str, origin: str) -> str:
        """Return the class that a label names, ignoring case, or an empty string for `unlabeled`."""
        if name := self._classes.get(label.casefold()) or self._classes.get(_unescape(label).casefold()):
            return name
        if not label or means_unlabeled(label):
            return ""
        raise SemAlignError(
            f"{origin}: {unknown_name('class', label, sorted(self._classes.values()))}\n"
            "Correct the label in the table. To add a new class, name all the classes with --classes."
        )


def _unescape(cell: str) -> str:
    """Remove the leading apostrophe that stops a spreadsheet from running a cell as a formula."""
    return cell.removeprefix("'")
