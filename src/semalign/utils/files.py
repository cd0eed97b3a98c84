"""Reading users' files within limits, and writing ours whole or not at all."""

import hashlib
import io
import json
import os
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

FORMATS = {"run folder": 3, "checkpoint": 3, "result": 1, "split": 1, "sweep": 1, "cache": 1, "export": 3}
_QUIET_WAIT_SECONDS = 15


def check_format(kind: str, stored: object, path: Path) -> None:
    if not isinstance(stored, int):
        raise SemAlignError(f"{path} is not a SemAlign {kind}: it has no format number.")
    if stored > FORMATS[kind]:
        raise SemAlignError(
            f"{path} is in {kind} format {stored}, from a newer SemAlign; this one reads up to {FORMATS[kind]}. "
            "Upgrade SemAlign to open it."
        )


def cache_root() -> Path:
    return Path(os.environ.get("SEMALIGN_CACHE") or platformdirs.user_cache_dir("semalign"))


def cache_dir(kind: str) -> Path:
    folder = cache_root() / f"{kind}-v{FORMATS['cache']}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SemAlignError(f"Cannot make {folder} ({error.strerror}). Set SEMALIGN_CACHE to another folder.") from None
    return folder


@contextmanager
def file_lock(file: str | Path) -> Iterator[None]:
    """Hold this lock, once no other process does. A long wait says how to free a lock that has been left behind."""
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


def read_cached(path: Path) -> dict[str, Any] | None:
    """None for an entry that is absent or damaged: either is made again."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def cached_json(kind: str, key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    path = cache_dir(kind) / f"{key}.json"
    with file_lock(path.with_suffix(".lock")):
        if (content := read_cached(path)) is None:
            content = compute()
            write_json(path, content, indent=None)
    return content


def json_digest(content: object, length: int = 16) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:length]


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise SemAlignError(f"{path} has {size:,} bytes; the limit for such a file is {limit // limits.MIB} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise SemAlignError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, limit: int) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise SemAlignError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path, limit: int) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise SemAlignError(f"{path} is not valid JSON, or is nested too deeply: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise SemAlignError(f"{path} must hold a JSON object.")
    return content


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, and so drops a whole repeated section in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_UniqueKeyLoader):
    """`010`, `no` and `2024-01-05` stay the text that was typed; what reads them knows their type."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, _ in node.value:
            if key.tag.endswith(":null"):
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_typed = node.tag.endswith((":bool", ":int", ":float", ":timestamp"))
        return node.value if is_typed else super().construct_object(node, deep)


def _check_yaml_size(text: str, path: Path) -> None:
    """Count events before anything is built: a few aliases can stand for billions of values."""
    values, anchored = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = values - start
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        holds_itself = isinstance(event, yaml.AliasEvent) and event.anchor in dict(opened)
        if holds_itself or len(opened) > limits.NESTING or values > limits.YAML_VALUES:
            raise SemAlignError(
                f"{path} is past the limit of {limits.NESTING} levels or {limits.YAML_VALUES:,} values."
            )


def read_yaml(path: Path, *, only_text: bool = False) -> dict[Any, Any]:
    """The file's mapping. With `only_text`, `007` and `no` stay the text that was typed."""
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


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes its name only once it is whole. Writers of one path must hold a lock."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SemAlignError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact; clear the cause and run this again."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Refuse a second process that would write this folder. One that was made for this, and stays empty, is removed."""
    file, is_new = folder / ".lock", not folder.exists()
    lock = FileLock(file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise SemAlignError(
            f"Another process is writing {folder}. Wait for it, or choose another --output-dir.\n"
            f"If none is running on any machine, a killed one has left its lock behind: delete {file}."
        ) from None
    except OSError as error:
        raise SemAlignError(f"Cannot write in {folder}: {error.strerror}. Choose another --output-dir.") from None
    try:
        yield
    finally:
        lock.release()
        if is_new and set(folder.glob("*")) <= {file}:
            with suppress(OSError):  # another process has taken the folder since
                file.unlink(missing_ok=True)
                folder.rmdir()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any], indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")
