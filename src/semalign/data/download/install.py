"""Installing a download: fetch, unpack aside, verify, and only then move into place.

Unpacking an archive that someone else made: within limits, and nowhere but in the given folder.
"""

import filecmp
import hashlib
import shutil
import tarfile
import textwrap
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

import gdown
from tqdm import tqdm

from semalign.data.benchmarks import BENCHMARKS, ListedBenchmark
from semalign.data.download.urls import DOWNLOADS, Download
from semalign.data.images.listing import find_images, is_system_file
from semalign.errors import SemAlignError, first_line, join_names
from semalign.utils import limits
from semalign.utils.files import file_lock
from semalign.utils.log import logger

_SPLITS_STAMP = ".published"  # drawn splits lie in the same folder, so its files prove nothing
_STALL_SECONDS, _RETRIES = 60, 3


def download(name: str, root: Path, mirror: str = "") -> None:
    """Install all parts of one of SOURCES, skipping those that are there."""
    (root / "downloads").mkdir(parents=True, exist_ok=True)
    with file_lock(root / "downloads" / ".lock"):
        for source in DOWNLOADS[name]:
            install(source, root, f"{mirror.rstrip('/')}/{source.file}" if mirror else source.url)
    for benchmark in BENCHMARKS.values():
        if benchmark.key == name and isinstance(benchmark, ListedBenchmark):
            _check_listed_images(benchmark, root / benchmark.folder)


def install(source: Download, root: Path, url: str) -> None:
    destination, file = root / source.destination, root / "downloads" / source.file
    if _is_installed(source, destination):
        try:
            _verify(source, destination)
        except SemAlignError as error:
            raise SemAlignError(f"{destination} is there, but {error}. Move it away, and run this again.") from None
        logger.info(f"{destination} is installed already")
        return
    is_by_hand, staging = file.exists(), file.with_name(f".{source.file}.unpacked")
    try:
        if not is_by_hand:
            _fetch(url, file)
        shutil.rmtree(staging, ignore_errors=True)  # left by a kill
        staging.mkdir()
        content = _unpacked(source, file, staging) if source.marker else Path(shutil.copy(file, staging))
        _verify(source, content)
        _move(content, destination)
    except SemAlignError as error:
        if not is_by_hand and (isinstance(error, DamagedArchiveError) or source.sha256):
            file.unlink(missing_ok=True)
        raise SemAlignError(
            f"Cannot install {source.destination}: {error}.\n"
            f"Get {source.url} by hand, save it as {file}, and run this again."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if source.is_splits:
        (destination / _SPLITS_STAMP).touch()
    if not is_by_hand:
        file.unlink()
    logger.info(f"Installed {destination}")


def _is_installed(source: Download, destination: Path) -> bool:
    if source.is_splits:
        return (destination / _SPLITS_STAMP).exists()
    return (destination / source.marker).exists()


def _fetch(url: str, file: Path) -> None:
    try:
        gdown.download(url, str(file), resume=True, use_cookies=False, timeout=_STALL_SECONDS, retries=_RETRIES)
    except Exception as error:  # gdown's and requests' errors differ between versions
        reason = textwrap.shorten(str(error), 400) or type(error).__name__  # Drive's is in the second paragraph
        raise SemAlignError(f"the download was refused or cut off ({reason}); a rerun resumes it") from None


def _unpacked(source: Download, archive: Path, staging: Path) -> Path:
    """The source's folder inside the archive, found by what it holds."""
    unpack(archive, staging)
    found = min(staging.rglob(source.marker), key=lambda path: (len(path.parts), path), default=None)
    if found is None:
        raise SemAlignError(f"{archive.name} holds no {source.marker}")
    return found.parents[source.marker.count("/")]


def _verify(source: Download, content: Path) -> None:
    if source.images and (count := len(find_images(content))) != source.images:
        raise SemAlignError(f"it has {count:,} images, not {source.images:,}")
    if source.sha256:
        with content.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != source.sha256:
                raise SemAlignError("its SHA-256 is not the published one")


def _move(content: Path, destination: Path) -> None:
    """A file that is there already wins: runs may have used it."""
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(content, destination)
    elif content.is_dir():
        for child in sorted(content.iterdir()):
            _move(child, destination / child.name)
    elif not filecmp.cmp(content, destination, shallow=False):
        logger.warning(f"{destination} is kept, though the published file differs from it.")


def _check_listed_images(benchmark: ListedBenchmark, folder: Path) -> None:
    _, parts = benchmark.read_parts(folder, list(benchmark.domains))
    paths = [folder / benchmark.image_folder / item.path for items in parts.values() for item in items]
    if missing := [path for path in paths if not path.is_file()]:
        raise SemAlignError(
            f"{benchmark.title} lacks {join_names(missing, 2)}. Move that domain away, and run this again."
        )


class DamagedArchiveError(SemAlignError):
    """The file is no archive, or not a whole one. Another try at fetching it may help."""


class _Member(NamedTuple):
    name: str
    size: int
    handle: Any


def unpack(archive: Path, folder: Path) -> None:
    """Write the archive's plain files. Links are left out, as one could lead out of the folder."""
    try:
        with _opened(archive) as (members, open_member):
            checked = list(_within_limits(members, archive))
            needed, free = sum(member.size for member in checked), shutil.disk_usage(folder).free
            if needed > free:
                raise SemAlignError(f"{archive.name} unpacks to {needed / 1e9:.1f} GB; the disk has {free / 1e9:.1f}")
            for member in tqdm(checked, desc=f"Unpacking {archive.name}", unit="file", leave=False, disable=None):
                steps = PureWindowsPath(member.name).parts  # takes either kind of slash
                if not any(map(is_system_file, steps)):
                    path = folder.joinpath(*steps)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with open_member(member.handle) as source, path.open("wb") as file:
                        shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise DamagedArchiveError(f"{archive.name} is cut off or damaged ({first_line(error)})") from None


@contextmanager
def _opened(archive: Path) -> Iterator[tuple[Iterator[_Member], Callable[[Any], IO[bytes] | Any]]]:
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            yield (_Member(i.filename, i.file_size, i) for i in zipped.infolist() if not i.is_dir()), zipped.open
    elif tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tarred:
            yield (_Member(i.name, i.size, i) for i in tarred if i.isfile()), tarred.extractfile
    else:
        raise DamagedArchiveError(f"{archive.name} is not a whole zip or tar archive; it may be a web page")


def _within_limits(members: Iterator[_Member], archive: Path) -> Iterator[_Member]:
    """Neither reader returns more bytes than a member declares, so the declared sizes can be trusted."""
    size = 0
    for count, member in enumerate(members, start=1):
        size += member.size
        if size > limits.ARCHIVE_BYTES or count > limits.ARCHIVE_FILES:
            raise SemAlignError(
                f"{archive.name} unpacks past the limit of {limits.ARCHIVE_BYTES // 2**30} GiB "
                f"or {limits.ARCHIVE_FILES:,} files"
            )
        path = PureWindowsPath(member.name)
        if path.anchor or ".." in path.parts:
            raise SemAlignError(f"{archive.name} names a file outside its own folder: {member.name!r}")
        yield member
