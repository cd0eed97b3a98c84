"""DATASET.UNLISTED: the images under the root that a table omits, and which of them may serve as unlabeled images.

Which images the other tables near a label table list, such as a `test.csv` or a `sample_submission.csv`.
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
    COMPANIONS,
    ImageEntry,
    SplitName,
    caseless,
    clean_name,
    says_reserved,
    says_unlabeled,
    words_of,
)
from semalign.data.folder.label_table import header_of
from semalign.data.folder.table_files import WORKBOOK_SUFFIXES, all_text
from semalign.data.images.listing import IMAGE_SUFFIXES, clean_path, is_system_file, list_folder, subfolders
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, join_names
from semalign.utils.fingerprints import locate
from semalign.utils.log import logger

OWN_DOMAIN = "unlisted"  # of images that DATASET.UNLISTED forces in, where their folder tells no domain

_MASK_FILE = re.compile(r"(^|[\W_])(mask|seg|segmentation|gt|thumb|thumbnail|depth|overlay|superpixels)[\W\d_]*$")

Steps = tuple[str, ...]  # a path's folders and its file name, without the ending and in lower case

_TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
_LIST_SUFFIXES = (".txt", ".lst", ".json", ".jsonl")  # read only under a name like `test`: each image may have one
_CELL = re.compile(r'[^,;|"\t\r\n]+')
_UP_TO_IMAGE_SUFFIX = re.compile(rf"(.+)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b")


class Unlisted(NamedTuple):
    """What became of the images that a table omits."""

    used: list[ImageEntry]  # as unlabeled images
    left_out: dict[str, list[str]]  # by the reason, which completes "because"


@dataclass
class _ListedRows:
    """What the table says of the images in a folder."""

    domains: set[str] = field(default_factory=set)
    has_reserved: bool = False


def find_unlisted(
    root: Path, table: Path, entries: list[ImageEntry], request: DataRequest, labeled: Collection[str]
) -> Unlisted:
    """Under `auto`, an omitted image is used only if nothing suggests that it is for scoring or is no real image."""
    if request.unlisted == "ignore":
        return Unlisted([], {})
    folders = _Folders(root)
    omitted, aliases = _omitted_images(folders, entries, list_folder(root, request.suffixes).images)
    if not omitted:
        return Unlisted([], {})
    folders.add_rows([*entries, *aliases])
    has_domains = any(entry.domain != ONE_DOMAIN for entry in entries)
    part: SplitName | None = "train" if any(entry.split_name for entry in entries) else None

    left_out: dict[str, list[str]] = defaultdict(list)
    if request.unlisted != "unlabeled":
        reasons = _reasons_to_leave_out(folders, omitted, entries, request, has_domains)
        exempt = [table, *(Path(locate(name, request.root)) for name in request.more_labels)]
        candidates = [path for path in omitted if path not in reasons and path not in labeled]
        reasons |= listed_in_other_tables(root, table.parent, candidates, exempt)
        for path in sorted(reasons):
            left_out[reasons[path]].append(path)
        omitted = [path for path in omitted if path not in reasons]

    def domain_of(path: str) -> str:
        domains = folders.nearest_rows(_folder_of(path))[0].domains
        return ONE_DOMAIN if not has_domains else min(domains) if len(domains) == 1 else OWN_DOMAIN

    return Unlisted([ImageEntry(path, "", domain_of(path), part) for path in omitted], dict(left_out))


def report_unlisted(root: Path, unlisted: Unlisted) -> None:
    used, left_out = [entry.path for entry in unlisted.used], sum(map(len, unlisted.left_out.values()))
    if not (used or left_out):
        return
    lines = [f"Images in {root} that the table omits: {len(used) + left_out:,}."]
    if used:
        lines.append(
            f"  Taken as unlabeled: {len(used):,} ({join_names(used, 3)}). DATASET.UNLISTED ignore leaves them out."
        )
    if without_domain := sum(entry.domain == OWN_DOMAIN for entry in unlisted.used):
        lines.append(f"  The folders of {without_domain:,} of them tell no domain, so theirs is '{OWN_DOMAIN}'.")
    for reason, paths in unlisted.left_out.items():
        lines.append(f"  Not used, because {reason}: {len(paths):,} ({join_names(paths, 3)}).")
    if left_out:
        lines.append("  To use an image, list it with a blank label; DATASET.UNLISTED unlabeled takes them all.")
    logger.info("\n".join(lines))


class _Folders:
    """The table's rows by folder. A folder is known by where it really is, however a path spells it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.real = cache(self._real)
        self.nearest_rows = cache(self._nearest_rows)
        self._directly_in: dict[str, _ListedRows] = defaultdict(_ListedRows)
        self._anywhere_in: dict[str, _ListedRows] = defaultdict(_ListedRows)

    def _real(self, folder: str) -> str:
        """From the root, without links and `..`."""
        return clean_path(os.path.relpath(os.path.realpath(self.root / folder), os.path.realpath(self.root)))

    def key(self, path: str) -> tuple[str, str]:
        """The same for every spelling of a file's path."""
        folder, _, name = path.rpartition("/")
        return caseless(self.real(folder)), caseless(name)

    def add_rows(self, entries: Iterable[ImageEntry]) -> None:
        for folder, domain, part in {(_folder_of(entry.path), entry.domain, entry.split_name) for entry in entries}:
            own, *above = self._upwards(folder)
            for rows in self._directly_in[own], *(self._anywhere_in[each] for each in [own, *above]):
                rows.domains.add(domain)
                rows.has_reserved |= part in ("val", "test")

    def _nearest_rows(self, folder: str) -> tuple[_ListedRows, bool]:
        """The rows of this folder, and True; or else those of the nearest folder around it, the root aside."""
        own, *above = self._upwards(folder)
        if own in self._directly_in:
            return self._directly_in[own], True
        around = (self._anywhere_in[each] for each in [own, *above] if each in self._anywhere_in and each != ".")
        return next(around, _ListedRows()), False

    def holds_rows(self, folder: str) -> bool:
        return caseless(self.real(folder)) in self._anywhere_in

    def _upwards(self, folder: str) -> Iterator[str]:
        real = caseless(self.real(folder))
        while real:
            yield real
            real = _folder_of(real)


