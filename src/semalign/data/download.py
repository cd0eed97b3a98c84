"""Installing a download: fetch, unpack aside, verify, and only then move into place."""

import filecmp
import hashlib
import shutil
import textwrap
from pathlib import Path

import gdown

from semalign.data.archives import DamagedArchiveError, unpack
from semalign.data.benchmarks import BENCHMARKS, ListedBenchmark
from semalign.data.listing import find_images
from semalign.data.sources import SOURCES, Source
from semalign.errors import SemAlignError, some
from semalign.files import waiting_for
from semalign.log import logger

_SPLITS_STAMP = ".published"  # drawn splits lie in the same folder, so its files prove nothing
_STALL_SECONDS, _RETRIES = 60, 3


def download(name: str, root: Path, mirror: str = "") -> None:
    """Install all parts of one of SOURCES, skipping those that are there."""
    (root / "downloads").mkdir(parents=True, exist_ok=True)
    with waiting_for(root / "downloads" / ".lock"):
        for source in SOURCES[name]:
            install(source, root, f"{mirror.rstrip('/')}/{source.file}" if mirror else source.url)
    for benchmark in BENCHMARKS.values():
        if benchmark.key == name and isinstance(benchmark, ListedBenchmark):
            _check_listed_images(benchmark, root / benchmark.folder)


def install(source: Source, root: Path, url: str) -> None:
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


def _is_installed(source: Source, destination: Path) -> bool:
    if source.is_splits:
        return (destination / _SPLITS_STAMP).exists()
    return (destination / source.marker).exists()


def _fetch(url: str, file: Path) -> None:
    try:
        gdown.download(url, str(file), resume=True, use_cookies=False, timeout=_STALL_SECONDS, retries=_RETRIES)
    except Exception as error:  # gdown's and requests' errors differ between versions
        reason = textwrap.shorten(str(error), 400) or type(error).__name__  # Drive's is in the second paragraph
        raise SemAlignError(f"the download was refused or cut off ({reason}); a rerun resumes it") from None


def _unpacked(source: Source, archive: Path, staging: Path) -> Path:
    """The source's folder inside the archive, found by what it holds."""
    unpack(archive, staging)
    found = min(staging.rglob(source.marker), key=lambda path: (len(path.parts), path), default=None)
    if found is None:
        raise SemAlignError(f"{archive.name} holds no {source.marker}")
    return found.parents[source.marker.count("/")]


def _verify(source: Source, content: Path) -> None:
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
        raise SemAlignError(f"{benchmark.title} lacks {some(missing, 2)}. Move that domain away, and run this again.")
