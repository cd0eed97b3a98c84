"""Images are known by their bytes. A file is read once, and again when its size or times change."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from semalign.files import cache_dir, digest_of, read_cached, write_json

NO_DIGEST = ""  # of a file that is missing, empty or unreadable: it is a copy of nothing

_SETTLED_NS = 2 * 10**9  # a file system's clock can be this coarse, and miss a second write
_CHUNK = 256
_THREADS = 4


def file_digests(folder: Path, paths: Iterable[str], *, use_cache: bool = True) -> dict[str, str]:
    if not use_cache:
        return _digests(folder, paths, {})[0]
    index = cache_dir("digests") / f"{digest_of(str(folder))}.json"
    with FileLock(index.with_suffix(".lock")):
        known = read_cached(index) or {}
        digests, learnt = _digests(folder, paths, known)
        if learnt:
            write_json(index, known | learnt, indent=None)
    return digests


def _digests(folder: Path, paths: Iterable[str], known: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Each file's digest, and the new entries for the index, which are `stamp=digest`."""
    base, now = str(folder), time.time_ns()
    digests, unread, stamps = {}, [], {}
    for path in paths:
        digests[path] = NO_DIGEST
        try:
            status = os.stat(os.path.join(base, path))  # noqa: PTH116, PTH118 (pathlib would triple the time)
        except (OSError, ValueError):
            continue
        # `cp -p` can keep the size and the modification time, but not the ctime.
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}="
        if (entry := known.get(path, "")).startswith(stamp):
            digests[path] = entry[len(stamp) :]
        elif status.st_size and stat.S_ISREG(status.st_mode):
            unread.append(path)
            if abs(now - status.st_ctime_ns) > _SETTLED_NS:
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
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return NO_DIGEST
