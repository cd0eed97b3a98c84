"""File access: size-limited readers of text, JSON and YAML, atomic writers, locks, and the cache folder.

A file that cannot be read or written raises `SemAlignError`, with its path in the message.
"""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs
import yaml
from filelock import FileLock, Timeout

from semalign.errors import SemAlignError, first_line
from semalign.utils import limits
from semalign.utils.log import logger

# The format version that this release writes, for each kind of stored file. See docs/formats.md.
FORMATS = {"run folder": 3, "checkpoint": 3, "result": 1, "split": 1, "sweep": 1, "cache": 1, "export": 3}

# Tried in this order, after a byte-order mark. Latin-1 takes the five bytes that Windows-1252 leaves undefined, so
# statistical detection is never reached: it misreads short tables, even in UTF-8.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_QUIET_WAIT_SECONDS = 15  # how long to wait for a lock before warning about it


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of a file, or raise `SemAlignError` if it is unreadable or larger than `limit` bytes."""
    try:
        if (size := path.stat().st_size) > limit:
            raise SemAlignError(f"{path} has {size:,} bytes; the limit for such a file is {limit // limits.MIB} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise SemAlignError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, limit: int) -> str:
    r"""Return the text of a file, with every line ending as "\n". All text that users supply is decoded here.

    A byte-order mark decides the encoding. A file without one is read as UTF-8, or else as Windows-1252.

    Args:
        path: The file to read.
        limit: The largest size to accept, in bytes.

    Raises:
        SemAlignError: If the file is unreadable or too large, or seems to be in another code page.
    """
    from bs4 import UnicodeDammit  # slow to import, and `--help` reads no file

    content = read_bytes(path, limit)
    if content in _EMPTY_FILES:  # UnicodeDammit takes empty text for a failure, and logs a warning.
        return ""
    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    text = decoded.unicode_markup or ""
    if "\0" in text[:2]:
        raise SemAlignError(f"{path} is not a text file, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
    # Almost any bytes are valid Windows-1252, but Western text seldom has three non-ASCII characters in a row.
    if decoded.original_encoding in _ENCODINGS[1:] and (garbled := re.search(r"[^\x00-\x7f]{3,}", text)):
        raise SemAlignError(
            f"{path} seems to be in another code page: part of it reads as {garbled[0][:20]!r}. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int) -> dict[str, Any]:
    """Return the object in a JSON file of at most `limit` bytes, or raise `SemAlignError` if it holds anything else."""
    try:
        content = json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise SemAlignError(f"{path} is not valid JSON, or is nested too deeply: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise SemAlignError(f"{path} must hold a JSON object.")
    return content


def read_yaml(path: Path, *, only_text: bool = False) -> dict[Any, Any]:
    """Return the mapping in a YAML file. An empty file gives an empty mapping.

    Args:
        path: The file to read.
        only_text: Keep values such as `007`, `no` and `2024-01-05` as the text that was typed.

    Raises:
        SemAlignError: If the file is not valid YAML, repeats a key, exceeds the limits, or is not a mapping.
    """
    text = read_text(path, limits.YAML_BYTES)
    try:
        _check_yaml_size(text, path)
        content = yaml.load(text, _TextLoader if only_text else _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SemAlignError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SemAlignError(f"{path} is not valid YAML: {first_line(error)}.") from None
    if not isinstance(content, dict | None):
        raise SemAlignError(f"{path} must hold `key: value` lines.")
    return content or {}


def check_format(kind: str, stored: object, path: Path) -> None:
    """Raise `SemAlignError` unless this release can read a stored file's format version.

    Args:
        kind: A key of `FORMATS`.
        stored: The file's `format` value, or None if it has none.
        path: The file, for the message.
    """
    if not isinstance(stored, int):
        raise SemAlignError(f"{path} is not a SemAlign {kind}: it has no format number.")
    if stored > FORMATS[kind]:
        raise SemAlignError(
            f"{path} is in {kind} format {stored}, from a newer SemAlign; this version reads up to format "
            f"{FORMATS[kind]}. Upgrade SemAlign to open it."
        )


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file for binary writing, and rename it to `path` if the block succeeds.

    So `path` is never seen half-written. Processes that may write the same path must hold a lock, because they use
    the same temporary name.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SemAlignError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact; fix the cause and run the command again."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any], indent: int | None = 1) -> None:
    """Write a JSON file atomically. With `indent=None`, it is a single line."""
    write_text(path, json.dumps(content, indent=indent) + "\n")


@contextmanager
def file_lock(file: str | Path) -> Iterator[None]:
    """Hold a lock file, first waiting for any other process to release it.

    After a long wait, a warning explains how to remove a stale lock.
    """
    lock = FileLock(file)
    try:
        lock.acquire(timeout=_QUIET_WAIT_SECONDS)
    except Timeout:
        logger.warning(f"Waiting for another process to release {file}. If none is running on any machine, delete it.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Create an output folder if needed, and hold its lock. A folder that was created here and stays empty is removed.

    Raises:
        SemAlignError: If another process holds the lock, or the folder is not writable. This never waits.
    """
    lock_file = folder / ".lock"
    is_new = not folder.exists()
    lock = FileLock(lock_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise SemAlignError(
            f"Another process is writing {folder}. Wait for it, or choose another --output-dir.\n"
            f"If none is running on any machine, a killed process has left its lock behind: delete {lock_file}."
        ) from None
    except OSError as error:
        raise SemAlignError(f"Cannot write in {folder}: {error.strerror}. Choose another --output-dir.") from None
    try:
        yield
    finally:
        lock.release()
        if is_new and set(folder.glob("*")) <= {lock_file}:
            with suppress(OSError):  # Another process may have started to use the folder.
                lock_file.unlink(missing_ok=True)
                folder.rmdir()


def cache_root() -> Path:
    """Return the folder that holds all caches: `$SEMALIGN_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("SEMALIGN_CACHE") or platformdirs.user_cache_dir("semalign"))


def cache_dir(kind: str) -> Path:
    """Return the folder of one kind of cache, such as "images", creating it if needed."""
    folder = cache_root() / f"{kind}-v{FORMATS['cache']}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SemAlignError(
            f"Cannot create the cache folder {folder}: {error.strerror}. Set SEMALIGN_CACHE to another folder."
        ) from None
    return folder


def cached_json(kind: str, key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return a JSON cache entry. If it is missing or damaged, one process computes and stores it while others wait.

    Args:
        kind: The kind of cache, as for `cache_dir`.
        key: The entry's file name, without a suffix.
        compute: Returns the entry's content.
    """
    path = cache_dir(kind) / f"{key}.json"
    with file_lock(path.with_suffix(".lock")):
        if (content := _read_cache_entry(path)) is None:
            content = compute()
            write_json(path, content, indent=None)
    return content


def json_digest(content: object, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256 of a JSON-serialisable value."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:length]


def _read_cache_entry(path: Path) -> dict[str, Any] | None:
    """Return None if the entry is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML keeps the last one, which silently drops a whole section that is repeated."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_UniqueKeyLoader):
    """Keeps `010`, `no` and `2024-01-05` as the text that was typed. The caller knows each value's type."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, _ in node.value:
            if key.tag.endswith(":null"):
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_typed = node.tag.endswith((":bool", ":int", ":float", ":timestamp"))
        return node.value if is_typed else super().construct_object(node, deep)


def _check_yaml_size(text: str, path: Path) -> None:
    """Count the parser's events before anything is built, because a few aliases can expand to billions of values."""
    count = 0
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # the anchor of each, and the count at its start
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            size_by_anchor[anchor] = count - start
        count += size_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        is_recursive = isinstance(event, yaml.AliasEvent) and event.anchor in dict(open_collections)
        if is_recursive or len(open_collections) > limits.NESTING or count > limits.YAML_VALUES:
            raise SemAlignError(
                f"{path} exceeds the limit of {limits.NESTING} levels of nesting or {limits.YAML_VALUES:,} values."
            )
