"""Caches of what was computed from images. Each entry has a checksum, and a damaged one counts as absent."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from semalign.errors import SemAlignError, first_line
from semalign.utils.files import atomic_file, cache_dir, file_lock

_CHECKSUM_BYTES = 8
_JSON_HEAD = b'["%s", '  # a JSON file holds [checksum, content]


def _checksum(key: str, value: bytes) -> bytes:
    """It covers the key too, so that an undamaged value under the wrong key does not pass."""
    return b"%08x" % zlib.crc32(value, zlib.crc32(key.encode(errors="surrogatepass")))


def write_checked(path: Path, content: Mapping[str, Any]) -> None:
    """Write the content as JSON, with a checksum. The caller must hold a lock."""
    text = json.dumps(content).encode() + b"]"
    with atomic_file(path) as file:
        file.write(_JSON_HEAD % _checksum(path.name, text) + text)


def read_checked(path: Path) -> dict[str, Any] | None:
    """The content that `write_checked` wrote, or None if the file is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    text = stored[len(_JSON_HEAD % bytes(_CHECKSUM_BYTES)) :]
    return json.loads(stored)[1] if stored.startswith(_JSON_HEAD % _checksum(path.name, text)) else None


class ContentCache:
    """Values by the digest of an image file. The `key` must cover all else that the values depend on."""

    def __init__(self, kind: str, key: str, *, is_on: bool = True) -> None:
        self._path = cache_dir(kind) / f"{key}.sqlite" if is_on else None
        self._key = key

    def read(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """The digests that have an undamaged entry, each with its value."""
        if self._path is None:
            return
        with _locked(self._path), _opened(self._path) as database:
            for digest in digests:
                row = database.execute("SELECT CAST(entry AS BLOB) FROM entries WHERE digest = ?", [digest]).fetchone()
                if row and row[0]:
                    checksum, value = row[0][:_CHECKSUM_BYTES], row[0][_CHECKSUM_BYTES:]
                    if checksum == _checksum(self._key + digest, value):
                        yield digest, value

    def write(self, values: Mapping[str, bytes]) -> None:
        """A file without a digest is not kept."""
        if self._path is None:
            return
        rows = [(digest, _checksum(self._key + digest, value) + value) for digest, value in values.items() if digest]
        for _ in range(2):  # the first attempt may only find that the database is damaged
            with _locked(self._path), _opened(self._path) as database, database:
                database.executemany("REPLACE INTO entries VALUES (?, ?)", rows)
                return


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the database's lock. If SQLite finds the database damaged, delete it and leave the block."""
    with file_lock(f"{path}.lock"):
        try:
            yield
        except sqlite3.DatabaseError as error:
            # A damaged header or schema gives SQLite's generic error; a full disk or a denied write has its own.
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise SemAlignError(
                    f"Cannot use the cache {path}: {first_line(error)}. Clear the cause, or set SEMALIGN_CACHE."
                ) from None
            path.unlink(missing_ok=True)


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS entries (digest TEXT PRIMARY KEY, entry BLOB)")
        database.execute("BEGIN")  # else each query takes the file's lock anew
        yield database
