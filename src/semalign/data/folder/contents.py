"""List the images in a user's folder, each with its label, domain, split and group, from folder names or a table."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from semalign.config.option import AUTO
from semalign.data.digests import file_digests
from semalign.data.folder.groups import describe_groups
from semalign.data.folder.label_names import ImageEntry, check_spellings, find_missing_labels
from semalign.data.folder.label_table import path_on_disk, read_label_table
from semalign.data.folder.layouts import find_layout, read_layout
from semalign.data.folder.table_columns import NO_COLUMN
from semalign.data.folder.unlisted import find_unlisted, log_unlisted
from semalign.data.images.listing import list_folder
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, count_of, join_names
from semalign.utils.fingerprints import locate
from semalign.utils.log import logger


@dataclass(frozen=True)
class FolderContents:
    """All the images of a user's folder, before sources and targets are chosen.

    Attributes:
        root: The absolute path of the folder.
        entries: One entry for each image.
        digests: The digest of each image's bytes, by path. It is empty for a missing file.
        layout: The meaning of each level of folders, such as `domain/class`. It is empty if a table was read.
        non_images: The paths of files that were skipped because they are not images or are broken links.
    """

    root: Path
    entries: list[ImageEntry]
    digests: dict[str, str]
    layout: str
    non_images: list[str]

    @cached_property
    def domains(self) -> list[str]:
        """The names of all the domains, sorted."""
        return sorted({entry.domain for entry in self.entries})


def read_contents(request: DataRequest, extra_labeled: Collection[str] = ()) -> FolderContents:
    """List the images under `request.root`, from the table if there is one and otherwise from the folder names.

    No image is decoded, and the extra labels of DATASET.MORE_LABELS are not applied.

    Args:
        request: The DATASET settings.
        extra_labeled: The paths for which a run has stored extra labels. If the main table omits such an image, it
            is used even though another table nearby lists it.

    Raises:
        SemAlignError: The root is not a folder, or the folders, the table or a label can be read in several ways.
    """
    if not request.root:
        raise SemAlignError("No folder of images was given. Name it as ROOT or with --root.")
    root = Path(request.root).expanduser().absolute()
    if not root.is_dir():
        raise SemAlignError(f"'{request.root}' is not a folder. Give the folder of your images as ROOT or --root.")
    if request.table:
        return _read_from_table(root, request, extra_labeled)
    return _read_from_folders(root, request)


def _read_from_folders(root: Path, request: DataRequest) -> FolderContents:
    _refuse_table_settings(request)
    paths, non_images = list_folder(root, request.suffixes)
    needs_labels = request.needs_labels and not request.more_labels
    layout = request.layout
    if layout in (AUTO, ""):
        named_domains = [*request.source_domains, *request.target_domains]
        layout = find_layout(root, paths, needs_labels=needs_labels, named_domains=named_domains)
    entries = read_layout(root, paths, layout, literal=request.literal_labels, needs_labels=needs_labels)
    if request.group.casefold() == NO_COLUMN:
        entries = [entry._replace(group="") for entry in entries]
    elif "group" in layout.split("/"):
        logger.info(describe_groups(entries, f"the 'group' level of the layout {layout}"))
    entries = _with_checked_names(entries, root, literal=request.literal_labels)
    return FolderContents(root, entries, _digests_of(root, entries, request), layout, non_images)


def _read_from_table(root: Path, request: DataRequest, extra_labeled: Collection[str]) -> FolderContents:
    if request.layout not in (AUTO, ""):
        raise SemAlignError(
            f"DATASET.LAYOUT {request.layout} cannot be used with a table, because the labels then come from the "
            "table and not from folder names.\nSet DATASET.LAYOUT auto, or leave out the table."
        )
    table = Path(locate(request.table, request.root))
    entries = read_label_table(table, request.columns, group=request.group, literal=request.literal_labels)
    entries = [each if each.path.isascii() else each._replace(path=path_on_disk(root, each.path)) for each in entries]
    entries = _with_checked_names(entries, table, literal=request.literal_labels)
    digests = _digests_of(root, entries, request)
    if not any(digests.values()):
        raise SemAlignError(
            f"{table} lists {count_of(len(digests), 'image')} ({join_names(digests, 3)}), but none was found in "
            f"{root}.\nThe table's paths must start at the root folder. Correct them, or give another root."
        )
    unlisted = find_unlisted(root, table, entries, request, extra_labeled)
    log_unlisted(root, unlisted)
    if unlisted.used:
        digests |= _digests_of(root, unlisted.used, request)
    return FolderContents(root, entries + unlisted.used, digests, layout="", non_images=[])


def _with_checked_names(entries: list[ImageEntry], origin: Path, *, literal: bool) -> list[ImageEntry]:
    """Clear labels such as `n/a`, and refuse a class or a domain that is spelt in two ways."""
    if not literal and (missing := find_missing_labels({entry.class_name for entry in entries}, origin) - {""}):
        entries = [entry._replace(class_name="") if entry.class_name in missing else entry for entry in entries]
    check_spellings({entry.class_name for entry in entries}, "classes", origin, only_case=literal)
    check_spellings({entry.domain for entry in entries}, "domains", origin, only_case=literal)
    return entries


def _digests_of(root: Path, entries: list[ImageEntry], request: DataRequest) -> dict[str, str]:
    return file_digests(root, (entry.path for entry in entries), use_cache=bool(request.cache))


def _refuse_table_settings(request: DataRequest) -> None:
    """Refuse the settings that would be ignored without a table."""
    if request.group.casefold() not in (AUTO, NO_COLUMN, ""):
        raise SemAlignError(
            f"DATASET.GROUP names the column {request.group!r}, but there is no table.\nAdd --table. To take groups "
            "from folder names instead, set DATASET.GROUP auto and a layout such as DATASET.LAYOUT class/group."
        )
    if request.unlisted == "unlabeled":
        raise SemAlignError(
            "DATASET.UNLISTED applies to the images that a table omits, but there is no table.\n"
            "Add --table, or set DATASET.UNLISTED auto and put the unlabeled images in a folder named 'unlabeled'."
        )
