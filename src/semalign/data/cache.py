"""Decode each image once, into a memory-mapped file that every later run shares."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from semalign import limits
from semalign.data.images import Fit, Pixels, Size, UnreadableImageError, fit_image, read_image
from semalign.files import atomic_file, cache_dir, read_json, write_json
from semalign.log import logger

_CHUNK = 256  # images in memory at once
_SPARE_BYTES = 1024 * limits.MIB  # left free for checkpoints
_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class ImageFiles:
    """Rows of pixels that are decoded whenever they are asked for."""

    folder: Path
    paths: Sequence[str]
    size: Size
    fit: Fit
    workers: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.paths), *self.size, 3

    def __getitem__(self, rows: Sequence[int]) -> Pixels:
        with ThreadPoolExecutor(max(1, self.workers)) as threads:
            return np.stack(list(threads.map(self._decode, (self.paths[row] for row in rows))))

    def _decode(self, path: str) -> Pixels:
        return fit_image(read_image(self.folder / path), self.size, self.fit)

    def scan(self, unreadable: dict[str, str]) -> Iterator[Pixels]:
        """Each image in turn. One that cannot be read is black, and is noted with the reason."""

        def decode_or_note(path: str) -> Pixels:
            try:
                return self._decode(path)
            except UnreadableImageError as error:
                unreadable[path] = error.reason
                return np.zeros(self.shape[1:], np.uint8)

        bar = tqdm(total=len(self.paths), desc="Decoding", unit="image", leave=False, disable=None)
        with bar, ThreadPoolExecutor(max(1, self.workers)) as threads:
            for start in range(0, len(self.paths), _CHUNK):
                for pixels in threads.map(decode_or_note, self.paths[start : start + _CHUNK]):
                    yield pixels
                    bar.update()


def open_rows(files: ImageFiles, use_cache: bool | str) -> tuple[Pixels | ImageFiles, dict[str, str]]:
    """The images' rows, cached if that is allowed and they fit, and the unreadable ones with their reasons."""
    unreadable: dict[str, str] = {}
    if use_cache:
        folder = cache_dir("images")
        family = _digest([str(files.folder), files.paths, files.size, files.fit])
        pixels = folder / f"{family}-{_digest([_stamp(files.folder / path) for path in files.paths])}.u8"
        with FileLock(folder / f"{family}.lock"):
            if _is_whole(pixels, files) or _build(pixels, files, family, insist=use_cache is True):
                os.utime(pixels)
                unreadable = read_json(pixels.with_suffix(".json"), limits.LIST_BYTES)["unreadable"]
                return np.memmap(pixels, np.uint8, "r", shape=files.shape), unreadable
    for _ in files.scan(unreadable):
        pass
    return files, unreadable


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file does. `cp -p` can keep the size and the modification time, but not the ctime."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_whole(pixels: Path, files: ImageFiles) -> bool:
    return pixels.with_suffix(".json").exists() and pixels.exists() and pixels.stat().st_size == np.prod(files.shape)


def _build(pixels: Path, files: ImageFiles, family: str, *, insist: bool) -> bool:
    for old in pixels.parent.glob("*.u8"):
        stamp = _stamp(old)  # empty if another run has just removed it
        if old.name.startswith(family) or (stamp and time.time() - stamp[1] / 1e9 > _UNUSED_SECONDS):
            old.unlink(missing_ok=True)
            old.with_suffix(".json").unlink(missing_ok=True)
    needed, free = int(np.prod(files.shape)), shutil.disk_usage(pixels.parent).free
    if needed + _SPARE_BYTES > free and not insist:
        logger.warning(
            f"Streaming {len(files.paths):,} images from their files, which is slower: their cache needs "
            f"{needed / 1e9:.1f} GB and {pixels.parent} has {free / 1e9:.1f} GB. SEMALIGN_CACHE moves the cache."
        )
        return False
    logger.info(f"Decoding {len(files.paths):,} images into the cache")
    unreadable: dict[str, str] = {}
    # Written, not mapped: a full disk must be an error, and through a map it is a SIGBUS.
    with atomic_file(pixels) as file:
        for image in files.scan(unreadable):
            file.write(image.tobytes())
    write_json(pixels.with_suffix(".json"), {"shape": files.shape, "unreadable": unreadable})
    return True
