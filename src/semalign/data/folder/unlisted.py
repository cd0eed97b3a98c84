"""Decide which of the images that a table omits can be trained on as unlabeled images (DATASET.UNLISTED).

An image may be missing from the table because it is test data, and training on it would then be data leakage. So by
default it is used only if nothing suggests that: not its name, not its folder, and not another table nearby, such as
a `test.csv` or a `sample_submission.csv`. Masks and thumbnails are skipped too.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from semalign.data.dataset import ONE_DOMAIN
from semalign.data.folder.label_names import (
    AUXILIARY_WORDS,
    ImageEntry,
    SplitName,
    caseless,
    clean_name,
    means_unlabeled,
    suggests_evaluation_data,
    words_of,
)
from semalign.data.folder.label_table import header_of
from semalign.data.folder.table_files import WORKBOOK_SUFFIXES, all_text
from semalign.data.images.listing import IMAGE_SUFFIXES, clean_path, is_system_file, list_folder, subfolders
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, count_of, join_names
from semalign.utils.fingerprints import locate
from semalign.utils.log import logger

UNLISTED_DOMAIN = "unlisted"  # for images that `DATASET.UNLISTED unlabeled` includes, if their domain is unknown

_PathParts = tuple[str, ...]  # a path's folders and its file name, in lower case and without the extension

_AUXILIARY_FILE = re.compile(r"(^|[\W_])(mask|seg|segmentation|gt|thumb|thumbnail|depth|overlay|superpixels)[\W\d_]*$")
_TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
# Such files are read only if they have a name like `test`, because every image may have one as its annotation.
_LIST_SUFFIXES = (".txt", ".lst", ".json", ".jsonl")
_CELL = re.compile(r'[^,;|"\t\r\n]+')
_UP_TO_IMAGE_SUFFIX = re.compile(rf"(.+)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b")


class Unlisted(NamedTuple):
    """The images that a table omits.

    Attributes:
        used: The entries of those that are used as unlabeled images.
        skipped: The paths of the others, by a reason that follows "because".
    """

    used: list[ImageEntry]
    skipped: dict[str, list[str]]


def find_unlisted(
    root: Path, table: Path, entries: list[ImageEntry], request: DataRequest, extra_labeled: Collection[str]
) -> Unlisted:
    """Find the images under `root` that the table omits, and decide which to use as unlabeled images.

    Args:
        root: The folder of images.
        table: The path of the main table.
        entries: The images that the table lists.
        request: The DATASET settings. `request.unlisted` is `auto` to use only the images that look safe, `unlabeled`
            to use them all, or `ignore` not to look for any.
        extra_labeled: The paths that have extra labels. They are not skipped for being listed in another table.
    """
    if request.unlisted == "ignore":
        return Unlisted([], {})
    folders = _FolderIndex(root)
    omitted, aliases = _omitted_images(folders, entries, list_folder(root, request.suffixes).images)
    if not omitted:
        return Unlisted([], {})
    folders.add_rows([*entries, *aliases])
    has_domains = any(entry.domain != ONE_DOMAIN for entry in entries)
    split: SplitName | None = "train" if any(entry.split_name for entry in entries) else None

    skipped: dict[str, list[str]] = defaultdict(list)
    if request.unlisted != "unlabeled":
        reasons = _reasons_to_skip(folders, omitted, entries, request, has_domains)
        own_tables = [table, *(Path(locate(name, request.root)) for name in request.more_labels)]
        candidates = [path for path in omitted if path not in reasons and path not in extra_labeled]
        reasons |= _listed_in_other_tables(root, table.parent, candidates, own_tables)
        for path in sorted(reasons):
            skipped[reasons[path]].append(path)
        omitted = [path for path in omitted if path not in reasons]

    def domain_of(path: str) -> str:
        if not has_domains:
            return ONE_DOMAIN
        rows, _ = folders.nearest_rows(_folder_of(path))
        return min(rows.domains) if len(rows.domains) == 1 else UNLISTED_DOMAIN

    return Unlisted([ImageEntry(path, "", domain_of(path), split) for path in omitted], dict(skipped))


def log_unlisted(root: Path, unlisted: Unlisted) -> None:
    """Log how many images the table omits, which of them are used, and why the others are skipped."""

    def count_with_examples(paths: list[str]) -> str:
        return f"{count_of(len(paths), 'image')} ({join_names(paths, 3)})"

    used = [entry.path for entry in unlisted.used]
    total = len(used) + sum(map(len, unlisted.skipped.values()))
    if not total:
        return
    lines = [f"Found {count_of(total, 'image')} in {root} that the table omits."]
    if used:
        lines.append(f"  Using {count_with_examples(used)} as unlabeled. To use none, set DATASET.UNLISTED ignore.")
    if without_domain := sum(entry.domain == UNLISTED_DOMAIN for entry in unlisted.used):
        lines.append(
            f"  Put {count_of(without_domain, 'image')} in the domain '{UNLISTED_DOMAIN}' because the domain cannot "
            "be inferred from the folder."
        )
    for reason, paths in unlisted.skipped.items():
        lines.append(f"  Skipped {count_with_examples(paths)} because {reason}.")
    if unlisted.skipped:
        lines.append(
            "  To use a skipped image, add it to the table with a blank label. To use them all, set DATASET.UNLISTED "
            "unlabeled."
        )
    logger.info("\n".join(lines))


@dataclass
class _ListedRows:
    """A summary of the table's rows for the images in one folder."""

    domains: set[str] = field(default_factory=set)
    has_val_or_test: bool = False


