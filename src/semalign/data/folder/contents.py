"""What a user's folder holds: each image's label, domain, split and group, from its folders or from a table."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from semalign.config.option import AUTO
from semalign.data.digests import file_digests
from semalign.data.folder.groups import describe_groups
from semalign.data.folder.label_names import ImageEntry, check_spellings, missing_labels
from semalign.data.folder.label_table import as_on_disk, read_label_table
from semalign.data.folder.layouts import find_layout, read_layout
from semalign.data.folder.table_columns import NO_COLUMN
from semalign.data.folder.unlisted import find_unlisted, report_unlisted
from semalign.data.images.listing import list_folder
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, join_names
from semalign.utils.fingerprints import locate
from semalign.utils.log import logger


@dataclass(frozen=True)
class FolderContents:
    root: Path
    entries: list[ImageEntry]
    digests: dict[str, str]
    layout: str  # empty for a table
    non_images: list[str]

    @cached_property
    def domains(self) -> list[str]:
        return sorted({entry.domain for entry in self.entries})


def read_contents(request: DataRequest, labeled: Collection[str] = ()) -> FolderContents:
    """`labeled` has the paths that DATASET.MORE_LABELS labels. A table that lists those does not reserve them."""
    root = Path(request.root).expanduser().absolute()
    if not request.root or not root.is_dir():
        raise SemAlignError(f"--root must name the folder of your images; '{request.root}' is not a folder.")
    literal, where = request.literal_labels, root
    if request.table:
        if request.layout not in (AUTO, ""):
            raise SemAlignError("DATASET.TABLE takes the place of the folders. Leave out DATASET.LAYOUT.")
        where, layout, non_images = Path(locate(request.table, request.root)), "", list[str]()
        entries = read_label_table(where, request.columns, group=request.group, literal=literal)
        entries = [each if each.path.isascii() else each._replace(path=as_on_disk(root, each.path)) for each in entries]
    else:
        _refuse_table_settings(request)
        paths, non_images = list_folder(root, request.suffixes)
        is_guessed, needs_labels = request.layout in (AUTO, ""), request.needs_labels and not request.more_labels
        domains = [*request.source_domains, *request.target_domains]
        layout = find_layout(root, paths, needs_labels=needs_labels, domains=domains) if is_guessed else request.layout
        entries = read_layout(root, paths, layout, literal=literal, needs_labels=needs_labels)
        if request.group.casefold() == NO_COLUMN:
            entries = [entry._replace(group="") for entry in entries]
        elif "group" in layout.split("/"):
            logger.info(describe_groups(entries, f"the level 'group' of the folders {layout}"))

    if not literal and (missing := missing_labels({entry.class_name for entry in entries}, where) - {""}):
        entries = [entry._replace(class_name="") if entry.class_name in missing else entry for entry in entries]
    check_spellings({entry.class_name for entry in entries}, "classes", where, only_case=literal)
    check_spellings({entry.domain for entry in entries}, "domains", where, only_case=literal)

    digests = file_digests(root, (entry.path for entry in entries), use_cache=bool(request.cache))
    if not request.table:
        return FolderContents(root, entries, digests, layout, non_images)
    if not any(digests.values()):
        raise SemAlignError(
            f"None of the {len(digests):,} images of {where} is in {root}: {join_names(digests, 3)}.\n"
            "The table's paths start at --root; check it."
        )
    unlisted = find_unlisted(root, where, entries, request, labeled)
    report_unlisted(root, unlisted)
    if used := [entry.path for entry in unlisted.used]:
        digests |= file_digests(root, used, use_cache=bool(request.cache))
    return FolderContents(root, entries + unlisted.used, digests, layout, non_images)


def _refuse_table_settings(request: DataRequest) -> None:
    if request.group.casefold() not in (AUTO, NO_COLUMN, ""):
        raise SemAlignError(
            f"DATASET.GROUP names the column {request.group!r}, but there is no table. Add DATASET.TABLE, or set "
            "DATASET.GROUP auto.\nFolders give groups by a level of DATASET.LAYOUT, as in class/group."
        )
    if request.unlisted == "unlabeled":
        raise SemAlignError(
            "DATASET.UNLISTED is for the images that a table omits, but there is no table. Add DATASET.TABLE, or set "
            "DATASET.UNLISTED auto.\nAmong folders, unlabeled images go in one that is named 'unlabeled'."
        )
