"""Local models and other files that a setting names: where they are, and what they hold."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path

from semalign.utils import limits


def locate(name: str, root: str = "") -> str:
    """The absolute path of a file or folder that is here or else under the root; any other name as it is."""
    places = [Path(name).expanduser(), *([Path(root, name).expanduser()] if root else [])] if name else []
    return next((str(place.absolute()) for place in places if os.path.exists(place)), name)  # noqa: PTH110


def fingerprint(name: str, most_bytes: int | None = None) -> str:
    """What a local file or folder holds, wherever it lies; any other name, such as a hub id, stands for itself."""
    path = Path(name).expanduser()
    if not name or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        return name
    members = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
    stamps = tuple((member.absolute(), member.stat().st_size, member.stat().st_ctime_ns) for member in members)
    is_large = sum(size for _, size, _ in stamps) > 16 * limits.MIB  # a small file can change within a clock tick
    return (_fingerprint if is_large else _fingerprint.__wrapped__)(stamps, most_bytes)


@lru_cache
def _fingerprint(stamps: tuple[tuple[Path, int, int], ...], most_bytes: int | None) -> str:
    digest = hashlib.sha256()
    for path, size, _ in stamps:
        with path.open("rb") as file:
            for _ in range(0, min(size, most_bytes or size), limits.MIB):
                digest.update(file.read(limits.MIB))
        digest.update(str(size).encode())
    return f"sha256:{digest.hexdigest()[:16]}"


def name_with_fingerprint(name: str, most_bytes: int | None = None) -> str:
    """A model's name for a result: a hub id as it is, a local one by its content and not by its place."""
    content = fingerprint(name, most_bytes)
    return name if content == name else f"{Path(name).expanduser().resolve().name} ({content})"
