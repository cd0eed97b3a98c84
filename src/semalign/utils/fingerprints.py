"""Locating and fingerprinting the local files that settings name, such as pretrained weights.

Such a setting may hold a path or some other name, such as a Hugging Face id. These functions return any name that is
not an existing path unchanged.
"""

import hashlib
import os
from functools import lru_cache
from pathlib import Path

from semalign.utils import limits


def locate(name: str, root: str = "") -> str:
    """Return the absolute path of `name`, looking in the working directory and then under `root`; or else `name`."""
    if not name:
        return name
    candidates = [Path(name).expanduser()]
    if root:
        candidates.append(Path(root, name).expanduser())
    return next((str(path.absolute()) for path in candidates if os.path.exists(path)), name)  # noqa: PTH110


def fingerprint(name: str, max_bytes: int | None = None) -> str:
    """Return a digest of the content of a local file or folder, which does not depend on where it is.

    Args:
        name: A file, a folder (its sub-folders are ignored), or some other name.
        max_bytes: Hash only this much of the start of each file, and the file's size.

    Returns:
        "sha256:" and 16 hex digits, or `name` itself if there is no such file or folder.
    """
    path = Path(name).expanduser()
    if not name or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        return name
    files = sorted(child for child in path.iterdir() if child.is_file()) if path.is_dir() else [path]
    stamps = tuple((file.absolute(), file.stat().st_size, file.stat().st_ctime_ns) for file in files)
    # Only large files are cached: a small one can change within one tick of the file system's clock.
    is_large = sum(size for _, size, _ in stamps) > 16 * limits.MIB
    return _hash_files_cached(stamps, max_bytes) if is_large else _hash_files(stamps, max_bytes)


def name_with_fingerprint(name: str, max_bytes: int | None = None) -> str:
    """Return how a result names a model: a hub id as it is, and a local one by its base name and its fingerprint."""
    digest = fingerprint(name, max_bytes)
    return name if digest == name else f"{Path(name).expanduser().resolve().name} ({digest})"


def _hash_files(stamps: tuple[tuple[Path, int, int], ...], max_bytes: int | None) -> str:
    """Hash files that are given as (path, size, change time). The time serves only as part of the cache key."""
    digest = hashlib.sha256()
    for path, size, _ in stamps:
        with path.open("rb") as file:
            for _ in range(0, min(size, max_bytes or size), limits.MIB):
                digest.update(file.read(limits.MIB))
        digest.update(str(size).encode())
    return f"sha256:{digest.hexdigest()[:16]}"


_hash_files_cached = lru_cache(_hash_files)
