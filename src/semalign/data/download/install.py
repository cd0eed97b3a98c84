"""Download and install the benchmarks and the AdaIN weights.

Each file is fetched, unpacked in a staging folder and verified. Only then is it moved into place.
"""

import filecmp
import hashlib
import shutil
import tarfile
import textwrap
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import gdown
from tqdm import tqdm

from semalign.data.benchmarks import BENCHMARKS, ListedBenchmark
from semalign.data.download.urls import DOWNLOADS, Download
from semalign.data.images.listing import find_images, is_system_file
from semalign.errors import SemAlignError, count_of, first_line, join_names
from semalign.utils import limits
from semalign.utils.files import file_lock
from semalign.utils.log import logger

Member = TypeVar("Member", zipfile.ZipInfo, tarfile.TarInfo)

# Marks the published splits as installed. Split files alone prove nothing, as runs save their own in the same folder.
_SPLITS_STAMP = ".published"
_STALL_SECONDS = 60
_RETRIES = 3


class DamagedArchiveError(SemAlignError):
    """A file is not an archive, or is truncated or corrupt. Downloading it again may help."""


def download(name: str, root: Path, mirror: str = "") -> None:
    """Download and install all files of a benchmark, or the AdaIN weights. Installed files are skipped.

    Args:
        name: A key of `DOWNLOADS`, such as "pacs".
        root: The dataset root to install under.
        mirror: The URL of a server that has the same files by name, to use in place of the published URLs.

    Raises:
        SemAlignError: If a download fails, or its content is not as expected.
    """
    (root / "downloads").mkdir(parents=True, exist_ok=True)
    with file_lock(root / "downloads" / ".lock"):
        for source in DOWNLOADS[name]:
            install(source, root, f"{mirror.rstrip('/')}/{source.file}" if mirror else source.url)
    for benchmark in BENCHMARKS.values():
        if benchmark.key == name and isinstance(benchmark, ListedBenchmark):
            _check_listed_images(benchmark, root / benchmark.folder)