def _omitted_images(
    folders: _Folders, entries: list[ImageEntry], on_disk: list[str]
) -> tuple[list[str], list[ImageEntry]]:
    """The files that no row lists, each once; and the rows again, under the other paths that links give them."""
    listed = {entry.path for entry in entries}
    omitted = [path for path in on_disk if path not in listed]
    if omitted:
        keys = set(map(folders.key, listed))
        omitted = [path for path in omitted if folders.key(path) not in keys]
    if not omitted:
        return [], []
    base = str(folders.root)
    rows = {_file_identity(f"{base}/{entry.path}" if entry.path[0] != "/" else entry.path): entry for entry in entries}
    files: dict[object, str] = {}
    aliases = []
    # Of several paths to one file, the one that says that it is for scoring decides.
    for path in sorted(omitted, key=lambda path: not _in_reserved_folder(_folder_of(path))):
        if (identity := _file_identity(f"{base}/{path}")) in rows:
            aliases.append(rows[identity]._replace(path=path))
        else:
            files.setdefault(identity, path)
    return sorted(files.values()), aliases


def _reasons_to_leave_out(
    folders: _Folders, omitted: list[str], entries: list[ImageEntry], request: DataRequest, has_domains: bool
) -> dict[str, str]:
    if any(entry.group for entry in entries):
        return dict.fromkeys(omitted, "the table has groups, and theirs are unknown")
    if all(entry.split_name in ("val", "test") for entry in entries):
        return dict.fromkeys(omitted, "the table is all for scoring")
    targets = set(map(clean_name, request.target_domains))
    listed_stems = {folders.key(_without_suffix(entry.path)) for entry in entries}

    @cache
    def of_folder(folder: str) -> str:
        rows, is_own = folders.nearest_rows(folder)
        steps = [*folder.split("/"), *folders.real(folder).split("/")[-1:]]
        if _in_reserved_folder(folder) or _in_reserved_folder(steps[-1]):
            return "their folder is named like test or validation data"
        if not is_own and any(COMPANIONS.intersection(words_of(step)) for step in _names_without_rows(folder, folders)):
            return "they look like masks or thumbnails"
        if rows.has_reserved and (is_own or not any(map(says_unlabeled, steps))):
            return "their folder holds test or validation rows"
        if rows.domains & targets:
            return "their folder holds rows of the target"
        if has_domains and not (is_own and len(rows.domains) == 1):
            return "their folder does not tell their domain"
        return ""

    def of_file(path: str) -> str:
        stem = _without_suffix(path.rpartition("/")[2])
        if says_reserved(stem):
            return "they are named like test or validation data"
        if _MASK_FILE.search(stem.casefold()):
            return "they look like masks or thumbnails"
        if folders.key(_without_suffix(path)) in listed_stems:
            return "the table lists them with another ending"
        if path.lower().endswith(".dcm") or not _has_content(folders.root / path):
            return "they are DICOM files, empty files or broken links"
        return ""

    return {path: reason for path in omitted if (reason := of_folder(_folder_of(path)) or of_file(path))}


