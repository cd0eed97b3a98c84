"""On-disk caches of values that were computed from images.

Every entry has a checksum, and a damaged entry counts as a cache miss. `ContentCache` stores one value for each image
in SQLite; `write_checked` and `read_checked` store a whole JSON document.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import PIL

from semalign.errors import SemAlignError, first_line
from semalign.utils.files import atomic_file, cache_dir, file_lock

_CHECKSUM_BYTES = 8
_JSON_PREFIX = b'["%s", '  # a JSON file holds [checksum, content]


class ContentCache:
    """A cache of bytes by the digest of an image file, which concurrent processes can use.

    Args:
        kind: The name of the cache's folder, such as "signatures".
        key: The name of the database. It must cover everything besides the image that the values depend on.
        is_on: If False, nothing is read or written.
    """

    def __init__(self, kind: str, key: str, *, is_on: bool = True) -> None:
        self._path = cache_dir(kind) / f"{key}.sqlite" if is_on else None
        self._key = key

    def read(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Yield (digest, value) for each of the digests that has an undamaged entry."""
        if self._path is None:
            return
        with _locked(self._path), _connect(self._path) as database:
            for digest in digests:
                row = database.execute("SELECT CAST(entry AS BLOB) FROM entries WHERE digest = ?", [digest]).fetchone()
                if row and row[0]:
                    checksum, value = row[0][:_CHECKSUM_BYTES], row[0][_CHECKSUM_BYTES:]
                    if checksum == _checksum(self._key + digest, value):
                        yield digest, value

    def write(self, values: Mapping[str, bytes]) -> None:
        """Store values by digest. A value under the empty digest, that of an unreadable file, is ignored."""
        if self._path is None:
            return
        rows = [(digest, _checksum(self._key + digest, value) + value) for digest, value in values.items() if digest]
        for _ in range(2):  # the first attempt may find the database damaged, and delete it
            with _locked(self._path), _connect(self._path) as database, database:
                database.executemany("REPLACE INTO entries VALUES (?, ?)", rows)
                return


def write_checked(path: Path, content: Mapping[str, Any]) -> None:
    """Write the content as JSON, with a checksum. The caller must hold a lock."""
    text = json.dumps(content).encode() + b"]"
    with atomic_file(path) as file:
        file.write(_JSON_PREFIX % _checksum(path.name, text) + text)


def read_checked(path: Path) -> dict[str, Any] | None:
    """Return the content that `write_checked` wrote, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    text = stored[len(_JSON_PREFIX % bytes(_CHECKSUM_BYTES)) :]
    return json.loads(stored)[1] if stored.startswith(_JSON_PREFIX % _checksum(path.name, text)) else None


def _checksum(key: str, value: bytes) -> bytes:
    """Return the CRC-32 of the value, its key and Pillow's version.

    An intact value thus fails the check under the wrong key, and also after an upgrade of Pillow, whose releases can
    give different pixels for one file.
    """
    return b"%08x" % zlib.crc32(value, zlib.crc32(f"{PIL.__version__} {key}".encode(errors="surrogatepass")))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the database's lock. If SQLite finds the database damaged, delete it and leave the block without error."""
    with file_lock(f"{path}.lock"):
        try:
            yield
        except sqlite3.DatabaseError as error:
            # A damaged header or schema gives SQLite's generic error code; a full disk or a denied write has its own.
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise SemAlignError(
                    f"Cannot use the cache {path}: {first_line(error)}. "
                    "Fix that, or set SEMALIGN_CACHE to another folder."
                ) from None
            path.unlink(missing_ok=True)


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS entries (digest TEXT PRIMARY KEY, entry BLOB)")
        database.execute("BEGIN")  # without a transaction, every query would lock the file again
        yield database