class _FolderIndex:
    """The table's rows by folder. A folder is identified by its real location, however a path spells it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.real_path = cache(self._real_path)
        self.nearest_rows = cache(self._nearest_rows)
        self._directly_in: dict[str, _ListedRows] = defaultdict(_ListedRows)
        self._anywhere_in: dict[str, _ListedRows] = defaultdict(_ListedRows)

    def key(self, path: str) -> tuple[str, str]:
        """Return a key that is the same for every spelling of a file's path."""
        folder, _, name = path.rpartition("/")
        return caseless(self.real_path(folder)), caseless(name)

    def add_rows(self, entries: Iterable[ImageEntry]) -> None:
        """Record each entry's domain and split in its folder and in all the folders above it."""
        for folder, domain, split in {(_folder_of(entry.path), entry.domain, entry.split_name) for entry in entries}:
            own, *parents = self._folder_and_parents(folder)
            for rows in self._directly_in[own], *(self._anywhere_in[each] for each in [own, *parents]):
                rows.domains.add(domain)
                rows.has_val_or_test |= split in ("val", "test")

    def has_rows(self, folder: str) -> bool:
        """Return whether the table lists any image in this folder or below it."""
        return caseless(self.real_path(folder)) in self._anywhere_in

    def _real_path(self, folder: str) -> str:
        """Return a folder's path from the root, with links and `..` resolved."""
        return clean_path(os.path.relpath(os.path.realpath(self.root / folder), os.path.realpath(self.root)))

    def _nearest_rows(self, folder: str) -> tuple[_ListedRows, bool]:
        """Return the rows that are nearest to a folder, and whether their images are directly in it.

        If none are, the rows are all those under the nearest enclosing folder that has any, other than the root.
        """
        own, *parents = self._folder_and_parents(folder)
        if own in self._directly_in:
            return self._directly_in[own], True
        for each in own, *parents:
            if each in self._anywhere_in and each != ".":
                return self._anywhere_in[each], False
        return _ListedRows(), False

    def _folder_and_parents(self, folder: str) -> Iterator[str]:
        real = caseless(self.real_path(folder))
        while real:
            yield real
            real = _folder_of(real)


def _omitted_images(
    folders: _FolderIndex, entries: list[ImageEntry], on_disk: list[str]
) -> tuple[list[str], list[ImageEntry]]:
    """Return the files that no row lists, each once; and an entry for each link that leads to a listed file."""
    listed = {entry.path for entry in entries}
    omitted = [path for path in on_disk if path not in listed]
    if omitted:
        keys = set(map(folders.key, listed))
        omitted = [path for path in omitted if folders.key(path) not in keys]
    if not omitted:
        return [], []
    root = str(folders.root)
    rows = {_file_identity(entry.path if entry.path[0] == "/" else f"{root}/{entry.path}"): entry for entry in entries}
    files: dict[object, str] = {}
    aliases = []
    # If several paths lead to one file, keep the one that suggests evaluation data, so that the file is skipped.
    for path in sorted(omitted, key=lambda path: not _is_evaluation_folder(_folder_of(path))):
        if (identity := _file_identity(f"{root}/{path}")) in rows:
            aliases.append(rows[identity]._replace(path=path))
        else:
            files.setdefault(identity, path)
    return sorted(files.values()), aliases


def _reasons_to_skip(
    folders: _FolderIndex, omitted: list[str], entries: list[ImageEntry], request: DataRequest, has_domains: bool
) -> dict[str, str]:
    """Return a reason for each omitted image that the table, its folder or its own name rules out."""
    if any(entry.group for entry in entries):
        return dict.fromkeys(omitted, "the table has groups, and the group of an omitted image is unknown")
    if all(entry.split_name in ("val", "test") for entry in entries):
        return dict.fromkeys(omitted, "the table lists only validation or test images")
    targets = set(map(clean_name, request.target_domains))
    listed_stems = {folders.key(_without_suffix(entry.path)) for entry in entries}

    @cache
    def folder_reason(folder: str) -> str:
        rows, is_direct = folders.nearest_rows(folder)
        real_name = folders.real_path(folder).rpartition("/")[2]
        if _is_evaluation_folder(folder) or _is_evaluation_folder(real_name):
            return "the folder name suggests validation or test data"
        if not is_direct and any(AUXILIARY_WORDS.intersection(words_of(n)) for n in _unlisted_folders(folder, folders)):
            return "the folder name suggests masks or thumbnails"
        is_unlabeled_folder = any(map(means_unlabeled, [*folder.split("/"), real_name]))
        if rows.has_val_or_test and (is_direct or not is_unlabeled_folder):
            return "the folder also holds validation or test images"
        if rows.domains & targets:
            return "the folder also holds images of the target domain"
        if has_domains and not (is_direct and len(rows.domains) == 1):
            return "the domain cannot be inferred from the folder"
        return ""

    def file_reason(path: str) -> str:
        stem = _without_suffix(path.rpartition("/")[2])
        if suggests_evaluation_data(stem):
            return "the file name suggests validation or test data"
        if _AUXILIARY_FILE.search(stem.casefold()):
            return "the file name suggests masks or thumbnails"
        if folders.key(_without_suffix(path)) in listed_stems:
            return "the table lists the same file name with another extension"
        if path.lower().endswith(".dcm") or not _has_content(folders.root / path):
            return "DICOM files, empty files and broken links cannot be read"
        return ""

    return {path: reason for path in omitted if (reason := folder_reason(_folder_of(path)) or file_reason(path))}