def install(source: Download, root: Path, url: str) -> None:
    """Fetch one file from `url` and install it under `root`.

    If the file is already in `root/downloads`, it is used in place of a download and is never deleted.
    """
    destination = root / source.destination
    file = root / "downloads" / source.file
    if _is_installed(source, destination):
        try:
            _verify(source, destination)
        except SemAlignError as error:
            raise SemAlignError(f"{destination} exists, but {error}. Move it away, and run this again.") from None
        logger.info(f"{destination} is already installed.")
        return
    is_user_supplied = file.exists()
    staging = file.with_name(f".{source.file}.unpacked")
    try:
        if not is_user_supplied:
            _fetch(url, file)
        shutil.rmtree(staging, ignore_errors=True)  # a killed process may have left it
        staging.mkdir()
        if source.marker:
            unpack(file, staging)
            content = _find_content(source, staging)
        else:
            content = Path(shutil.copy(file, staging))
        _verify(source, content)
        _merge_into(content, destination)
    except SemAlignError as error:
        if not is_user_supplied and (isinstance(error, DamagedArchiveError) or source.sha256):
            file.unlink(missing_ok=True)
        raise SemAlignError(
            f"Cannot install {source.destination}: {error}.\n"
            f"Download {source.url} by hand, save it as {file}, and run this again."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if source.is_splits:
        (destination / _SPLITS_STAMP).touch()
    if not is_user_supplied:
        file.unlink()
    logger.info(f"Installed {destination}")


def unpack(archive: Path, folder: Path) -> None:
    """Extract the regular files of a zip or tar archive into `folder`. System files and tar links are skipped.

    Raises:
        DamagedArchiveError: If the file is not a complete archive.
        SemAlignError: If the archive is too large or has a path outside `folder`. Nothing is written then.
    """
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                for info in zipped.infolist():
                    info.filename = info.filename.replace("\\", "/")  # some Windows tools write backslashes
                files = ((info, info.filename, info.file_size) for info in zipped.infolist() if not info.is_dir())
                zipped.extractall(folder, _checked_members(files, archive, folder))
        elif not tarfile.is_tarfile(archive):
            raise DamagedArchiveError(f"{archive.name} is not a complete zip or tar archive; it may be a web page")
        elif not hasattr(tarfile, "data_filter"):
            raise SemAlignError(f"{archive.name} is a tar archive, which needs Python 3.11.4 or later. Use a zip")
        else:
            with tarfile.open(archive) as tar:
                tar_files = ((info, info.name, info.size) for info in tar if info.isfile())
                tar.extractall(folder, _checked_members(tar_files, archive, folder), filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise DamagedArchiveError(f"{archive.name} is cut off or damaged ({first_line(error)})") from None


def _checked_members(files: Iterable[tuple[Member, str, int]], archive: Path, folder: Path) -> Iterable[Member]:
    """Check every (member, name, size) of an archive, and return the members to extract, with a progress bar.

    The declared sizes can be trusted: neither zipfile nor tarfile extracts more bytes than a member declares.
    """
    members = []
    total_size = 0
    for count, (member, name, size) in enumerate(files, start=1):
        total_size += size
        if total_size > limits.ARCHIVE_BYTES or count > limits.ARCHIVE_FILES:
            limit = f"{limits.ARCHIVE_BYTES // 2**30} GiB or {limits.ARCHIVE_FILES:,} files"
            raise SemAlignError(f"{archive.name} unpacks past the limit of {limit}")
        path = PureWindowsPath(name)  # understands both kinds of slash, and drive letters
        if path.anchor or ".." in path.parts:
            raise SemAlignError(f"{archive.name} names a file outside its own folder: {name!r}")
        if not any(map(is_system_file, path.parts)):
            members.append(member)
    if total_size > (free := shutil.disk_usage(folder).free):
        raise SemAlignError(f"{archive.name} unpacks to {total_size / 1e9:.1f} GB; only {free / 1e9:.1f} GB is free")
    return tqdm(members, desc=f"Unpacking {archive.name}", unit="file", leave=False, disable=None)


def _is_installed(source: Download, destination: Path) -> bool:
    if source.is_splits:
        return (destination / _SPLITS_STAMP).exists()
    return (destination / source.marker).exists()


def _fetch(url: str, file: Path) -> None:
    try:
        gdown.download(url, str(file), resume=True, use_cookies=False, timeout=_STALL_SECONDS, retries=_RETRIES)
    except Exception as error:  # gdown's and requests' errors differ between versions
        # Keep more than the first line: Google Drive gives its reason in the second paragraph.
        reason = textwrap.shorten(str(error), 400) or type(error).__name__
        raise SemAlignError(f"the download was refused or cut off ({reason}); a rerun resumes it") from None


def _find_content(source: Download, staging: Path) -> Path:
    """Return the folder to install from an unpacked archive: the shallowest one that holds `source.marker`."""
    found = min(staging.rglob(source.marker), key=lambda path: (len(path.parts), path), default=None)
    if found is None:
        raise SemAlignError(f"{source.file} does not contain {source.marker}")
    return found.parents[source.marker.count("/")]


def _verify(source: Download, content: Path) -> None:
    """Check the number of images in a folder, or the SHA-256 of a file."""
    if source.images and (count := len(find_images(content))) != source.images:
        raise SemAlignError(f"it has {count_of(count, 'image')}, not {source.images:,}")
    if source.sha256:
        with content.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != source.sha256:
                raise SemAlignError("its SHA-256 is not the published one")


def _merge_into(content: Path, destination: Path) -> None:
    """Move a file or folder into place. An existing file is never replaced, because runs may have used it."""
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(content, destination)
    elif content.is_dir():
        for child in sorted(content.iterdir()):
            _merge_into(child, destination / child.name)
    elif not filecmp.cmp(content, destination, shallow=False):
        logger.warning(f"{destination} is kept, though the published file differs from it.")


def _check_listed_images(benchmark: ListedBenchmark, folder: Path) -> None:
    """Check that every image in the benchmark's lists exists."""
    _, splits = benchmark.read_official_splits(folder, list(benchmark.domains))
    paths = [folder / benchmark.image_folder / item.path for items in splits.values() for item in items]
    if missing := [path for path in paths if not path.is_file()]:
        raise SemAlignError(
            f"{benchmark.title} is missing {count_of(len(missing), 'image')}: {join_names(missing, 2)}. "
            "Move that domain's folder away, and run this again."
        )
