"""What has been computed from a picture, kept under the digest of its file."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext

from filelock import FileLock

from semalign.errors import SemAlignError, first_line
from semalign.files import cache_dir


class ContentCache:
    """One file for each `key`, which must cover all that the values depend on but the picture."""

    def __init__(self, kind: str, key: str, *, is_on: bool = True) -> None:
        self._path = cache_dir(kind) / f"{key}.sqlite" if is_on else None

    def read(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Those that it has."""
        with self._dropped_if_damaged(), self._opened() as database:
            for digest in digests:
                yield from database.execute("SELECT digest, value FROM pictures WHERE digest = ?", [digest])

    def write(self, values: Mapping[str, bytes]) -> None:
        """A file without a digest is not kept."""
        with self._dropped_if_damaged(), self._opened() as database, database:
            database.executemany("REPLACE INTO pictures VALUES (?, ?)", (row for row in values.items() if row[0]))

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
