"""Unpacking an archive that someone else made: within limits, and nowhere but in the given folder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

from tqdm import tqdm

from semalign import limits
from semalign.data.listing import is_clutter
from semalign.errors import SemAlignError, first_line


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
                if not any(map(is_clutter, steps)):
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