def _names_without_rows(folder: str, folders: _Folders) -> Iterator[str]:
    """The names of this folder and of those around it, up to the first that holds listed images."""
    while folder and not folders.holds_rows(folder):
        folder, _, name = folder.rpartition("/")
        yield name


@lru_cache(maxsize=1024)
def _in_reserved_folder(folder: str) -> bool:
    return any(map(says_reserved, folder.split("/")))


def _file_identity(path: str) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib would triple the time)
    except (OSError, ValueError):
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path  # some network drives number no files


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _without_suffix(path: str) -> str:
    return os.path.splitext(path)[0]  # noqa: PTH122 (pathlib would triple the time)


def listed_in_other_tables(
    root: Path, table_folder: Path, images: list[str], exempt: Collection[Path]
) -> dict[str, str]:
    """For each of these images that a nearby table lists, by path, file name or bare id, a reason that names it."""
    found: dict[str, str] = {}
    if not images:
        return found
    steps_of = {image: _steps(os.path.splitext(caseless(image))[0]) for image in images}  # noqa: PTH122
    for table in _nearby_tables(root, table_folder, images, exempt):
        try:
            listed = _listed_in(table)
        except SemAlignError:
            return dict.fromkeys(images, f"{table.name} cannot be read, and may list them") | found
        endings = {ending for steps in listed for ending in _endings(steps)}
        for image, steps in steps_of.items():
            if steps in endings or not listed.isdisjoint(_endings(steps)):
                found.setdefault(image, f"{table.name} lists them")
    return found


def _nearby_tables(root: Path, table_folder: Path, images: list[str], exempt: Collection[Path]) -> Iterator[Path]:
    """Those beside the table, in the root and its subfolders, and in the folders that lead to the images."""
    image_folders = {Path(folder) for folder in {image.rpartition("/")[0] for image in images}}
    below_root = {*map(Path, subfolders(root)), *image_folders, *(up for each in image_folders for up in each.parents)}
    seen = {path.resolve() for path in exempt}
    for folder in sorted({table_folder, root, *(root / each for each in below_root)}):
        for path in sorted(folder / entry.name for entry in os.scandir(folder) if _could_reserve_images(entry.name)):
            if path.is_file() and path.resolve() not in seen and not _is_our_output(path):
                seen.add(path.resolve())
                yield path


def _could_reserve_images(file_name: str) -> bool:
    stem, name = file_name.rpartition(".")[0], file_name.lower()
    is_table = name.endswith(_TABLE_SUFFIXES) or (name.endswith(_LIST_SUFFIXES) and says_reserved(stem))
    return is_table and not (is_system_file(name) or name.startswith("~$") or says_unlabeled(stem))


def _is_our_output(table: Path) -> bool:
    """`suggest`, `audit` and `predict` list unlabeled images, which reserves none of them."""
    header = set(header_of(table))
    return "probability" in header and bool(header & {"guess", "unsure"})


def _listed_in(table: Path) -> set[Steps]:
    cells = {cell.strip(" '") for cell in set(_CELL.findall(caseless(all_text(table))))}
    paths = {match[1] for cell in cells if (match := _UP_TO_IMAGE_SUFFIX.match(cell))}
    # In a table without file names, any cell may be an id, and so may the first word of a line.
    return set(map(_steps, paths or cells | {cell.partition(" ")[0] for cell in cells}))


def _steps(path: str) -> Steps:
    return tuple(step for step in path.replace("\\", "/").split("/") if step not in ("", ".", ".."))


def _endings(steps: Steps) -> Iterator[Steps]:
    return (steps[start:] for start in range(len(steps)))