def _unlisted_folders(folder: str, folders: _FolderIndex) -> Iterator[str]:
    """Yield the names of this folder and of its parents, stopping before the first that holds a listed image."""
    while folder and not folders.has_rows(folder):
        folder, _, name = folder.rpartition("/")
        yield name


@lru_cache(maxsize=1024)
def _is_evaluation_folder(folder: str) -> bool:
    return any(map(suggests_evaluation_data, folder.split("/")))


def _file_identity(path: str) -> object:
    """Return a key that is the same for all links to one file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib would triple the time)
    except (OSError, ValueError):
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path  # some network drives have no inode numbers


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _without_suffix(path: str) -> str:
    return os.path.splitext(path)[0]  # noqa: PTH122 (pathlib would triple the time)


def _listed_in_other_tables(
    root: Path, table_folder: Path, images: list[str], own_tables: Collection[Path]
) -> dict[str, str]:
    """Return a reason to skip each of these images that another table nearby lists, by path, file name or bare id."""
    reasons: dict[str, str] = {}
    if not images:
        return reasons
    parts_by_image = {image: _path_parts(_without_suffix(caseless(image))) for image in images}
    for table in _nearby_tables(root, table_folder, images, own_tables):
        try:
            listed = _paths_listed_in(table)
        except SemAlignError:
            return dict.fromkeys(images, f"{table.name} cannot be read, and may be a list of test images") | reasons
        # The other table's paths may start at another folder, so one path need only end with the other.
        listed_tails = {tail for parts in listed for tail in _tails(parts)}
        for image, parts in parts_by_image.items():
            if parts in listed_tails or not listed.isdisjoint(_tails(parts)):
                reasons.setdefault(image, f"an image that {table.name} lists may be test data")
    return reasons


def _nearby_tables(root: Path, table_folder: Path, images: list[str], own_tables: Collection[Path]) -> Iterator[Path]:
    """Yield the tables beside the main table, in the root and its subfolders, and in the folders above the images."""
    image_folders = {Path(folder) for folder in {_folder_of(image) for image in images}}
    parents = {parent for folder in image_folders for parent in folder.parents}
    below_root = {*map(Path, subfolders(root)), *image_folders, *parents}
    seen = {path.resolve() for path in own_tables}
    for folder in sorted({table_folder, root, *(root / each for each in below_root)}):
        for path in sorted(folder / entry.name for entry in os.scandir(folder) if _could_list_test_images(entry.name)):
            if path.is_file() and path.resolve() not in seen and not _is_semalign_output(path):
                seen.add(path.resolve())
                yield path


def _could_list_test_images(file_name: str) -> bool:
    stem, name = file_name.rpartition(".")[0], file_name.lower()
    is_table = name.endswith(_TABLE_SUFFIXES) or (name.endswith(_LIST_SUFFIXES) and suggests_evaluation_data(stem))
    is_lock_file = name.startswith("~$")  # Excel keeps one beside each open workbook
    return is_table and not (is_system_file(name) or is_lock_file or means_unlabeled(stem))


def _is_semalign_output(table: Path) -> bool:
    """Return whether `suggest`, `audit` or `predict` wrote a table. Those list unlabeled images, not test images."""
    header = set(header_of(table))
    return "probability" in header and bool(header & {"guess", "unsure"})


def _paths_listed_in(table: Path) -> set[_PathParts]:
    cells = {cell.strip(" '") for cell in set(_CELL.findall(caseless(all_text(table))))}
    paths = {match[1] for cell in cells if (match := _UP_TO_IMAGE_SUFFIX.match(cell))}
    if not paths:  # in a table without file names, any cell may be an id, and so may the first word of a line
        paths = cells | {cell.partition(" ")[0] for cell in cells}
    return set(map(_path_parts, paths))


def _path_parts(path: str) -> _PathParts:
    return tuple(name for name in path.replace("\\", "/").split("/") if name not in ("", ".", ".."))


def _tails(parts: _PathParts) -> Iterator[_PathParts]:
    """Yield `a/b/c`, `b/c` and `c` for the path `a/b/c`."""
    return (parts[start:] for start in range(len(parts)))
