"""Content hashes (digests) of image files, which identify an image in caches and run folders whatever its name.

Digests are cached in one index for each dataset folder. A file is hashed again only if its size or timestamps change.
"""

import errno
import hashlib
import io
import os
import stat
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tqdm import tqdm

from semalign.data.content_cache import read_checked, write_checked
from semalign.errors import SemAlignError
from semalign.utils import limits
from semalign.utils.files import cache_dir, file_lock, json_digest

NO_DIGEST = ""  # the digest of a missing, empty or unreadable file; such a file is a duplicate of nothing

_SETTLED_NS = 2 * 10**9  # a file system's timestamps can be this coarse, and so miss a second write
_FILES_PER_TASK = 256
_THREADS = 4
_MAX_BYTES_IN_MEMORY = 32 * limits.MIB  # a larger file is decoded straight from the disk
_RESOURCE_ERRORS = {  # errors that are not the file's fault: errno -> (cause, cure)
    errno.ENOMEM: ("memory ran out", "Free some memory, or lower DATALOADER.NUM_WORKERS"),
    errno.EMFILE: ("too many files are open", "Raise the limit with `ulimit -n`"),
    errno.ENFILE: ("too many files are open on this system", "Close other programs"),
}


class ChangedFileError(SemAlignError):
    """A file was changed or removed after its digest was computed."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was changed or removed while this command ran. Run it again once nothing writes to the images."
        )


class OutOfResourcesError(SemAlignError):
    """The process ran out of memory or file handles. The file is not at fault, so it must not be skipped."""


def file_digests(folder: Path, paths: Iterable[str], *, use_cache: bool = True) -> dict[str, str]:
    """Return the digest of each file: the first 32 hex digits of the SHA-256 of its bytes.

    Args:
        folder: The folder that the paths are relative to.
        paths: The files to hash.
        use_cache: Whether to read and update the folder's index of digests.

    Returns:
        The digests by path, with `NO_DIGEST` for a file that is missing, empty or unreadable.
    """
    if not use_cache:
        return _digests(folder, paths, {})[0]
    index_path = _index_path(folder)
    with file_lock(index_path.with_suffix(".lock")):
        index = read_checked(index_path) or {}
        digests, new_entries = _digests(folder, paths, index)
        if new_entries:
            write_checked(index_path, index | new_entries)
    return digests


@contextmanager
def open_unchanged(path: Path, digest: str | None) -> Iterator[IO[bytes]]:
    """Open a file for reading, and check that its bytes still have this digest. None accepts any bytes.

    Raises:
        ChangedFileError: If the digest differs. A large file is checked again when the `with` block ends.
    """

    def check(actual: str) -> None:
        if actual != digest:
            _drop_indexes(path)
            raise ChangedFileError(path)

    try:
        file = path.open("rb")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if digest is not None:
            check(NO_DIGEST)
        raise
    with file:
        if digest is None:
            yield file
        elif (size := os.fstat(file.fileno()).st_size) <= _MAX_BYTES_IN_MEMORY:
            content = io.BytesIO(file.read(size + 1))  # the extra byte shows whether the file has grown
            check(_digest(content))
            yield content
        else:
            check(_digest(file))
            try:
                yield file
            except Exception:  # the decoder may have failed because the file changed while it was read
                check(_digest(file))
                raise
            check(_digest(file))


def raise_if_out_of_resources(path: Path, error: BaseException) -> None:
    """Raise `OutOfResourcesError` if `error`, met while reading `path`, means a lack of memory or file handles."""
    # Pillow's decoders report a failed allocation as an OSError without an errno.
    is_out_of_memory = isinstance(error, MemoryError) or str(error).startswith("out of memory")
    code = errno.ENOMEM if is_out_of_memory else getattr(error, "errno", None)
    if code in _RESOURCE_ERRORS:
        cause, cure = _RESOURCE_ERRORS[code]
        raise OutOfResourcesError(f"Stopped while reading {path}: {cause}. {cure}, then run this again.") from None


def settled_stamp(status: os.stat_result) -> str:
    """Return a string of a file's size and timestamps that any later write will change.

    It is "" if the file was written so recently that another write could get the same timestamp.
    """
    return _stamp(status) if abs(time.time_ns() - status.st_ctime_ns) > _SETTLED_NS else ""


def _stamp(status: os.stat_result) -> str:
    # `cp -p` can keep the size and the modification time, but not the ctime.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}="


def _index_path(folder: Path) -> Path:
    return cache_dir("digests") / f"{json_digest(str(folder))}.json"


def _drop_indexes(path: Path) -> None:
    """Delete every index that may list this file, as some file systems change a file without its timestamps."""
    with suppress(OSError, SemAlignError):
        for folder in path.parents:
            _index_path(folder).unlink(missing_ok=True)


def _digests(folder: Path, paths: Iterable[str], index: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return each file's digest, and the new entries for the index. An entry is the file's stamp, then its digest."""
    base = str(folder)
    digests = {}
    to_read = []
    stamps = {}  # of the files in `to_read` that are old enough to be indexed
    for path in paths:
        digests[path] = NO_DIGEST
        try:
            status = os.stat(os.path.join(base, path))  # noqa: PTH116, PTH118 (pathlib would triple the time)
        except (OSError, ValueError) as error:
            raise_if_out_of_resources(folder / path, error)
            continue
        stamp = _stamp(status)
        if (entry := index.get(path, "")).startswith(stamp):
            digests[path] = entry[len(stamp) :]
        elif status.st_size and stat.S_ISREG(status.st_mode):
            to_read.append(path)
            if settled_stamp(status):
                stamps[path] = stamp

    chunks = [to_read[start : start + _FILES_PER_TASK] for start in range(0, len(to_read), _FILES_PER_TASK)]
    bar = tqdm(total=len(to_read), desc="Reading", unit="file", leave=False, disable=None, delay=1)
    with bar, ThreadPoolExecutor(_THREADS) as threads:
        for computed in threads.map(lambda chunk: {path: _read(folder / path) for path in chunk}, chunks):
            digests |= computed
            bar.update(len(computed))
    return digests, {path: stamp + digests[path] for path, stamp in stamps.items() if digests[path]}


def _read(path: Path) -> str:
    """Read a file and return its digest, or `NO_DIGEST` if it cannot be read."""
    try:
        with path.open("rb") as file:
            return _digest(file)
    except (OSError, MemoryError) as error:
        raise_if_out_of_resources(path, error)
        return NO_DIGEST


def _digest(file: io.BufferedReader | io.BytesIO) -> str:
    """Return the digest of a whole open file, and rewind the file."""
    if not file.seek(0, os.SEEK_END):
        return NO_DIGEST
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    file.seek(0)
    return digest
