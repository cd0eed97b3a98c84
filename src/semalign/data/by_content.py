"""Caches of what was computed from images. Each entry has a checksum, and a damaged one counts as absent."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from semalign.errors import SemAlignError, first_line
from semalign.files import atomic_file, cache_dir

_CHECKSUM_BYTES = 8


def _checksum(key: str, value: bytes) -> bytes:
    """It covers the key too, so that a whole value under the wrong key does not pass."""
    return b"%08x" % zlib.crc32(value, zlib.crc32(key.encode(errors="surrogatepass")))


def _verified(key: str, entry: object) -> bytes | None:
    """The value of an entry, which starts with its checksum. A damaged entry gives None."""
    if not isinstance(entry, bytes):
        return None
    value = entry[_CHECKSUM_BYTES:]
    return value if entry[:_CHECKSUM_BYTES] == _checksum(key, value) else None


def write_checked(path: Path, content: Mapping[str, Any]) -> None:
    """Write a checksum and then the content as JSON. The caller must hold a lock."""
    text = b"\n" + json.dumps(content).encode()
    with atomic_file(path) as file:
        file.write(_checksum(path.name, text) + text)


def read_checked(path: Path) -> dict[str, Any] | None:
    """What `write_checked` wrote, or None if the file is absent or damaged."""
    try:
        text = _verified(path.name, path.read_bytes())
    except OSError:
        return None
    return json.loads(text) if text else None


class ContentCache:
    """Values by the digest of an image file. The `key` must cover all else that the values depend on."""

    def __init__(self, kind: str, key: str, *, is_on: bool = True) -> None:
        self._path = cache_dir(kind) / f"{key}.sqlite" if is_on else None
        self._key = key

    def read(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """The digests that have an undamaged entry, each with its value."""
        with self._dropped_if_damaged(), self._opened() as database:
            for digest in digests:
                row = database.execute("SELECT CAST(value AS BLOB) FROM pictures WHERE digest = ?", [digest]).fetchone()
                if row and (value := _verified(self._key + digest, row[0])) is not None:
                    yield digest, value

    def write(self, values: Mapping[str, bytes]) -> None:
        """A file without a digest is not kept."""
        rows = ((digest, _checksum(self._key + digest, value) + value) for digest, value in values.items() if digest)
        with self._dropped_if_damaged(), self._opened() as database, database:
            database.executemany("REPLACE INTO pictures VALUES (?, ?)", rows)

    @contextmanager
    def _dropped_if_damaged(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError:
            if self._path:
                self._path.unlink(missing_ok=True)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        path = self._path or ":memory:"
        try:
            with FileLock(f"{path}.lock") if self._path else nullcontext(), closing(sqlite3.connect(path)) as database:
                database.execute("CREATE TABLE IF NOT EXISTS pictures (digest TEXT PRIMARY KEY, value BLOB)")
                database.execute("BEGIN")  # else each query takes the file's lock anew
                yield database
        except sqlite3.OperationalError as error:
            raise SemAlignError(
                f"Cannot use the cache {path}: {first_line(error)}. Clear the cause, or set SEMALIGN_CACHE."
            ) from None
