"""Images are known by their bytes. A file is read once, and again when its size or times change."""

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

NO_DIGEST = ""  # of a file that is missing, empty or unreadable: it is a copy of nothing

_SETTLED_NS = 2 * 10**9  # a file system's clock can be this coarse, and miss a second write
_CHUNK = 256
_THREADS = 4
_MOST_IN_MEMORY = 32 * limits.MIB  # a larger file is decoded from the disk
_SHORTAGES = {  # errors that say nothing about the file: each with its cause and its cure
    errno.ENOMEM: ("memory ran out", "Free some memory, or lower DATALOADER.NUM_WORKERS"),
    errno.EMFILE: ("too many files are open", "Raise the limit with `ulimit -n`"),
    errno.ENFILE: ("too many files are open on this system", "Close other programs"),
}


class ChangedFileError(SemAlignError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was changed or removed while this command ran. Run it again once nothing writes to the images."
        )


class ShortageError(SemAlignError):
    """The process lacked memory or file handles, so the file must not be skipped as unreadable."""


def stop_on_shortage(path: Path, error: BaseException) -> None:
    """Raise a ShortageError if the error is one."""
    # Pillow's decoders report a failed allocation as an OSError without a number.
    lacks_memory = isinstance(error, MemoryError) or str(error).startswith("out of memory")
    number = errno.ENOMEM if lacks_memory else getattr(error, "errno", None)
    if number in _SHORTAGES:
        cause, cure = _SHORTAGES[number]
        raise ShortageError(f"Stopped while reading {path}: {cause}. {cure}, then run this again.") from None


@contextmanager
def open_unchanged(path: Path, digest: str | None) -> Iterator[IO[bytes]]:
    """Open a file for reading, and refuse it unless its bytes have this digest. None accepts any bytes."""

    def check(found: str) -> None:
        if found != digest:
            _forget(path)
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
        elif (size := os.fstat(file.fileno()).st_size) <= _MOST_IN_MEMORY:
            content = io.BytesIO(file.read(size + 1))  # one more byte shows that the file has grown
            check(_digest(content))
            yield content
        else:
            check(_digest(file))
            try:
                yield file
            except Exception:  # a decoder may have failed because the file changed under it
                check(_digest(file))
                raise
            check(_digest(file))


def settled_stamp(status: os.stat_result) -> str:
    """A text that any later write to the file changes. It is empty while the last write is too recent for that."""
    return _stamp(status) if abs(time.time_ns() - status.st_ctime_ns) > _SETTLED_NS else ""


def _stamp(status: os.stat_result) -> str:
    # `cp -p` can keep the size and the modification time, but not the ctime.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}="


def _index_of(folder: Path) -> Path:
    return cache_dir("digests") / f"{json_digest(str(folder))}.json"


def _forget(path: Path) -> None:
    """Drop each index that may hold this file: some file systems do not show a change in a file's times."""
    with suppress(OSError, SemAlignError):
        for folder in path.parents:
            _index_of(folder).unlink(missing_ok=True)


def file_digests(folder: Path, paths: Iterable[str], *, use_cache: bool = True) -> dict[str, str]:
    if not use_cache:
        return _digests(folder, paths, {})[0]
    index = _index_of(folder)
    with file_lock(index.with_suffix(".lock")):
        known = read_checked(index) or {}
        digests, learnt = _digests(folder, paths, known)
        if learnt:
            write_checked(index, known | learnt)
    return digests


def _digests(folder: Path, paths: Iterable[str], known: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Each file's digest, and the new entries for the index, which are `stamp=digest`."""
    base = str(folder)
    digests, unread, stamps = {}, [], {}
    for path in paths:
        digests[path] = NO_DIGEST
        try:
            status = os.stat(os.path.join(base, path))  # noqa: PTH116, PTH118 (pathlib would triple the time)
        except (OSError, ValueError) as error:
            stop_on_shortage(folder / path, error)
            continue
        stamp = _stamp(status)
        if (entry := known.get(path, "")).startswith(stamp):
            digests[path] = entry[len(stamp) :]
        elif status.st_size and stat.S_ISREG(status.st_mode):
            unread.append(path)
            if settled_stamp(status):
                stamps[path] = stamp

    chunks = [unread[start : start + _CHUNK] for start in range(0, len(unread), _CHUNK)]
    bar = tqdm(total=len(unread), desc="Reading", unit="file", leave=False, disable=None, delay=1)
    with bar, ThreadPoolExecutor(_THREADS) as threads:
        for read in threads.map(lambda chunk: {path: _read(folder / path) for path in chunk}, chunks):
            digests |= read
            bar.update(len(read))
    return digests, {path: stamp + digests[path] for path, stamp in stamps.items() if digests[path]}


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _digest(file)
    except (OSError, MemoryError) as error:
        stop_on_shortage(path, error)
        return NO_DIGEST


def _digest(file: io.BufferedReader | io.BytesIO) -> str:
    """The digest of the whole file, which is left at its start."""
    if not file.seek(0, os.SEEK_END):
        return NO_DIGEST
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    file.seek(0)
    return digest
